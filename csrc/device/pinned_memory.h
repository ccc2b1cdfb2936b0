// The device reads any host memory equally fast, so pinned memory is ordinary memory that remembers
// being asked for.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace kiln {

at::HostAllocator& pinned_allocator();
bool is_pinned(const void* address);

}  // namespace kiln
