#include "graph/packed.h"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/buffer.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln::packed {
namespace {

// A copy is made on the third request, so one step's forward and backward pass make none.
constexpr int64_t kFirstPatience = 3;
// A copy that is invalidated before this many uses was wasted, so the next one waits this many
// times longer.
constexpr int64_t kRepayingUses = 8;
constexpr uint8_t kMaxWasted = 4;
// A copy is evicted only for one that was requested this often since its last use. Plain LRU would
// get no hits in a model that is larger than the limit.
constexpr int64_t kEvictingRequests = 32;
// Bounds the entries of a buffer, since a sliding view requests a new layout every time.
constexpr size_t kMaxLayouts = 64;

struct Entry {
  std::vector<int64_t> layout;
  uint64_t version;
  int64_t bytes;
  Copy copy;
  // Since the copy was made, or else since `time`.
  int64_t requests = 0;
  int64_t time = 0;
};

// Copies are freed after the store's lock is released, so that the allocator's lock is never taken
// under it.
class Store {
 public:
  // It is made when the library loads, and never destroyed.
  static Store* const kInstance;

  Store() {
    const auto unlock = [] { kInstance->mutex.unlock(); };
    pthread_atfork([] { kInstance->mutex.lock(); }, unlock, unlock);
  }

  Entry* lookup(Buffer& buffer, IntArrayRef layout, uint64_t version) {
    const auto found = entries.find(&buffer);
    if (found == entries.end()) return nullptr;
    for (Entry& entry : found->second) {
      if (entry.version == version && layout.equals(entry.layout)) return &entry;
    }
    return nullptr;
  }

  void forget(Entry& entry) {
    if (!entry.copy) return;
    bytes -= entry.bytes;
    made_once([] { return &counter("PackedWeightDrop"); })->add();
  }

  // Drops copies that were last used before `time`, until `wanted` bytes are free.
  void evict(int64_t time, int64_t wanted, std::vector<Copy>& dropped) {
    for (auto& [buffer, of_buffer] : entries) {
      for (Entry& entry : of_buffer) {
        if (bytes + wanted <= limit) return;
        if (!entry.copy || entry.time >= time) continue;
        dropped.push_back(entry.copy);
        forget(entry);
        entry.copy = nullptr;
        entry.requests = 0;
      }
    }
  }

  // Counts a request that found no copy.
  bool admits(Entry& entry, int64_t patience, std::vector<Copy>& dropped) {
    if (entry.requests++ == 0) entry.time = clock;
    if (entry.requests < patience) return false;
    if (entry.requests >= kEvictingRequests) {
      evict(entry.time, entry.bytes, dropped);
      entry.requests = 0;
    }
    return bytes + entry.bytes <= limit;
  }

  std::mutex mutex;
  std::unordered_map<Buffer*, std::vector<Entry>> entries;
  int64_t bytes = 0;
  int64_t limit = kDefaultLimit;
  int64_t clock = 0;
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a later one could be caught in a fork
Store* const Store::kInstance = new Store;

Copy find_or_make(Buffer& buffer, IntArrayRef layout, int64_t bytes,
                  c10::function_ref<c10::DataPtr()> make) {
  Store& store = *Store::kInstance;
  // Set before the version is read, so that a concurrent write either sees the flag or changes the
  // version that is read.
  buffer.may_be_packed = true;
  const std::optional<uint64_t> version = buffer.version();
  if (!version) return nullptr;
  std::vector<Copy> dropped;
  {
    const std::scoped_lock lock(store.mutex);
    if (bytes > store.limit) return nullptr;
    ++store.clock;
    Entry* entry = store.lookup(buffer, layout, *version);
    if (entry == nullptr) {
      std::vector<Entry>& entries = store.entries[&buffer];
      if (entries.size() == kMaxLayouts) return nullptr;
      entry = &entries.emplace_back(Entry{layout.vec(), *version, bytes});
    }
    if (entry->copy) {
      ++entry->requests;
      entry->time = store.clock;
      made_once([] { return &counter("PackedWeightReuse"); })->add();
      return entry->copy;
    }
    int64_t patience = kFirstPatience;
    for (uint8_t wasted = 0; wasted < buffer.wasted_packings; ++wasted) patience *= kRepayingUses;
    if (!store.admits(*entry, patience, dropped)) return nullptr;
  }
  dropped.clear();

  Copy copy = std::make_shared<const c10::DataPtr>(make());
  const std::scoped_lock lock(store.mutex);
  Entry* entry = store.lookup(buffer, layout, *version);
  if (entry != nullptr && !entry->copy && store.bytes + bytes <= store.limit) {
    store.bytes += bytes;
    entry->copy = copy;
    entry->requests = 0;
    entry->time = store.clock;
    made_once([] { return &counter("PackedWeight"); })->add();
  }
  return copy;
}

}  // namespace

Copy find(Buffer& buffer, IntArrayRef layout, int64_t bytes,
          c10::function_ref<c10::DataPtr()> make) {
  // The copy is optional, and a matmul must not run out of memory because of it.
  try {
    return find_or_make(buffer, layout, bytes, make);
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void drop(Buffer& buffer) {
  Store& store = *Store::kInstance;
  decltype(store.entries)::node_type dropped;
  const std::scoped_lock lock(store.mutex);
  dropped = store.entries.extract(&buffer);
  if (dropped.empty()) return;
  const auto is_made = [](const Entry& entry) { return entry.copy != nullptr; };
  const auto has_repaid = [](const Entry& entry) {
    return entry.copy && entry.requests >= kRepayingUses;
  };
  if (std::ranges::any_of(dropped.mapped(), has_repaid)) {
    buffer.wasted_packings = 0;
  } else if (std::ranges::any_of(dropped.mapped(), is_made) &&
             buffer.wasted_packings < kMaxWasted) {
    ++buffer.wasted_packings;
  }
  for (Entry& entry : dropped.mapped()) store.forget(entry);
}

bool drop_all() {
  Store& store = *Store::kInstance;
  decltype(store.entries) dropped;
  const std::scoped_lock lock(store.mutex);
  const bool had_any = store.bytes > 0;
  dropped.swap(store.entries);
  for (auto& [buffer, entries] : dropped) {
    for (Entry& entry : entries) store.forget(entry);
  }
  return had_any;
}

int64_t total_bytes() {
  const std::scoped_lock lock(Store::kInstance->mutex);
  return Store::kInstance->bytes;
}

void set_limit(int64_t bytes) {
  Store& store = *Store::kInstance;
  std::vector<Copy> dropped;
  const std::scoped_lock lock(store.mutex);
  store.limit = bytes;
  store.evict(store.clock + 1, 0, dropped);
}

}  // namespace kiln::packed
