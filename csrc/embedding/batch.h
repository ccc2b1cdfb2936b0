// One call's ids and offsets, copied and checked.
#pragma once

#include <span>
#include <string>
#include <variant>

#include "embedding/config.h"

namespace kiln::embedding {

using Integers = std::variant<std::span<const int32_t>, std::span<const int64_t>>;

// Stands for an id that is outside its table.
constexpr int64_t kDropped = -1;

struct Batch {
  // Throws on bad offsets, and on a bad id unless the tables drop or redirect those.
  void assign(const Config& config, Integers new_ids, Integers new_offsets);

  // The offsets of a feature's bags: one more than there are samples.
  std::span<const int64_t> bags(int64_t feature) const {
    return std::span(offsets).subspan(feature * samples, samples + 1);
  }

  std::vector<int64_t> ids;
  std::vector<int64_t> offsets;
  int64_t samples = 0;
  // The number of ids that were dropped or redirected.
  int64_t dropped = 0;
  // Describes the first id that was dropped.
  std::string complaint;
};

// Throws unless there is a whole number of samples.
int64_t sample_count(int64_t offsets, int64_t features);

}  // namespace kiln::embedding
