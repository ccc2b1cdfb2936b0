#include "embedding/storage/row_file.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <xxhash.h>
#ifdef __x86_64__
// Makes XXH3_64bits use the widest vectors that the CPU has.
#include <xxh_x86dispatch.h>
#endif

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/threads.h"
#include "embedding/storage/lines.h"
#include "embedding/storage/submission.h"

namespace kiln::embedding {
namespace {

static_assert(std::endian::native == std::endian::little && sizeof(Progress) == 16,
              "the files hold numbers as memory does");

constexpr const char* kRows = "rows.bin";
constexpr const char* kCommit = "commit.bin";
constexpr const char* kNextCommit = "commit.bin.new";

constexpr int64_t kSwapsPerTask = 1024;
// Fewer rows than this do not pay for the mapping's page faults, which return after each flush.
constexpr int64_t kLeastMappedSwaps = 256;
constexpr int64_t kSwapsAhead = 6;

bool bit(const std::vector<uint8_t>& bits, int64_t row) {
  return (bits[row / 8] >> row % 8 & 1) != 0;
}

// Splits the records of consecutive rows where they are not neighbours in the file.
template <typename Offset>
std::vector<Piece> stretches(Key first, std::span<std::byte> stored, int64_t bytes,
                             const Offset& offset_of) {
  std::vector<Piece> pieces;
  const Key last = first + std::ssize(stored) / bytes;
  for (Key begin = first, end = first; begin < last; begin = end) {
    const int64_t offset = offset_of(begin);
    while (end < last && offset_of(end) == offset + (end - begin) * bytes) ++end;
    pieces.push_back({offset, stored.subspan((begin - first) * bytes, (end - begin) * bytes)});
  }
  return pieces;
}

int64_t waits_for_pages() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_majflt;
}

uint64_t commit_checksum(Progress progress, const std::vector<uint8_t>& bits) {
  return XXH3_64bits_withSeed(bits.data(), bits.size(), XXH3_64bits(&progress, sizeof progress));
}

}  // namespace

RowFile::RowFile(const Config& config, const FolderOptions& options)
    : checksum_bytes_(options.has_checksums ? kChecksumBytes : 0),
      folder_(options.folder, O_RDONLY | O_DIRECTORY),
      rows_(folder_, kRows, options.is_new ? O_RDWR | O_CREAT | O_TRUNC : O_RDWR),
      has_changed_(options.is_new) {
  int64_t rows = 0;
  for (const TableShape& table : config.tables) {
    tables_.push_back({rows, half_bytes_, table.record_bytes()});
    rows += table.rows;
    half_bytes_ += table.rows * (table.record_bytes() + checksum_bytes_);
  }
  if (options.is_new) rows_.reserve(2 * half_bytes_);
  rows_.expect_size(2 * half_bytes_);
  // New rows are written to their first places.
  committed_.assign((rows + 7) / 8, 0xff);
  if (!options.is_new) read_commit();
  current_ = committed_;
  if (options.is_mapped && mapping_.emplace(rows_.descriptor(), 2 * half_bytes_).start() == nullptr)
    mapping_.reset();
}

int64_t RowFile::offset_of(Key key, bool is_second) const {
  return tables_[table_of(key)].first_byte + id_of(key) * stored_bytes(key) +
         (is_second ? half_bytes_ : 0);
}

int64_t RowFile::source_of(Key key) const { return offset_of(key, bit(current_, number_of(key))); }

int64_t RowFile::target_of(Key key) const {
  return offset_of(key, !bit(committed_, number_of(key)));
}

void RowFile::mark_written(Key key) {
  const int64_t row = number_of(key);
  const int mask = 1 << row % 8;
  current_[row / 8] = (current_[row / 8] & ~mask) | (~committed_[row / 8] & mask);
  has_changed_ = true;
}

// Includes the row's number, so that an intact record in another row's place is detected too.
uint32_t RowFile::checksum(Key key, const std::byte* record) const {
  return static_cast<uint32_t>(XXH3_64bits(record, record_bytes(key)) + number_of(key));
}

void RowFile::seal(Key key, const std::byte* record, std::byte* stored) const {
  if (checksum_bytes_ == 0) return;
  const uint32_t sum = checksum(key, record);
  std::memcpy(stored + record_bytes(key), &sum, sizeof sum);
}

bool RowFile::is_sound(Key key, const std::byte* stored) const {
  if (checksum_bytes_ == 0) return true;
  const uint32_t sum = checksum(key, stored);
  return std::memcmp(stored + record_bytes(key), &sum, sizeof sum) == 0;
}

void RowFile::note_damage(Key key) {
  const std::scoped_lock lock(damage_mutex_);
  damaged_.insert(key);
}

void RowFile::report_damage(Key key) const {
  TORCH_CHECK(false, "embeddings: ", rows_.path(), " is damaged: row ", id_of(key), " of table ",
              table_of(key), " does not match its checksum. Load a checkpoint to replace it");
}

void RowFile::check_rows(std::span<const Groups> tables) const {
  const std::scoped_lock lock(damage_mutex_);
  for (const Key key : damaged_) {
    if (std::ranges::binary_search(tables[table_of(key)].ids, id_of(key))) report_damage(key);
  }
}

void RowFile::check_usable() const {
  TORCH_CHECK(!is_in_doubt_,
              "embeddings: the disk failed during a flush. Open the folder again, to go on from "
              "the last flush that it holds");
}

void RowFile::read(Key first, std::span<std::byte> records) const {
  check_usable();
  const int64_t bytes = record_bytes(first);
  const int64_t count = std::ssize(records) / bytes;
  std::vector<std::byte> stored(count * stored_bytes(first));
  read_pieces(rows_, stretches(first, stored, stored_bytes(first),
                               [&](Key key) { return source_of(key); }));
  for (int64_t at = 0; at < count; ++at) {
    const std::byte* from = &stored[at * stored_bytes(first)];
    if (!is_sound(first + at, from)) report_damage(first + at);
    std::copy_n(from, bytes, &records[at * bytes]);
  }
}

void RowFile::write(Key first, std::span<const std::byte> records) {
  check_usable();
  const int64_t bytes = record_bytes(first);
  const int64_t count = std::ssize(records) / bytes;
  std::vector<std::byte> stored(count * stored_bytes(first));
  for (int64_t at = 0; at < count; ++at) {
    std::byte* to = &stored[at * stored_bytes(first)];
    std::copy_n(&records[at * bytes], bytes, to);
    seal(first + at, &records[at * bytes], to);
  }
  write_pieces(rows_, stretches(first, stored, stored_bytes(first),
                                [&](Key key) { return target_of(key); }));
  for (Key key = first; key < first + count; ++key) mark_written(key);
  const std::scoped_lock lock(damage_mutex_);
  damaged_.erase(damaged_.lower_bound(first), damaged_.lower_bound(first + count));
}

// Returns whether all went well.
bool RowFile::copy_mapped(std::byte* start, std::span<Swap> swaps) const {
  struct Places {
    std::byte* target;
    const std::byte* source;
  };
  std::vector<Places> places;
  places.reserve(swaps.size());
  for (const Swap& swap : swaps) {
    const bool writes = swap.leaving != kNoKey && !swap.has_left;
    places.push_back({writes ? start + target_of(swap.leaving) : nullptr,
                      swap.coming != kNoKey ? start + source_of(swap.coming) : nullptr});
  }
  const auto request = [&](const Swap& swap, Places ahead) {
    const int64_t bytes = stored_bytes(std::max(swap.leaving, swap.coming));
    request_lines(swap.record, bytes);
    if (ahead.source != nullptr) request_lines(ahead.source, bytes);
    if (ahead.target != nullptr) request_ends(ahead.target, bytes);
  };
  bool are_sound = true;
  const bool has_ended = Mapping::attempt([&] {
    for (int64_t at = 0; at < std::ssize(swaps); ++at) {
      if (at + kSwapsAhead < std::ssize(swaps))
        request(swaps[at + kSwapsAhead], places[at + kSwapsAhead]);
      Swap& swap = swaps[at];
      const auto [target, source] = places[at];
      if (target != nullptr) {
        stream(target, swap.record, record_bytes(swap.leaving));
        seal(swap.leaving, swap.record, target);
        std::atomic_signal_fence(std::memory_order_seq_cst);
        swap.has_left = true;
        std::atomic_signal_fence(std::memory_order_seq_cst);
      }
      if (source == nullptr) continue;
      std::memcpy(swap.record, source, record_bytes(swap.coming));
      are_sound &= is_sound(swap.coming, source);
    }
  });
  finish_streams();
  return has_ended && are_sound;
}

void RowFile::transfer(std::span<Swap> swaps) {
  const auto whole = [&](const Swap& swap, Key key) {
    return std::span(swap.record, stored_bytes(key));
  };
  std::vector<Piece> writes;
  std::vector<Piece> reads;
  for (const Swap& swap : swaps) {
    if (swap.leaving != kNoKey && !swap.has_left) {
      seal(swap.leaving, swap.record, swap.record);
      writes.push_back({target_of(swap.leaving), whole(swap, swap.leaving)});
    }
    if (swap.coming != kNoKey) reads.push_back({source_of(swap.coming), whole(swap, swap.coming)});
  }
  write_pieces(rows_, writes);
  for (Swap& swap : swaps) swap.has_left = swap.leaving != kNoKey;
  read_pieces(rows_, reads);
  for (const Swap& swap : swaps) {
    if (swap.coming != kNoKey && !is_sound(swap.coming, swap.record)) note_damage(swap.coming);
  }
}

void RowFile::run_swaps(std::span<Swap> swaps, int64_t threads, bool is_mapped) {
  check_usable();
  // Mark the rows afterwards, since rows of different tasks share a byte of the bitmap.
  const auto marking = c10::make_scope_exit([&] {
    for (const Swap& swap : swaps) {
      if (swap.has_left) mark_written(swap.leaving);
    }
  });
  const int64_t count = std::ssize(swaps);
  std::byte* start = is_mapped && mapping_ ? mapping_->start() : nullptr;
  cpu::for_tasks_on_threads(
      (count + kSwapsPerTask - 1) / kSwapsPerTask, threads, [&](int64_t task) {
        const int64_t first = task * kSwapsPerTask;
        const std::span<Swap> some = swaps.subspan(first, std::min(kSwapsPerTask, count - first));
        // System calls tell what went wrong, where the mapping can only say that something did.
        if (start == nullptr || !copy_mapped(start, some)) transfer(some);
      });
}

bool RowFile::maps(int64_t swaps) const { return mapping_ && swaps >= kLeastMappedSwaps; }

void RowFile::swap(std::span<Swap> swaps, int64_t threads) {
  if (!maps(std::ssize(swaps))) {
    swap_by_calls(swaps, threads);
    return;
  }
  Mapping::watch();
  const int64_t waits = waits_for_pages();
  is_resident_ = false;
  run_swaps(swaps, threads, /*is_mapped=*/true);
  is_resident_ = waits == waits_for_pages();
}

void RowFile::swap_by_calls(std::span<Swap> swaps, int64_t threads) {
  run_swaps(swaps, threads, /*is_mapped=*/false);
}

void RowFile::read_commit() {
  const File commit(folder_, kCommit, O_RDONLY);
  const int64_t end = int64_t{sizeof progress_} + std::ssize(committed_);
  uint64_t sum = 0;
  commit.expect_size(end + (checksum_bytes_ > 0 ? int64_t{sizeof sum} : 0));
  commit.read(0, std::as_writable_bytes(std::span(&progress_, 1)));
  commit.read(sizeof progress_, std::as_writable_bytes(std::span(committed_)));
  if (checksum_bytes_ == 0) return;
  commit.read(end, std::as_writable_bytes(std::span(&sum, 1)));
  TORCH_CHECK(sum == commit_checksum(progress_, committed_), "embeddings: ", commit.path(),
              " is damaged: it does not match its checksum");
}

void RowFile::commit(Progress progress) {
  check_usable();
  if (!has_changed_ && progress == progress_) return;
  stage_commit(progress);
  folder_.rename(kNextCommit, kCommit);
  is_in_doubt_ = true;
  folder_.sync();
  is_in_doubt_ = false;
  finish_commit(progress);
}

void RowFile::stage_commit(Progress progress) {
  check_usable();
  const File next(folder_, kNextCommit, O_WRONLY | O_CREAT | O_TRUNC);
  next.write(0, std::as_bytes(std::span(&progress, 1)));
  next.write(sizeof progress, std::as_bytes(std::span(current_)));
  if (checksum_bytes_ > 0) {
    const uint64_t sum = commit_checksum(progress, current_);
    next.write(int64_t{sizeof progress} + std::ssize(current_), std::as_bytes(std::span(&sum, 1)));
  }
  next.sync();

  is_in_doubt_ = true;
  rows_.sync();
  is_in_doubt_ = false;
}

void RowFile::finish_commit(Progress progress) {
  committed_ = current_;
  progress_ = progress;
  has_changed_ = false;
}

}  // namespace kiln::embedding
