// The emulated GPU's memory. Its addresses fault on the host, as a real GPU's do, and its contents
// are in a mirror.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stand_in {

// Null if the device is full.
void* allocate(size_t bytes);
void release(void* address);
size_t free_bytes();
size_t total_bytes();

bool is_on_device(const void* address);
// Throws unless the bytes are inside one allocation.
std::byte* mirror_of(uint64_t address, size_t bytes);

}  // namespace stand_in
