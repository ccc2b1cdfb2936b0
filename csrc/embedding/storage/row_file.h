// The records on disk, in the format that docs/embeddings.md gives. Each row has two places. A
// write goes to the one that the last commit does not name, so a commit changes all rows at once or
// none.
#pragma once

#include "embedding/config.h"
#include "embedding/storage/file.h"

namespace kiln::embedding {

// A row's number, counted through all the tables.
using Key = int64_t;

struct Transfer {
  Key key;
  std::span<std::byte> record;
};

class RowFile {
 public:
  RowFile(const Config& config, const std::filesystem::path& folder, bool is_new);

  Key key(int64_t table, int64_t id) const { return first_keys_[table] + id; }
  Progress progress() const { return progress_; }

  // The records of consecutive rows of one table.
  void read(Key first, std::span<std::byte> records) const;
  void write(Key first, std::span<const std::byte> records);

  // Scattered rows, which the disk may fetch at the same time.
  void read(std::span<const Transfer> transfers) const;

  void commit(Progress progress);

 private:
  struct Place {
    int64_t offset;
    int64_t record_bytes;
  };

  Place place(Key key, bool is_second) const;
  void check_usable() const;

  const Config& config_;
  std::vector<Key> first_keys_{0};
  std::vector<int64_t> first_bytes_{0};
  File folder_;
  File rows_;
  // A bit for each row: whether its second place holds it, as of the last commit and as of now.
  std::vector<uint8_t> committed_;
  std::vector<uint8_t> current_;
  Progress progress_;
  bool has_changed_;
  // After a failed sync, nobody can tell what the disk holds.
  bool is_in_doubt_ = false;
};

}  // namespace kiln::embedding
