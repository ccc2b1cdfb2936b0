#include "cpu/memory_pool.h"

#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>

#include <unistd.h>
#include <algorithm>
#include <bit>
#include <utility>

namespace kiln::cpu {
namespace {

// A block starts with its size, and its data follows at this alignment.
constexpr int64_t kHeaderBytes = 64;
// malloc keeps the pages of smaller blocks by itself.
constexpr int64_t kSmallestCached = int64_t{64} << 10;
// Blocks are carved from mappings this large, so that small ones are in huge pages too.
constexpr int64_t kSmallestMapping = int64_t{32} << 20;
constexpr int64_t kCacheSlack = int64_t{32} << 20;

// Eight sizes for each doubling, so that a tensor which grows a little finds its old block.
int64_t size_class(int64_t bytes) {
  return round_up(bytes, static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 8));
}

int64_t& size_of(void* block) { return *static_cast<int64_t*>(block); }

std::span<std::byte> map_pages(int64_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return {};
  madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(pages), static_cast<size_t>(bytes)};
}

}  // namespace

MemoryPool& MemoryPool::instance() {
  static auto* const pool = new MemoryPool;
  return *pool;
}

MemoryPool::MemoryPool() {
  const auto unlock = [] { instance().mutex_.unlock(); };
  pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
}

c10::DataPtr MemoryPool::allocate(int64_t bytes) {
  const int64_t size = size_class(bytes + kHeaderBytes);
  const std::scoped_lock lock(mutex_);
  std::byte* block =
      size < kSmallestCached ? static_cast<std::byte*>(c10::alloc_cpu(size)) : take_cached(size);
  const int64_t peak = std::max(peak_bytes_, allocated_bytes_ + size);
  if (block == nullptr) {
    // Keep the total, with the cache, close to the peak that has been in use at once.
    trim_cache(peak + peak / 8 + kCacheSlack - allocated_bytes_ - size);
    block = map_or_throw(size);
  }
  size_of(block) = size;
  allocated_bytes_ += size;
  peak_bytes_ = peak;
  note_peaks();
  return {block + kHeaderBytes, block, give_back, c10::DeviceType::CPU};
}

void MemoryPool::give_back(void* block) {
  MemoryPool& pool = instance();
  const int64_t size = size_of(block);
  const std::scoped_lock lock(pool.mutex_);
  pool.allocated_bytes_ -= size;
  if (size < kSmallestCached) {
    c10::free_cpu(block);
    return;
  }
  pool.cache_[size].push_back({static_cast<std::byte*>(block), pool.clock_++});
  pool.cached_bytes_ += size;
}

std::byte* MemoryPool::take_cached(int64_t bytes) {
  const auto found = cache_.find(bytes);
  if (found == cache_.end() || found->second.empty()) return nullptr;
  std::byte* block = found->second.back().block;
  found->second.pop_back();
  cached_bytes_ -= bytes;
  return block;
}

void MemoryPool::trim_cache(int64_t limit) {
  while (cached_bytes_ > limit) {
    const auto oldest = std::ranges::min_element(cache_, {}, [&](const auto& entry) {
      return entry.second.empty() ? clock_ : entry.second.front().age;
    });
    munmap(oldest->second.front().block, oldest->first);
    oldest->second.pop_front();
    cached_bytes_ -= oldest->first;
  }
}

std::byte* MemoryPool::map_or_throw(int64_t bytes) {
  const auto whole_pages = static_cast<size_t>(round_up(bytes, sysconf(_SC_PAGESIZE)));
  if (unused_pages_.size() < whole_pages) {
    const int64_t wanted = std::max(kSmallestMapping, static_cast<int64_t>(whole_pages));
    std::span<std::byte> pages = map_pages(wanted);
    if (pages.empty()) {
      trim_cache(0);
      pages = map_pages(wanted);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, !pages.empty(), "kiln: cannot allocate ", bytes, " bytes");
    if (pages.size() == whole_pages) return pages.data();
    if (!unused_pages_.empty()) munmap(unused_pages_.data(), unused_pages_.size());
    unused_pages_ = pages;
  }
  return std::exchange(unused_pages_, unused_pages_.subspan(whole_pages)).data();
}

c10::DataPtr MemoryPool::adopt(c10::DataPtr memory, int64_t bytes) {
  struct Adopted {
    c10::DataPtr memory;
    int64_t bytes;
  };
  const auto release = [](void* context) {
    const std::unique_ptr<Adopted> owner(static_cast<Adopted*>(context));
    const std::scoped_lock lock(instance().mutex_);
    instance().adopted_bytes_ -= owner->bytes;
  };
  void* data = memory.get();
  auto* owner = new Adopted{std::move(memory), bytes};
  const std::scoped_lock lock(mutex_);
  adopted_bytes_ += bytes;
  note_peaks();
  return {data, owner, release, c10::DeviceType::CPU};
}

c10::DataPtr MemoryPool::set_aside(int64_t bytes) {
  const auto release = [](void* block) {
    const int64_t size = size_of(block);
    munmap(block, size);
    const std::scoped_lock lock(instance().mutex_);
    instance().aside_bytes_ -= size;
  };
  const int64_t size = bytes + kHeaderBytes;
  const std::scoped_lock lock(mutex_);
  std::byte* block = map_or_throw(size);
  size_of(block) = size;
  aside_bytes_ += size;
  note_peaks();
  return {block + kHeaderBytes, block, release, c10::DeviceType::CPU};
}

c10::DataPtr MemoryPool::arena(int64_t bytes) {
  struct Taken {
    std::span<std::byte> pages;
    int64_t bytes;
  };
  const auto release = [](void* context) {
    const std::unique_ptr<Taken> taken(static_cast<Taken*>(context));
    MemoryPool& pool = instance();
    const std::scoped_lock lock(pool.mutex_);
    pool.used_arena_bytes_ -= taken->bytes;
    pool.free_arenas_.push_back(taken->pages);
  };
  if (bytes == 0) return {};
  auto taken = std::make_unique<Taken>(Taken{.bytes = bytes});
  const std::scoped_lock lock(mutex_);
  std::ranges::sort(free_arenas_, {}, [](std::span<std::byte> pages) { return pages.size(); });
  if (!free_arenas_.empty() && std::ssize(free_arenas_.back()) >= bytes) {
    taken->pages = free_arenas_.back();
    free_arenas_.pop_back();
  } else {
    if (!free_arenas_.empty()) release_last_arena();
    // Pages cost nothing until they are touched, and the next plan may be a little larger.
    const int64_t size = size_class(std::max(bytes + bytes / 4, kCacheSlack));
    // Giving an arena back must not allocate.
    free_arenas_.reserve(arena_bytes_ / kCacheSlack + 1);
    taken->pages = {map_or_throw(size), static_cast<size_t>(size)};
    arena_bytes_ += size;
  }
  used_arena_bytes_ += bytes;
  note_peaks();
  std::byte* data = taken->pages.data();
  return {data, taken.release(), release, c10::DeviceType::CPU};
}

void MemoryPool::release_last_arena() {
  munmap(free_arenas_.back().data(), free_arenas_.back().size());
  arena_bytes_ -= std::ssize(free_arenas_.back());
  free_arenas_.pop_back();
}

void MemoryPool::release_unused() {
  const std::scoped_lock lock(mutex_);
  trim_cache(0);
  while (!free_arenas_.empty()) release_last_arena();
  peak_bytes_ = allocated_bytes_;
#ifdef __GLIBC__
  // Small blocks come from malloc, as did the tensors that a model was loaded or quantized from.
  malloc_trim(0);
#endif
}

MemoryUse MemoryPool::use() {
  const std::scoped_lock lock(mutex_);
  const int64_t page = sysconf(_SC_PAGESIZE);
  return {used(),
          peak_use_,
          reserved(),
          peak_reserved_,
          sysconf(_SC_AVPHYS_PAGES) * page,
          sysconf(_SC_PHYS_PAGES) * page};
}

void MemoryPool::reset_peak() {
  const std::scoped_lock lock(mutex_);
  peak_use_ = peak_reserved_ = 0;
  note_peaks();
}

void MemoryPool::note_peaks() {
  peak_use_ = std::max(peak_use_, used());
  peak_reserved_ = std::max(peak_reserved_, reserved());
}

}  // namespace kiln::cpu
