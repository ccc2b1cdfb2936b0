// All the state of one TableBatchedEmbeddingBags. Any thread may call it.
#pragma once

#include <mutex>
#include <optional>

#include "embedding/gradient_sums.h"
#include "embedding/kernels.h"
#include "embedding/storage/store.h"

namespace kiln::embedding {

struct Input {
  Integers ids;
  Integers offsets;
  // One for each id, or null.
  const float* sample_weights;
};

// The gradient of a lookup's result.
struct Gradient {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

class Tables {
 public:
  Tables(Config config, const std::optional<FolderOptions>& folder);
  ~Tables();
  Tables(const Tables&) = delete;
  Tables& operator=(const Tables&) = delete;

  const Config& config() const { return config_; }
  // Of a lookup's result.
  int64_t width() const { return config_.pooling == Pooling::None ? max_dim_ : columns_.back(); }
  int64_t max_dim() const { return max_dim_; }

  // `rows` is null, or takes max_dim() numbers for each id: its row as it is now.
  void look_up(const Input& input, float* out, float* rows);
  void sample_weight_gradient(const Input& input, const float* gradient, const float* rows,
                              float* out);
  // Applies the gradient, or in deferred mode adds it to those that step() applies.
  void update(const Input& input, Gradient gradient, double lr);
  void step(double lr);
  void drop_gradients();
  void prefetch(const Input& input);
  void flush();
  // A flush in two parts. Between them, the caller renames commit.bin.new and makes no other call.
  void stage_flush();
  void finish_flush();
  // Frees the rows without a flush. Later calls throw.
  void close();

  void read(int64_t table, int64_t first, std::span<std::byte> records);
  void write(int64_t table, int64_t first, std::span<const std::byte> records);
  TableMemory memory_of(int64_t table);
  void set_rule(const Rule& rule);
  Progress progress();
  void set_progress(Progress progress);
  CacheStats stats();
  int64_t dropped_ids();

 private:
  std::unique_lock<std::mutex> enter();
  bool is_inherited_folder() const;
  int64_t dim_of(int64_t feature) const;
  void check_rows(int64_t table, int64_t first, int64_t bytes) const;
  // Calls action(feature, its first sample, the bags' offsets) for stretches of the batch.
  void for_bags(c10::function_ref<void(int64_t, int64_t, std::span<const int64_t>)> action) const;
  void pack_gradient(int64_t table, Gradient gradient);
  // Runs the kernel over the groups of every table. `common` lacks what differs between them.
  void run_updates(const Kernels& kernels, const UpdateTask& common,
                   c10::function_ref<const float*(int64_t)> gradients_of) const;
  void apply(double lr, const float* scales, c10::function_ref<const float*(int64_t)> gradients_of);

  Config config_;
  std::vector<std::vector<int64_t>> features_;
  // Where each feature starts in a pooled result.
  std::vector<int64_t> columns_{0};
  int64_t max_dim_ = 0;
  Kernels kernels_;
  Kernels float_kernels_;
  // The process that opened the folder, if there is one.
  std::optional<int> owner_;

  std::mutex mutex_;
  std::unique_ptr<Store> store_;
  Progress progress_;
  int64_t dropped_ids_ = 0;
  // Empty until a deferred backward.
  std::vector<GradientSums> sums_;

  // Kept between calls, since fresh pages cost more than the work on them.
  Batch batch_;
  std::vector<const std::byte*> addresses_;
  std::vector<Groups> groups_;
  std::vector<std::vector<float>> packed_;
};

}  // namespace kiln::embedding
