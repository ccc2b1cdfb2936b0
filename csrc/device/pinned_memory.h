// The device reads any host memory equally fast, so pinned memory is not page-locked. It is
// ordinary memory that is tracked for is_pinned().
#pragma once

#include <ATen/core/CachingHostAllocator.h>

namespace kiln {

at::HostAllocator& pinned_allocator();
bool is_pinned(const void* address);

}  // namespace kiln
