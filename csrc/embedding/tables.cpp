#include "embedding/tables.h"

#include <c10/util/Exception.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "cpu/threads.h"

namespace kiln::embedding {
namespace {

// Enough to even out the threads' loads.
constexpr int64_t kTasksPerThread = 8;

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

void check_rate(double lr) {
  TORCH_CHECK_VALUE(std::isfinite(lr) && lr >= 0,
                    "embeddings: lr must be finite and not negative, but it is ", lr);
}

}  // namespace

Tables::Tables(Config config, const std::optional<FolderOptions>& folder)
    : config_(std::move(config)),
      features_(features_by_table(config_)),
      kernels_(select_kernels(config_.precision)),
      float_kernels_(select_kernels(Precision::Float32)),
      owner_(folder ? std::optional(getpid()) : std::nullopt),
      store_(folder ? make_cached_store(config_, *folder) : make_memory_store(config_)),
      progress_(store_->flushed_progress()),
      groups_(config_.tables.size()),
      packed_(config_.tables.size()) {
  for (int64_t feature = 0; feature < std::ssize(config_.feature_tables); ++feature) {
    columns_.push_back(columns_.back() + dim_of(feature));
    max_dim_ = std::max(max_dim_, dim_of(feature));
  }
}

Tables::~Tables() {
  // The store would wait for a thread that this process does not have.
  if (is_inherited_folder()) std::ignore = store_.release();
}

bool Tables::is_inherited_folder() const { return owner_ && *owner_ != getpid(); }

std::unique_lock<std::mutex> Tables::enter() {
  TORCH_CHECK(!is_inherited_folder(),
              "embeddings: tables in a folder cannot be used by a forked process, which would be a "
              "second writer");
  std::unique_lock lock(mutex_);
  TORCH_CHECK(store_, "embeddings: the tables have been closed");
  return lock;
}

int64_t Tables::dim_of(int64_t feature) const {
  return config_.tables[config_.feature_tables[feature]].dim;
}

void Tables::for_bags(
    c10::function_ref<void(int64_t, int64_t, std::span<const int64_t>)> action) const {
  if (batch_.samples == 0) return;
  const int64_t features = std::ssize(config_.feature_tables);
  const int64_t threads =
      cpu::threads_for((std::ssize(batch_.ids) + std::ssize(batch_.offsets)) * max_dim_);
  const int64_t length = divide_up(batch_.samples, divide_up(threads * kTasksPerThread, features));
  const int64_t parts = divide_up(batch_.samples, length);
  cpu::for_tasks_on_threads(features * parts, threads, [&](int64_t task) {
    const int64_t first = task % parts * length;
    const int64_t count = std::min(length, batch_.samples - first);
    action(task / parts, first, batch_.bags(task / parts).subspan(first, count + 1));
  });
}

void Tables::look_up(const Input& input, float* out, float* rows) {
  const auto lock = enter();
  batch_.assign(config_, input.ids, input.offsets);
  addresses_.resize(batch_.ids.size());
  const auto work = [&](int64_t feature, int64_t sample, std::span<const int64_t> bags) {
    const auto gather_into = [&](float* to) {
      kernels_.gather({dim_of(feature),
                       std::span(addresses_).subspan(bags.front(), bags.back() - bags.front()),
                       to + bags.front() * max_dim_, max_dim_});
    };
    if (config_.pooling == Pooling::None) {
      gather_into(out);
    } else {
      kernels_.pool({dim_of(feature), bags, addresses_.data(), input.sample_weights,
                     config_.pooling == Pooling::Mean, out + sample * width() + columns_[feature],
                     width()});
    }
    if (rows != nullptr) gather_into(rows);
  };
  store_->look_up(batch_, addresses_, [&] { for_bags(work); });
  if (batch_.dropped > 0 && dropped_ids_ == 0 && config_.bad_ids != BadIds::RedirectQuietly) {
    TORCH_WARN(batch_.complaint, ". Such ids ",
               config_.bad_ids == BadIds::Drop ? "are dropped" : "read row 0",
               ", and dropped_ids() counts them");
  }
  dropped_ids_ += batch_.dropped;
}

void Tables::sample_weight_gradient(const Input& input, const float* gradient, const float* rows,
                                    float* out) {
  const auto lock = enter();
  batch_.assign(config_, input.ids, input.offsets);
  for_bags([&](int64_t feature, int64_t sample, std::span<const int64_t> bags) {
    for (int64_t bag = 0; bag + 1 < std::ssize(bags); ++bag) {
      const float* from = gradient + (sample + bag) * width() + columns_[feature];
      for (int64_t at = bags[bag]; at < bags[bag + 1]; ++at)
        out[at] = batch_.ids[at] == kDropped ? 0 : dot(from, rows + at * max_dim_, dim_of(feature));
    }
  });
}

// Rows read their gradients in random order. Without packing, the result's long stride would map
// those reads to a few cache sets.
void Tables::pack_gradient(int64_t table, Gradient gradient) {
  const int64_t dim = config_.tables[table].dim;
  const bool is_pooled = config_.pooling != Pooling::None;
  size_t size = 0;
  for (const int64_t feature : features_[table]) {
    const std::span<const int64_t> bags = batch_.bags(feature);
    const int64_t first = is_pooled ? 0 : bags.front();
    const int64_t last = is_pooled ? batch_.samples : bags.back();
    const float* start =
        gradient.data + (is_pooled ? columns_[feature] * gradient.column_stride : 0);
    packed_[table].resize(std::max(packed_[table].size(), size + (last - first) * dim));
    for (int64_t row = first; row < last; ++row, size += dim) {
      const float* from = start + row * gradient.row_stride;
      const std::span<float> to = std::span(packed_[table]).subspan(size, dim);
      if (gradient.column_stride == 1) {
        std::copy_n(from, dim, to.begin());
      } else {
        for (int64_t at = 0; at < dim; ++at) to[at] = from[at * gradient.column_stride];
      }
      if (config_.pooling != Pooling::Mean) continue;
      const auto ids = std::span(batch_.ids).subspan(bags[row], bags[row + 1] - bags[row]);
      const auto kept = static_cast<float>(std::ssize(ids) - std::ranges::count(ids, kDropped));
      for (float& value : to) value /= std::max(kept, 1.0F);
    }
  }
}

void Tables::run_updates(const Kernels& kernels, const UpdateTask& common,
                         c10::function_ref<const float*(int64_t)> gradients_of) const {
  const auto work_of = [&](int64_t table) {
    return std::ssize(groups_[table].uses) * config_.tables[table].dim;
  };
  int64_t total = 0;
  for (int64_t table = 0; table < std::ssize(groups_); ++table) total += work_of(table);
  const int64_t threads = cpu::threads_for(total);
  std::vector<UpdateTask> tasks;
  for (int64_t table = 0; table < std::ssize(groups_); ++table) {
    const int64_t count = std::ssize(groups_[table].ids);
    if (count == 0) continue;
    UpdateTask task = common;
    task.table = table;
    task.dim = config_.tables[table].dim;
    task.groups = &groups_[table];
    task.gradients = gradients_of(table);
    const int64_t parts = divide_up(work_of(table), divide_up(total, threads * kTasksPerThread));
    for (task.begin = 0; task.begin < count; task.begin = task.end) {
      task.end = std::min(count, task.begin + divide_up(count, parts));
      tasks.push_back(task);
    }
  }
  cpu::for_tasks_on_threads(std::ssize(tasks), threads,
                            [&](int64_t task) { kernels.update(tasks[task]); });
}

void Tables::apply(double lr, const float* scales,
                   c10::function_ref<const float*(int64_t)> gradients_of) {
  check_rate(lr);
  store_->update(groups_, [&] {
    ++progress_.step;
    run_updates(kernels_, {.scales = scales, .rule = config_.rule, .lr = lr, .progress = progress_},
                gradients_of);
  });
}

void Tables::update(const Input& input, Gradient gradient, double lr) {
  TORCH_CHECK(kernels_.update != nullptr,
              "embeddings: quantized tables cannot be trained. Freeze them with "
              "requires_grad_(False)");
  // Here and not in the module, since a compiled or replayed step runs none of its code.
  TORCH_CHECK(config_.count_ranks == nullptr || config_.count_ranks() == 1,
              "embeddings: torch.distributed has several ranks, and each would train its own copy "
              "of these tables, which DistributedDataParallel does not keep equal. Use "
              "ShardedEmbeddingBags, or pass rank_local=True if the ranks' tables are meant to "
              "differ");
  const auto lock = enter();
  batch_.assign(config_, input.ids, input.offsets);
  if (config_.is_deferred) sums_.resize(groups_.size());
  const int64_t threads = cpu::threads_for(std::ssize(batch_.ids) * max_dim_);
  const bool is_grouped = store_->lend_groups(batch_, groups_);
  cpu::for_tasks_on_threads(std::ssize(groups_), threads, [&](int64_t table) {
    if (!is_grouped) group_by_row(config_, batch_, features_[table], groups_[table]);
    pack_gradient(table, gradient);
    if (config_.is_deferred) sums_[table].locate(groups_[table], config_.tables[table].dim);
  });
  const auto packed = [&](int64_t table) { return packed_[table].data(); };
  if (config_.is_deferred) {
    // Descent at a rate of -1 adds the gradient.
    run_updates(float_kernels_, {.scales = input.sample_weights, .lr = -1, .progress = {1}},
                packed);
  } else {
    apply(lr, input.sample_weights, packed);
  }
}

void Tables::step(double lr) {
  const auto lock = enter();
  if (sums_.empty()) return;
  cpu::for_tasks_on_threads(std::ssize(sums_), cpu::threads_for(std::ssize(batch_.ids) * max_dim_),
                            [&](int64_t table) { sums_[table].as_groups(groups_[table]); });
  apply(lr, nullptr, [&](int64_t table) { return sums_[table].data(); });
  sums_.clear();
}

void Tables::drop_gradients() {
  const auto lock = enter();
  sums_.clear();
}

void Tables::prefetch(const Input& input) {
  const auto lock = enter();
  batch_.assign(config_, input.ids, input.offsets);
  store_->prefetch(batch_);
}

void Tables::flush() {
  const auto lock = enter();
  store_->flush(progress_);
}

void Tables::stage_flush() {
  const auto lock = enter();
  store_->stage_flush(progress_);
}

void Tables::finish_flush() {
  const auto lock = enter();
  store_->finish_flush(progress_);
}

void Tables::close() {
  const auto lock = enter();
  store_.reset();
}

void Tables::check_rows(int64_t table, int64_t first, int64_t bytes) const {
  const TableShape& shape = config_.tables.at(table);
  TORCH_INTERNAL_ASSERT(first >= 0 && bytes > 0 && bytes % shape.record_bytes() == 0 &&
                        bytes / shape.record_bytes() <= shape.rows - first);
}

void Tables::read(int64_t table, int64_t first, std::span<std::byte> records) {
  const auto lock = enter();
  check_rows(table, first, std::ssize(records));
  store_->read(table, first, records);
}

void Tables::write(int64_t table, int64_t first, std::span<const std::byte> records) {
  const auto lock = enter();
  check_rows(table, first, std::ssize(records));
  store_->write(table, first, records);
}

TableMemory Tables::memory_of(int64_t table) {
  const auto lock = enter();
  return store_->memory_of(table);
}

void Tables::set_rule(const Rule& rule) {
  const auto lock = enter();
  TORCH_INTERNAL_ASSERT(rule.optimizer == config_.rule.optimizer);
  config_.rule = rule;
}

Progress Tables::progress() {
  const auto lock = enter();
  return progress_;
}

void Tables::set_progress(Progress progress) {
  const auto lock = enter();
  progress_ = progress;
}

CacheStats Tables::stats() {
  const auto lock = enter();
  return store_->stats();
}

int64_t Tables::dropped_ids() {
  const auto lock = enter();
  return dropped_ids_;
}

}  // namespace kiln::embedding
