// The loops over rows. Each result is summed by one thread in the batch's order.
#pragma once

#include "embedding/groups.h"

namespace kiln::embedding {

// Some bags of one feature.
struct PoolTask {
  int64_t dim;
  std::span<const int64_t> offsets;
  // These two are indexed by the offsets. A dropped id's row is null; `scales` may be.
  const std::byte* const* rows;
  const float* scales;
  bool is_mean;
  float* out;
  int64_t out_stride;
};

// One float32 copy of each row, zeros for a null one.
struct GatherTask {
  int64_t dim;
  std::span<const std::byte* const> rows;
  float* out;
  int64_t out_stride;
};

// Some of one table's groups.
struct UpdateTask {
  int64_t dim;
  const Groups* groups;
  int64_t begin;
  int64_t end;
  // `dim` numbers for each Use::result.
  const float* gradients;
  // One for each Use::position, or null.
  const float* scales;
  Rule rule;
  double lr;
  // Both choose the rounding's noise. The step counts from 1.
  Progress progress;
  int64_t table;
};

struct Kernels {
  void (*pool)(const PoolTask&);
  void (*gather)(const GatherTask&);
  // Null for quantized rows.
  void (*update)(const UpdateTask&);
};

Kernels select_kernels(Precision precision);

float dot(const float* left, const float* right, int64_t dim);

}  // namespace kiln::embedding
