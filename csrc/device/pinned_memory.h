// The device reads any host memory equally fast, so pinned memory is ordinary memory that remembers
// being asked for.
#pragma once

#include <c10/core/Allocator.h>

namespace kiln {

c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

}  // namespace kiln
