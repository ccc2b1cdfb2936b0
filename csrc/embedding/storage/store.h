// Where the rows live. One thread at a time may call a store.
#pragma once

#include <c10/util/FunctionRef.h>

#include <filesystem>
#include <memory>

#include "embedding/groups.h"

namespace kiln::embedding {

struct CacheStats {
  int64_t hits = 0;
  int64_t misses = 0;
  int64_t evictions = 0;
  int64_t prefetched = 0;
};

// All of a table's weights, and all its state.
struct TableMemory {
  std::span<std::byte> weights;
  std::span<std::byte> states;
};

class Store {
 public:
  virtual ~Store() = default;

  // Sets the address of each id's weights, null for a dropped id, and calls `work`.
  virtual void look_up(const Batch& batch, std::span<const std::byte*> addresses,
                       c10::function_ref<void()> work) = 0;

  // If the batch is that of the latest lookup, the store may have its groups. Returns whether it
  // has swapped them into `groups`.
  virtual bool lend_groups(const Batch& /*batch*/, std::vector<Groups>& /*groups*/) {
    return false;
  }

  // Sets the rows of each table's groups, and calls `work` to change them. If the store fails, it
  // does so before that.
  virtual void update(std::span<Groups> tables, c10::function_ref<void()> work) = 0;

  // The records of consecutive rows.
  virtual void read(int64_t table, int64_t first, std::span<std::byte> records) = 0;
  virtual void write(int64_t table, int64_t first, std::span<const std::byte> records) = 0;

  // Empty unless the table is entirely in RAM.
  virtual TableMemory memory_of(int64_t /*table*/) const { return {}; }

  virtual void prefetch(const Batch& /*batch*/) {}
  virtual void flush(Progress /*progress*/) {}
  virtual void stage_flush(Progress /*progress*/) {}
  virtual void finish_flush(Progress /*progress*/) {}
  virtual Progress flushed_progress() const { return {}; }
  virtual CacheStats stats() const { return {}; }
};

struct FolderOptions {
  std::filesystem::path folder;
  bool is_new;
  int64_t cache_rows;
  bool is_lfu;
  // Format 1 has none.
  bool has_checksums = true;
  bool is_mapped = false;
};

// New rows are zeros in memory. In a folder they must be written first, which gives them their
// checksums. `config` must outlive the store.
std::unique_ptr<Store> make_memory_store(const Config& config);
std::unique_ptr<Store> make_cached_store(const Config& config, const FolderOptions& options);

}  // namespace kiln::embedding
