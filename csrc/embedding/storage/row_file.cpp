#include "embedding/storage/row_file.h"

#include <c10/util/Exception.h>
#include <fcntl.h>

#include <algorithm>
#include <bit>

namespace kiln::embedding {
namespace {

static_assert(std::endian::native == std::endian::little && sizeof(Progress) == 16,
              "the files hold numbers as memory does");

constexpr const char* kRows = "rows.bin";
constexpr const char* kCommit = "commit.bin";
constexpr const char* kNextCommit = "commit.bin.new";

bool bit(const std::vector<uint8_t>& bits, Key key) { return (bits[key / 8] >> key % 8 & 1) != 0; }

// Calls action(first key, its bit, bytes) for each stretch of the records whose bits are equal.
template <typename Byte, typename Action>
void for_stretches(const std::vector<uint8_t>& bits, Key first, std::span<Byte> records,
                   int64_t record_bytes, const Action& action) {
  const Key last = first + std::ssize(records) / record_bytes;
  for (Key begin = first, end = first; begin < last; begin = end) {
    while (end < last && bit(bits, end) == bit(bits, begin)) ++end;
    action(begin, bit(bits, begin),
           records.subspan((begin - first) * record_bytes, (end - begin) * record_bytes));
  }
}

}  // namespace

RowFile::RowFile(const Config& config, const std::filesystem::path& folder, bool is_new)
    : config_(config),
      folder_(folder, O_RDONLY | O_DIRECTORY),
      rows_(folder_, kRows, is_new ? O_RDWR | O_CREAT | O_TRUNC : O_RDWR),
      has_changed_(is_new) {
  for (const TableShape& table : config.tables) {
    first_keys_.push_back(first_keys_.back() + table.rows);
    first_bytes_.push_back(first_bytes_.back() + table.rows * table.record_bytes());
  }
  if (is_new) rows_.reserve(2 * first_bytes_.back());
  rows_.expect_size(2 * first_bytes_.back());
  // New rows are written to their first places.
  committed_.assign((first_keys_.back() + 7) / 8, 0xff);
  if (!is_new) {
    const File commit(folder_, kCommit, O_RDONLY);
    commit.expect_size(int64_t{sizeof progress_} + std::ssize(committed_));
    commit.read(0, std::as_writable_bytes(std::span(&progress_, 1)));
    commit.read(sizeof progress_, std::as_writable_bytes(std::span(committed_)));
  }
  current_ = committed_;
}

RowFile::Place RowFile::place(Key key, bool is_second) const {
  const auto table = std::ranges::upper_bound(first_keys_, key) - first_keys_.begin() - 1;
  const int64_t record_bytes = config_.tables[table].record_bytes();
  const int64_t start = first_bytes_[table] + (is_second ? first_bytes_.back() : 0);
  return {start + (key - first_keys_[table]) * record_bytes, record_bytes};
}

void RowFile::check_usable() const {
  TORCH_CHECK(!is_in_doubt_,
              "embeddings: the disk failed during a flush. Open the folder again, to go on from "
              "the last flush that it holds");
}

void RowFile::read(Key first, std::span<std::byte> records) const {
  check_usable();
  for_stretches(current_, first, records, place(first, false).record_bytes,
                [&](Key key, bool is_second, std::span<std::byte> bytes) {
                  rows_.read(place(key, is_second).offset, bytes);
                });
}

void RowFile::read(std::span<const Transfer> transfers) const {
  check_usable();
  std::vector<Transfer> requested;
  for (const auto& [key, record] : transfers) {
    if (!rows_.read_or_request(place(key, bit(current_, key)).offset, record))
      requested.push_back({key, record});
  }
  for (const auto& [key, record] : requested) read(key, record);
}

void RowFile::write(Key first, std::span<const std::byte> records) {
  check_usable();
  has_changed_ = true;
  const int64_t record_bytes = place(first, false).record_bytes;
  for_stretches(committed_, first, records, record_bytes,
                [&](Key begin, bool was_second, std::span<const std::byte> bytes) {
                  rows_.write(place(begin, !was_second).offset, bytes);
                  for (Key key = begin; key < begin + std::ssize(bytes) / record_bytes; ++key) {
                    if (bit(current_, key) == was_second) current_[key / 8] ^= 1 << key % 8;
                  }
                });
}

void RowFile::commit(Progress progress) {
  check_usable();
  if (!has_changed_ && progress == progress_) return;
  const File next(folder_, kNextCommit, O_WRONLY | O_CREAT | O_TRUNC);
  next.write(0, std::as_bytes(std::span(&progress, 1)));
  next.write(sizeof progress, std::as_bytes(std::span(current_)));
  next.sync();

  is_in_doubt_ = true;
  rows_.sync();
  is_in_doubt_ = false;
  folder_.rename(kNextCommit, kCommit);
  is_in_doubt_ = true;
  folder_.sync();
  is_in_doubt_ = false;

  committed_ = current_;
  progress_ = progress;
  has_changed_ = false;
}

}  // namespace kiln::embedding
