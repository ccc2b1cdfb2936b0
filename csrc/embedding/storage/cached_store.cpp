// Tables in a folder, behind a write-back cache.
//
// The calling thread makes every decision, so none depends on timing. The background thread only
// moves records, in the order of those decisions, and the caller uses the file only while that
// thread has nothing to do. So a read always follows the last write of its row, and the memory of a
// row that waits to be written can already be promised to the next.
#include <sched.h>

#include <algorithm>
#include <limits>

#include "cpu/threads.h"
#include "embedding/storage/eviction_order.h"
#include "embedding/storage/job_queue.h"
#include "embedding/storage/lines.h"
#include "embedding/storage/row_file.h"
#include "embedding/storage/row_index.h"
#include "embedding/storage/store.h"

namespace kiln::embedding {
namespace {

constexpr int64_t kMaxPendingJobs = 4;
constexpr int64_t kMaxKeptBatches = 8;
constexpr int64_t kRowsAhead = 32;
// What finding a row and moving a row cost, in the numbers that threads_for() counts.
constexpr int64_t kWorkToFind = 16;
constexpr int64_t kWorkToMove = 256;

// A row for each group of each table.
using Rows = std::vector<std::vector<CachedRow*>>;

// A batch with its rows. The prefetch finds them, so the lookup and the update need not search
// again.
struct FoundBatch {
  bool is_of(const Batch& batch) const { return ids == batch.ids && offsets == batch.offsets; }

  std::vector<int64_t> ids;
  std::vector<int64_t> offsets;
  std::vector<Groups> groups;
  Rows rows;
  int64_t lookup = 0;
  int64_t used_at = 0;
  // The last job that fills one of the rows.
  int64_t job = 0;
  // Whether the cache holds all the rows.
  bool is_cached = false;
};

struct Victim {
  CachedRow* row;
  int64_t id;
  bool is_dirty;
};

struct CachedTable {
  int64_t weight_bytes;
  RowPool* pool;
  RowIndex index;
  // The rest belongs to the call under way. These are the groups whose rows are not cached.
  std::vector<uint32_t> absent;
  std::vector<Victim> victims;
};

// The background thread always does the waiting for the disk. Copies from the page cache are faster
// on the caller's threads, unless those are so few that one spare core keeps up with them.
bool is_background_copy_faster() {
  constexpr int64_t kMaxThreads = 3;
  cpu_set_t cores{};
  return cpu::thread_count() <= kMaxThreads && sched_getaffinity(0, sizeof cores, &cores) == 0 &&
         CPU_COUNT(&cores) > cpu::thread_count();
}

template <typename Action>
void for_rows(std::span<CachedRow* const> rows, const Action& action) {
  for (int64_t at = 0; at < std::ssize(rows); ++at) {
    if (at + kRowsAhead < std::ssize(rows)) request_line(rows[at + kRowsAhead]);
    if (rows[at] != nullptr) action(at, rows[at]);
  }
}

class CachedStore final : public Store {
 public:
  CachedStore(const Config& config, const FolderOptions& options)
      : config_(config),
        features_(features_by_table(config)),
        capacity_(options.cache_rows),
        rank_per_use_(options.is_lfu ? 1 : 0),
        uses_(config.tables.size()),
        file_(config, options) {
    for (const TableShape& shape : config.tables) {
      const int64_t bytes = shape.record_bytes();
      tables_.push_back({shape.weight_bytes, &pools_.try_emplace(bytes, bytes).first->second});
    }
  }

  void look_up(const Batch& batch, std::span<const std::byte*> addresses,
               c10::function_ref<void()> work) override {
    const bool is_prefetched = make_latest(batch);
    const int64_t misses = fetch(latest_.groups, latest_.rows, is_prefetched);
    ++lookups_;
    stats_.misses += misses;
    stats_.hits += count_rows(latest_.groups) - misses;
    size_ += misses;

    const int64_t now = ++clock_;
    if (batch.dropped > 0) std::ranges::fill(addresses, nullptr);
    for_tables(std::ssize(batch.ids), [&](int64_t index, CachedTable& table) {
      const Groups& groups = latest_.groups[index];
      admit(index, groups, latest_.rows[index], {});
      uses_[index].expect(std::ssize(groups.ids));
      for_rows(latest_.rows[index], [&](int64_t /*group*/, CachedRow* row) {
        row->rank += rank_per_use_;
        row->used_at = now;
        row->needed_by = std::max(row->needed_by, lookups_);
        uses_[index].add(row);
      });
      // One loop without a branch, since a group's length cannot be predicted.
      for (size_t use = 0, group = 0; use < groups.uses.size(); ++use) {
        addresses[groups.uses[use].position] = table.pool->record_of(latest_.rows[index][group]);
        group += use + 1 == groups.starts[group + 1] ? 1 : 0;
      }
      table.absent.clear();
    });
    if (is_prefetched) order_.forget(latest_.used_at);
    order_.append(uses_, now, size_);
    latest_.is_cached = true;
    work();

    if (size_ <= capacity_) return;
    evict(size_ - capacity_, lookups_);
    if (size_ > capacity_) {
      evict(size_ - capacity_, std::numeric_limits<int64_t>::max());
      latest_.is_cached = false;
      for (FoundBatch& coming : coming_) coming.is_cached = false;
    }
    send(replace_victims(latest_, {}));
  }

  bool lend_groups(const Batch& batch, std::vector<Groups>& groups) override {
    has_lent_ = latest_.is_of(batch);
    if (!has_lent_) return false;
    std::swap(groups, latest_.groups);
    latest_.offsets.clear();
    return true;
  }

  // Rows that were evicted since their lookup bypass the cache.
  void update(std::span<Groups> tables, c10::function_ref<void()> work) override {
    const bool is_found =
        std::exchange(has_lent_, false) && !config_.is_deferred && latest_.is_cached;
    Rows& rows = is_found ? latest_.rows : other_rows_;
    fetch(tables, rows, is_found);
    for_tables(count_rows(tables), [&](int64_t index, CachedTable& table) {
      tables[index].rows.resize(rows[index].size());
      for_rows(rows[index], [&](int64_t group, CachedRow* row) {
        row->is_dirty = true;
        std::byte* record = table.pool->record_of(row);
        tables[index].rows[group] = {record, reinterpret_cast<float*>(record + table.weight_bytes)};
      });
    });
    std::vector<Swap> writes = absent_as_swaps(tables, rows);
    for (Swap& swap : writes) std::swap(swap.leaving, swap.coming);
    give_back_absent(rows);
    work();
    send(std::move(writes));
  }

  void prefetch(const Batch& batch) override {
    jobs_.wait(jobs_.last() - (file_.is_resident() ? 0 : kMaxPendingJobs));
    FoundBatch found = std::exchange(spare_, {});
    group(batch, found);
    const int64_t absent = find(found.groups, found.rows);
    const int64_t wanted = limit_absent(capacity_);
    // Reserve the rows' memory before any row is evicted.
    reserve_absent();

    // Batches are assumed to be looked up in the order in which they are prefetched.
    found.lookup = announced_ = std::max(announced_, lookups_) + 1;
    found.used_at = ++clock_;
    for_tables(count_rows(found.groups), [&](int64_t index, CachedTable& /*table*/) {
      uses_[index].expect(std::ssize(found.rows[index]));
      for_rows(found.rows[index], [&](int64_t /*group*/, CachedRow* row) {
        row->used_at = found.used_at;
        row->needed_by = found.lookup;
        uses_[index].add(row);
      });
    });
    order_.append(uses_, found.used_at, size_);
    evict(size_ + wanted - capacity_, lookups_);
    const int64_t count = limit_absent(capacity_ - size_);
    size_ += count;
    stats_.prefetched += count;
    send(replace_victims(
        found, {.used_at = found.used_at, .needed_by = found.lookup, .job = jobs_.last() + 1}));
    order_.append(uses_, found.used_at, size_);
    found.job = jobs_.last();
    found.is_cached = count == absent;
    if (std::ssize(coming_) < kMaxKeptBatches) coming_.push_back(std::move(found));
  }

  void read(int64_t table, int64_t first, std::span<std::byte> records) override {
    finish_jobs();
    file_.read(key_of(table, first), records);
    for_cached(table, first, records, [](CachedRow& /*row*/, std::byte* cached, auto record) {
      std::copy_n(cached, record.size(), record.begin());
    });
  }

  void write(int64_t table, int64_t first, std::span<const std::byte> records) override {
    finish_jobs();
    for_cached(table, first, records, [](CachedRow& row, std::byte* cached, auto record) {
      std::ranges::copy(record, cached);
      row.is_dirty = true;
    });
    file_.write(key_of(table, first), records);
  }

  void flush(Progress progress) override {
    write_back();
    file_.commit(progress);
  }

  void stage_flush(Progress progress) override {
    write_back();
    file_.stage_commit(progress);
  }

  void finish_flush(Progress progress) override { file_.finish_commit(progress); }

  Progress flushed_progress() const override { return file_.progress(); }
  CacheStats stats() const override { return stats_; }

 private:
  void finish_jobs() { jobs_.wait(jobs_.last()); }

  void write_back() {
    finish_jobs();
    std::vector<Swap> writes;
    for (const CachedTable& table : tables_) {
      table.index.for_each([&](CachedRow* row) {
        if (row->is_dirty) writes.push_back({table.pool->record_of(row), row->key, kNoKey});
      });
    }
    std::ranges::sort(writes, {}, &Swap::leaving);
    file_.swap_by_calls(writes, 1);
    for (const CachedTable& table : tables_)
      table.index.for_each([](CachedRow* row) { row->is_dirty = false; });
  }

  static int64_t count_rows(std::span<const Groups> tables) {
    int64_t count = 0;
    for (const Groups& groups : tables) count += std::ssize(groups.ids);
    return count;
  }

  void for_tables(int64_t rows, c10::function_ref<void(int64_t, CachedTable&)> action) {
    cpu::for_tasks_on_threads(std::ssize(tables_), cpu::threads_for(rows * kWorkToFind),
                              [&](int64_t index) { action(index, tables_[index]); });
  }

  void group(const Batch& batch, FoundBatch& found) {
    found.offsets.clear();
    found.groups.resize(tables_.size());
    for_tables(std::ssize(batch.ids), [&](int64_t index, CachedTable& /*table*/) {
      group_by_row(config_, batch, features_[index], found.groups[index]);
    });
    found.ids = batch.ids;
    found.offsets = batch.offsets;
  }

  // Returns whether a prefetch has brought in all the batch's rows.
  bool make_latest(const Batch& batch) {
    latest_.is_cached = false;
    if (!coming_.empty() && coming_.front().lookup == lookups_ + 1) {
      spare_ = std::exchange(latest_, std::move(coming_.front()));
      coming_.pop_front();
      const bool is_cached = std::exchange(latest_.is_cached, false);
      if (latest_.is_of(batch)) return is_cached;
    }
    latest_.job = 0;
    group(batch, latest_);
    return false;
  }

  // Leaves null for the absent rows, and returns their number.
  int64_t find(std::span<const Groups> groups, Rows& rows) {
    rows.resize(tables_.size());
    std::atomic<int64_t> absent = 0;
    for_tables(count_rows(groups), [&](int64_t index, CachedTable& table) {
      const std::span<const int64_t> ids = groups[index].ids;
      rows[index].resize(ids.size());
      table.absent.resize(ids.size());
      int64_t count = 0;
      for (int64_t at = 0; at < std::ssize(ids); ++at) {
        if (at + kRowsAhead < std::ssize(ids)) table.index.prefetch(ids[at + kRowsAhead]);
        rows[index][at] = table.index.find(ids[at]);
        table.absent[count] = at;
        count += rows[index][at] == nullptr ? 1 : 0;
      }
      table.absent.resize(count);
      absent += count;
    });
    return absent;
  }

  // Keeps the first of the absent rows, and returns how many.
  int64_t limit_absent(int64_t most) {
    int64_t count = 0;
    for (CachedTable& table : tables_) {
      table.absent.resize(std::clamp<int64_t>(most - count, 0, std::ssize(table.absent)));
      count += std::ssize(table.absent);
    }
    return count;
  }

  void reserve_absent() {
    std::map<RowPool*, int64_t> counts;
    for (CachedTable& table : tables_) {
      table.index.reserve(std::ssize(table.absent));
      counts[table.pool] += std::ssize(table.absent);
    }
    for (const auto& [pool, count] : counts) pool->reserve(count);
  }

  std::vector<Swap> absent_as_swaps(std::span<const Groups> groups, const Rows& rows) const {
    std::vector<Swap> swaps;
    for (int64_t index = 0; index < std::ssize(tables_); ++index) {
      for (const uint32_t group : tables_[index].absent) {
        swaps.push_back({tables_[index].pool->record_of(rows[index][group]), kNoKey,
                         key_of(index, groups[index].ids[group])});
      }
    }
    return swaps;
  }

  void give_back_absent(const Rows& rows) {
    for (size_t index = 0; index < tables_.size(); ++index) {
      for (const uint32_t group : tables_[index].absent)
        tables_[index].pool->give_back(rows[index][group]);
    }
  }

  int64_t last_job_of(const Rows& rows) const {
    int64_t job = 0;
    for (const auto& some : rows)
      for_rows(some, [&](int64_t /*group*/, CachedRow* row) { job = std::max(job, row->job); });
    // A prefetch that swapped at once added no job.
    return std::min(job, jobs_.last());
  }

  // Makes all the groups' rows ready for use, and returns how many of them it had to read. Those
  // are the absent ones. It does not change the cache, so a failure leaves that intact.
  int64_t fetch(std::span<const Groups> groups, Rows& rows, bool is_found) {
    limit_absent(0);
    const int64_t count = is_found ? 0 : find(groups, rows);
    if (count == 0) {
      if (!jobs_.is_idle()) jobs_.wait(is_found ? latest_.job : last_job_of(rows));
      file_.check_rows(groups);
      return 0;
    }
    finish_jobs();
    reserve_absent();
    for (size_t index = 0; index < tables_.size(); ++index) {
      for (const uint32_t group : tables_[index].absent)
        rows[index][group] = tables_[index].pool->take();
    }
    try {
      std::vector<Swap> reads = absent_as_swaps(groups, rows);
      file_.swap(reads, cpu::threads_for(count * kWorkToMove));
      file_.check_rows(groups);
    } catch (...) {
      give_back_absent(rows);
      throw;
    }
    return count;
  }

  // Enters a table's absent rows, which have their memory, as copies of `fresh`.
  void admit(int64_t index, const Groups& groups, std::span<CachedRow* const> rows,
             CachedRow fresh) {
    CachedTable& table = tables_[index];
    for (int64_t at = 0; at < std::ssize(table.absent); ++at) {
      if (at + kRowsAhead < std::ssize(table.absent)) {
        table.index.prefetch(groups.ids[table.absent[at + kRowsAhead]]);
        request_line(rows[table.absent[at + kRowsAhead]]);
      }
      const uint32_t group = table.absent[at];
      fresh.key = key_of(index, groups.ids[group]);
      *rows[group] = fresh;
      table.index.insert(groups.ids[group], rows[group]);
    }
  }

  // Chooses victims, for replace_victims().
  void evict(int64_t count, int64_t lookup) {
    const int64_t evicted = order_.evict(count, lookup, [&](CachedRow* row) {
      tables_[table_of(row->key)].victims.push_back({row, id_of(row->key), row->is_dirty});
    });
    size_ -= evicted;
    stats_.evictions += evicted;
  }

  // An absent row takes a victim's memory where it can, so that one visit to it serves both.
  void replace_victims_of(int64_t index, FoundBatch& found, CachedRow fresh, Swap* swaps) {
    CachedTable& table = tables_[index];
    std::vector<CachedRow*>& rows = found.rows[index];
    for (int64_t at = 0; at < std::ssize(table.victims); ++at) {
      if (at + kRowsAhead < std::ssize(table.victims))
        table.index.prefetch(table.victims[at + kRowsAhead].id);
      const auto [row, id, is_dirty] = table.victims[at];
      table.index.erase(id);
      swaps[at] = {table.pool->record_of(row), is_dirty ? key_of(index, id) : kNoKey, kNoKey};
      if (at < std::ssize(table.absent)) rows[table.absent[at]] = row;
    }
    admit(index, found.groups[index], rows, fresh);
    uses_[index].expect(std::ssize(table.absent));
    for (size_t at = 0; at < table.absent.size(); ++at) {
      CachedRow* row = rows[table.absent[at]];
      swaps[at].record = table.pool->record_of(row);
      swaps[at].coming = row->key;
      uses_[index].add(row);
    }
  }

  // Takes the victims out of the cache and puts the absent rows in. Returns what the file must do.
  std::vector<Swap> replace_victims(FoundBatch& found, CachedRow fresh) {
    std::vector<int64_t> starts{0};
    for (size_t index = 0; index < tables_.size(); ++index) {
      const CachedTable& table = tables_[index];
      for (size_t at = table.victims.size(); at < table.absent.size(); ++at)
        found.rows[index][table.absent[at]] = table.pool->take();
      starts.push_back(starts.back() +
                       std::max(std::ssize(table.victims), std::ssize(table.absent)));
    }
    std::vector<Swap> swaps(starts.back(), {nullptr, kNoKey, kNoKey});
    for_tables(std::ssize(swaps), [&](int64_t index, CachedTable& /*table*/) {
      replace_victims_of(index, found, fresh, swaps.data() + starts[index]);
    });
    for (CachedTable& table : tables_) {
      for (size_t at = table.absent.size(); at < table.victims.size(); ++at)
        table.pool->give_back(table.victims[at].row);
      table.victims.clear();
    }
    std::erase_if(swaps,
                  [](const Swap& swap) { return swap.leaving == kNoKey && swap.coming == kNoKey; });
    return swaps;
  }

  void send(std::vector<Swap> swaps) {
    if (swaps.empty()) return;
    if (file_.is_resident() && file_.maps(std::ssize(swaps)) && jobs_.is_idle() &&
        !is_background_copy_faster()) {
      try {
        file_.swap(swaps, cpu::threads_for(std::ssize(swaps) * kWorkToMove));
        return;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // The cache has changed by now. The job tries again, and reports to whoever needs it.
      }
    }
    jobs_.add([this, swaps = std::move(swaps)]() mutable { file_.swap(swaps, 1); });
  }

  template <typename Byte, typename Action>
  void for_cached(int64_t table, int64_t first, std::span<Byte> records, const Action& action) {
    const int64_t bytes = config_.tables[table].record_bytes();
    for (int64_t at = 0; at * bytes < std::ssize(records); ++at) {
      if (CachedRow* row = tables_[table].index.find(first + at))
        action(*row, tables_[table].pool->record_of(row), records.subspan(at * bytes, bytes));
    }
  }

  const Config& config_;
  std::vector<std::vector<int64_t>> features_;
  int64_t capacity_;
  int64_t rank_per_use_;
  // By the records' size.
  std::map<int64_t, RowPool> pools_;
  std::vector<CachedTable> tables_;
  std::vector<Uses> uses_;
  EvictionOrder order_;
  int64_t size_ = 0;
  int64_t clock_ = 0;
  int64_t lookups_ = 0;
  // The lookup that the last prefetch was for.
  int64_t announced_ = 0;
  CacheStats stats_;

  std::deque<FoundBatch> coming_;
  FoundBatch latest_;
  bool has_lent_ = false;
  // Kept for their memory.
  FoundBatch spare_;
  Rows other_rows_;

  RowFile file_;
  // Last, so that its thread ends before what it uses does.
  JobQueue jobs_;
};

}  // namespace

std::unique_ptr<Store> make_cached_store(const Config& config, const FolderOptions& options) {
  return std::make_unique<CachedStore>(config, options);
}

}  // namespace kiln::embedding
