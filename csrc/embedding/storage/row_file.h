// The records on disk, in the formats that docs/embeddings.md gives. Each row has two places. A
// write goes to the one that the last commit does not name, so a commit changes all rows at once or
// none.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <set>

#include "embedding/storage/key.h"
#include "embedding/storage/mapping.h"
#include "embedding/storage/store.h"
#include "support/file.h"

namespace kiln::embedding {

// A record in RAM has room for this after it.
constexpr int64_t kChecksumBytes = 4;

// Writes a record to one row, and then fills it from another. Either may be kNoKey.
struct Swap {
  std::byte* record;
  Key leaving;
  Key coming;
  bool has_left = false;
};

class RowFile {
 public:
  RowFile(const Config& config, const FolderOptions& options);

  Progress progress() const { return progress_; }

  // The records of consecutive rows of one table.
  void read(Key first, std::span<std::byte> records) const;
  void write(Key first, std::span<const std::byte> records);

  // No row or record may be in two of the swaps. After a failure, the same swaps can be tried
  // again. A damaged row is no failure here, since nothing may ever use it: see check_rows().
  void swap(std::span<Swap> swaps, int64_t threads);
  // The same, never through the mapping, where a write dirties a whole huge page.
  void swap_by_calls(std::span<Swap> swaps, int64_t threads);

  // Whether that many swaps go through the mapping.
  bool maps(int64_t swaps) const;
  // Whether the last such swaps were only copies in memory, which never waited for the disk.
  bool is_resident() const { return is_resident_; }

  // Throws if one of these rows was damaged when it was read.
  void check_rows(std::span<const Groups> tables) const;

  void commit(Progress progress);
  // The parts of a commit before and after its rename.
  void stage_commit(Progress progress);
  void finish_commit(Progress progress);

 private:
  struct TablePlace {
    int64_t first_row;
    int64_t first_byte;
    int64_t record_bytes;
  };

  int64_t number_of(Key key) const { return tables_[table_of(key)].first_row + id_of(key); }
  int64_t record_bytes(Key key) const { return tables_[table_of(key)].record_bytes; }
  int64_t stored_bytes(Key key) const { return record_bytes(key) + checksum_bytes_; }
  int64_t offset_of(Key key, bool is_second) const;
  int64_t source_of(Key key) const;
  int64_t target_of(Key key) const;
  void mark_written(Key key);

  uint32_t checksum(Key key, const std::byte* record) const;
  void seal(Key key, const std::byte* record, std::byte* stored) const;
  bool is_sound(Key key, const std::byte* stored) const;
  void note_damage(Key key);
  [[noreturn]] void report_damage(Key key) const;

  void run_swaps(std::span<Swap> swaps, int64_t threads, bool is_mapped);
  bool copy_mapped(std::byte* start, std::span<Swap> swaps) const;
  void transfer(std::span<Swap> swaps);

  void read_commit();
  void check_usable() const;

  std::vector<TablePlace> tables_;
  int64_t checksum_bytes_;
  int64_t half_bytes_ = 0;
  File folder_;
  File rows_;
  std::optional<Mapping> mapping_;
  std::atomic<bool> is_resident_ = false;
  // A bit for each row: whether its second place holds it, as of the last commit and as of now.
  std::vector<uint8_t> committed_;
  std::vector<uint8_t> current_;
  mutable std::mutex damage_mutex_;
  std::set<Key> damaged_;
  Progress progress_;
  bool has_changed_;
  // After a failed sync, the disk's contents are unknown.
  bool is_in_doubt_ = false;
};

}  // namespace kiln::embedding
