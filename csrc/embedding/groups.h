// A batch's ids, grouped by the row that they name.
#pragma once

#include <limits>

#include "embedding/batch.h"

namespace kiln::embedding {

// Positions in a batch have 32 bits.
constexpr int64_t kMaxBatchSize = std::numeric_limits<int32_t>::max();

// One appearance of a row in a batch.
struct Use {
  uint32_t position;
  // Which of the table's results it went into, counted over the table's features in order: the
  // bag, or without pooling the id.
  uint32_t result;
};

// Of one table.
struct Groups {
  // Distinct and ascending.
  std::vector<int64_t> ids;
  // The uses of ids[i] are those from starts[i] to starts[i + 1], in the batch's order.
  std::vector<uint32_t> starts;
  std::vector<Use> uses;
  // Where the rows are, as the store fills it in.
  std::vector<Row> rows;
};

// `features` are those that read the table.
void group_by_row(const Config& config, const Batch& batch, std::span<const int64_t> features,
                  Groups& groups);

// The features that read each table.
std::vector<std::vector<int64_t>> features_by_table(const Config& config);

}  // namespace kiln::embedding
