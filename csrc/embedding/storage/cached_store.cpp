// Tables in a folder, behind a write-back cache.
//
// The calling thread makes every decision, so none depends on timing. The background thread only
// moves records, in the order of those decisions, and the caller uses the file only while that
// thread has nothing to do. So a read always follows the last write of its row.
#include <algorithm>
#include <limits>

#include "embedding/parallel.h"
#include "embedding/storage/job_queue.h"
#include "embedding/storage/row_cache.h"
#include "embedding/storage/store.h"

namespace kiln::embedding {
namespace {

// Jobs keep the rows that they are to write, so their number bounds the memory.
constexpr int64_t kMaxPendingJobs = 4;
constexpr int64_t kReadsPerTask = 1024;

class CachedStore final : public Store {
 public:
  CachedStore(const Config& config, const FolderOptions& options)
      : config_(config),
        features_(features_by_table(config)),
        capacity_(options.cache_rows),
        rank_per_use_(options.is_lfu ? 1 : 0),
        groups_(config.tables.size()),
        file_(config, options.folder, options.is_new) {}

  void look_up(const Batch& batch, std::span<const std::byte*> addresses,
               c10::function_ref<void()> work) override {
    group(batch);
    RowList missing;
    const std::vector<RowCache::Handle> rows = fetch(groups_, missing);
    ++lookups_;
    stats_.misses += std::ssize(missing);
    stats_.hits += std::ssize(rows) - std::ssize(missing);
    for (const auto row : rows) {
      row->needed_by = std::max(row->needed_by, lookups_);
      if (!missing.empty() && &*row == &missing.front()) {
        row->rank = rank_per_use_;
        cache_.insert(missing, row);
      } else {
        cache_.touch(row, row->rank + rank_per_use_);
      }
    }

    std::ranges::fill(addresses, nullptr);
    for (const Groups& groups : groups_) {
      for (size_t group = 0; group < groups.ids.size(); ++group) {
        for (size_t use = groups.starts[group]; use < groups.starts[group + 1]; ++use)
          addresses[groups.uses[use].position] = groups.rows[group].weights;
      }
    }
    work();

    RowList victims;
    cache_.evict(cache_.size() - capacity_, lookups_, victims);
    cache_.evict(cache_.size() - capacity_, std::numeric_limits<int64_t>::max(), victims);
    stats_.evictions += std::ssize(victims);
    transfer_later(std::move(victims), {});
  }

  // Rows that have left the cache since their lookup pass it by.
  void update(std::span<Groups> tables, c10::function_ref<void()> work) override {
    RowList missing;
    for (const auto row : fetch(tables, missing)) row->is_dirty = true;
    work();
    transfer_later(std::move(missing), {});
  }

  void prefetch(const Batch& batch) override {
    jobs_.wait(jobs_.last() - kMaxPendingJobs);
    group(batch);
    // Batches are taken to be looked up in the order in which they are prefetched.
    announced_ = std::max(announced_, lookups_) + 1;
    std::vector<std::pair<Key, int64_t>> wanted;
    for (int64_t table = 0; table < std::ssize(groups_); ++table) {
      for (const int64_t id : groups_[table].ids) {
        const Key key = file_.key(table, id);
        if (const RowCache::Handle* row = cache_.find(key)) {
          (*row)->needed_by = announced_;
          cache_.touch(*row, (*row)->rank);
        } else {
          wanted.emplace_back(key, config_.tables[table].record_bytes());
        }
      }
    }
    // All that can run out of memory comes before a row leaves the cache.
    RowList coming;
    std::vector<Transfer> reads;
    wanted.resize(std::min(std::ssize(wanted), capacity_));
    for (const auto& [key, bytes] : wanted) {
      coming.push_back({key, std::vector<std::byte>(bytes), 0, announced_, jobs_.last() + 1});
      reads.push_back({key, coming.back().record});
    }

    RowList victims;
    cache_.evict(cache_.size() + std::ssize(coming) - capacity_, lookups_, victims);
    reads.resize(std::clamp<int64_t>(capacity_ - cache_.size(), 0, std::ssize(reads)));
    const int64_t count = std::ssize(reads);
    stats_.evictions += std::ssize(victims);
    stats_.prefetched += count;
    for (int64_t row = 0; row < count; ++row) cache_.insert(coming, coming.begin());
    transfer_later(std::move(victims), std::move(reads));
  }

  void read(int64_t table, int64_t first, std::span<std::byte> records) override {
    finish_jobs();
    file_.read(file_.key(table, first), records);
    for_cached(table, first, records,
               [](CachedRow& row, auto record) { std::ranges::copy(row.record, record.begin()); });
  }

  void write(int64_t table, int64_t first, std::span<const std::byte> records) override {
    finish_jobs();
    for_cached(table, first, records, [](CachedRow& row, auto record) {
      std::ranges::copy(record, row.record.begin());
      row.is_dirty = true;
    });
    file_.write(file_.key(table, first), records);
  }

  void flush(Progress progress) override {
    finish_jobs();
    write_back(cache_.dirty_rows());
    file_.commit(progress);
  }

  Progress flushed_progress() const override { return file_.progress(); }
  CacheStats stats() const override { return stats_; }

 private:
  void finish_jobs() { jobs_.wait(jobs_.last()); }

  void group(const Batch& batch) {
    run_tasks(std::ssize(groups_), threads_for(8 * std::ssize(batch.ids)), [&](int64_t table) {
      group_by_row(config_, batch, features_[table], groups_[table]);
    });
  }

  // Finds all the groups' rows, and returns them in order. Those that the cache lacks are read into
  // `missing`. The cache does not change, so neither does it if this fails.
  std::vector<RowCache::Handle> fetch(std::span<Groups> tables, RowList& missing) {
    std::vector<RowCache::Handle> rows;
    std::vector<Transfer> reads;
    int64_t job = 0;
    for (int64_t table = 0; table < std::ssize(tables); ++table) {
      const TableShape& shape = config_.tables[table];
      tables[table].rows.clear();
      for (const int64_t id : tables[table].ids) {
        const Key key = file_.key(table, id);
        if (const RowCache::Handle* found = cache_.find(key)) {
          rows.push_back(*found);
        } else {
          missing.push_back({key, std::vector<std::byte>(shape.record_bytes())});
          rows.push_back(std::prev(missing.end()));
          reads.push_back({key, missing.back().record});
        }
        job = std::max(job, rows.back()->job);
        std::byte* record = rows.back()->record.data();
        tables[table].rows.push_back(
            {record, reinterpret_cast<float*>(record + shape.weight_bytes)});
      }
    }
    jobs_.wait(reads.empty() ? job : jobs_.last());
    const int64_t count = std::ssize(reads);
    run_tasks((count + kReadsPerTask - 1) / kReadsPerTask, threads_for(count * 1024),
              [&](int64_t task) {
                const int64_t first = task * kReadsPerTask;
                file_.read(std::span(reads).subspan(first, std::min(kReadsPerTask, count - first)));
              });
    return rows;
  }

  // The job owns clean rows too, since an earlier job may still be filling them.
  void transfer_later(RowList leaving, std::vector<Transfer> reads) {
    if (leaving.empty() && reads.empty()) return;
    jobs_.add([this, leaving = std::move(leaving), reads = std::move(reads)]() mutable {
      std::vector<CachedRow*> dirty;
      for (CachedRow& row : leaving) {
        if (row.is_dirty) dirty.push_back(&row);
      }
      write_back(std::move(dirty));
      file_.read(reads);
    });
  }

  void write_back(std::vector<CachedRow*> rows) {
    std::ranges::sort(rows, {}, &CachedRow::key);
    for (CachedRow* row : rows) {
      file_.write(row->key, row->record);
      row->is_dirty = false;
    }
  }

  template <typename Byte, typename Action>
  void for_cached(int64_t table, int64_t first, std::span<Byte> records, const Action& action) {
    const int64_t bytes = config_.tables[table].record_bytes();
    for (int64_t at = 0; at * bytes < std::ssize(records); ++at) {
      if (const RowCache::Handle* row = cache_.find(file_.key(table, first + at)))
        action(**row, records.subspan(at * bytes, bytes));
    }
  }

  const Config& config_;
  std::vector<std::vector<int64_t>> features_;
  int64_t capacity_;
  int64_t rank_per_use_;
  std::vector<Groups> groups_;
  int64_t lookups_ = 0;
  // The lookup that the last prefetch was for.
  int64_t announced_ = 0;
  CacheStats stats_;
  RowFile file_;
  RowCache cache_;
  // Last, so that its thread ends before what it uses does.
  JobQueue jobs_;
};

}  // namespace

std::unique_ptr<Store> make_cached_store(const Config& config, const FolderOptions& options) {
  return std::make_unique<CachedStore>(config, options);
}

}  // namespace kiln::embedding
