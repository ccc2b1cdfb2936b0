#include "memory.h"

#include <sys/mman.h>

#include <cstring>
#include <map>
#include <stdexcept>

#include "streams.h"

namespace stand_in {
namespace {

constexpr size_t kCapacity = size_t{8} << 30;
// Addresses are never reused.
constexpr size_t kAddressSpace = size_t{1} << 40;
constexpr size_t kPage = size_t{2} << 20;

std::byte* reserve(int protection) {
  return static_cast<std::byte*>(
      mmap(nullptr, kAddressSpace, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

struct Memory {
  std::byte* addresses = reserve(PROT_NONE);
  std::byte* mirror = reserve(PROT_READ | PROT_WRITE);
  std::map<size_t, size_t, std::greater<>> blocks;  // their sizes, by their offsets
  size_t next = 0;
  size_t used = 0;

  size_t offset_of(uint64_t address) const {
    return address - reinterpret_cast<uintptr_t>(addresses);
  }
};

Memory& memory() {
  static auto* const made = new Memory;
  return *made;
}

}  // namespace

void* allocate(size_t bytes) {
  if (bytes > free_bytes()) return nullptr;
  Memory& all = memory();
  const size_t offset = all.next;
  all.next += (bytes / kPage + 2) * kPage;
  all.used += bytes;
  all.blocks[offset] = bytes;
  // NaN, or -1, for whoever reads before writing.
  if (!is_dry_run()) std::memset(all.mirror + offset, 0xFF, bytes);
  return all.addresses + offset;
}

void release(void* address) {
  Memory& all = memory();
  const auto block = all.blocks.extract(all.offset_of(reinterpret_cast<uintptr_t>(address)));
  if (block.empty()) throw std::runtime_error("an address that was not allocated is freed");
  madvise(all.mirror + block.key(), block.mapped(), MADV_DONTNEED);
  all.used -= block.mapped();
}

size_t free_bytes() { return kCapacity - memory().used; }
size_t total_bytes() { return kCapacity; }

bool is_on_device(const void* address) {
  return memory().offset_of(reinterpret_cast<uintptr_t>(address)) < kAddressSpace;
}

std::byte* mirror_of(uint64_t address, size_t bytes) {
  const Memory& all = memory();
  const size_t offset = all.offset_of(address);
  const auto block = all.blocks.lower_bound(offset);
  if (block == all.blocks.end() || offset - block->first > block->second ||
      offset - block->first + bytes > block->second)
    throw std::runtime_error("an illegal memory access");
  return all.mirror + offset;
}

}  // namespace stand_in
