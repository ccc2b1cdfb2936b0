// What is fixed when a set of tables is made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kiln::embedding {

enum class Pooling : uint8_t { Sum, Mean, None };
enum class Precision : uint8_t { Float32, Float16, BFloat16, Int8, Int4 };
enum class Optimizer : uint8_t { Sgd, Adagrad, RowwiseAdagrad, Adam };
// What becomes of an id outside its table. Redirected ids read row 0, as FBGEMM's do.
enum class BadIds : uint8_t { Raise, Drop, Redirect, RedirectQuietly };

// A row's *record* is its weights, padded to a multiple of four bytes, and then its optimizer
// state.
struct TableShape {
  int64_t rows;
  int64_t dim;
  int64_t weight_bytes;
  int64_t state_bytes;

  int64_t record_bytes() const { return weight_bytes + state_bytes; }
};

struct Rule {
  Optimizer optimizer = Optimizer::Sgd;
  double eps = 0;
  double weight_decay = 0;
  double beta1 = 0;
  double beta2 = 0;
  bool decouples_decay = false;
  bool rounds_to_nearest = false;
};

struct Config {
  std::vector<TableShape> tables;
  std::vector<int64_t> feature_tables;
  Pooling pooling;
  Precision precision;
  Rule rule;
  bool is_deferred;
  BadIds bad_ids;
  // If set, it gives the number of ranks in the job, and an update refuses more than one.
  int64_t (*count_ranks)() = nullptr;
};

// What a run needs, besides the records, to resume with the same bits.
struct Progress {
  int64_t step = 0;
  int64_t seed = 0;

  bool operator==(const Progress&) const = default;
};

struct Row {
  std::byte* weights;
  float* state;
};

}  // namespace kiln::embedding
