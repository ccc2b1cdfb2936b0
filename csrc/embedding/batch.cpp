#include "embedding/batch.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>

#include "cpu/threads.h"

namespace kiln::embedding {
namespace {

std::string name_bag(const Config& config, const Batch& batch, int64_t bag) {
  const int64_t feature = bag / batch.samples;
  return c10::str("table ", config.feature_tables[feature], " (feature ", feature, "), sample ",
                  bag % batch.samples);
}

void check_offsets(const Config& config, const Batch& batch, int64_t count) {
  const std::vector<int64_t>& offsets = batch.offsets;
  const int64_t bags = std::ssize(offsets) - 1;
  TORCH_CHECK_VALUE(bags > 0 || (offsets[0] == 0 && count == 0),
                    "embeddings: a batch without samples has the offsets [0] and no ids, not [",
                    offsets[0], "] and ", count, " ids");
  for (int64_t bag = 0; bag < bags; ++bag) {
    const int64_t begin = offsets[bag];
    const int64_t end = offsets[bag + 1];
    const bool is_good =
        begin <= end && end <= count && (bag > 0 || begin == 0) && (bag + 1 < bags || end == count);
    TORCH_CHECK_VALUE(is_good, "embeddings: ", name_bag(config, batch, bag), " has the offsets ",
                      begin, " to ", end, ", but offsets must start at 0, never fall, and end at ",
                      count, ", the number of ids");
  }
}

// Returns whether all the ids are in their tables.
template <typename Id>
bool copy_ids(const Config& config, Batch& batch, std::span<const Id> ids) {
  std::atomic<bool> all_fit{true};
  cpu::for_tasks_on_threads(
      std::ssize(config.feature_tables), cpu::threads_for(std::ssize(ids)), [&](int64_t feature) {
        const std::span<const int64_t> bags = batch.bags(feature);
        int64_t* copies = batch.ids.data();
        uint64_t largest = 0;
        for (int64_t at = bags.front(), end = bags.back(); at < end; ++at) {
          copies[at] = ids[at];
          largest = std::max(largest, static_cast<uint64_t>(copies[at]));
        }
        const auto rows = static_cast<uint64_t>(config.tables[config.feature_tables[feature]].rows);
        if (largest >= rows) all_fit = false;
      });
  return all_fit;
}

void replace_bad_ids(const Config& config, Batch& batch) {
  const bool drops = config.bad_ids == BadIds::Drop;
  for (int64_t bag = 0; bag + 1 < std::ssize(batch.offsets); ++bag) {
    const int64_t rows = config.tables[config.feature_tables[bag / batch.samples]].rows;
    for (int64_t at = batch.offsets[bag]; at < batch.offsets[bag + 1]; ++at) {
      int64_t& id = batch.ids[at];
      if (id >= 0 && id < rows) continue;
      // To FBGEMM, -1 is a pruned row and not a stray id.
      const bool raises = config.bad_ids == BadIds::Raise || (id == -1 && !drops);
      if (batch.dropped++ == 0 || raises) {
        batch.complaint = c10::str("embeddings: ", name_bag(config, batch, bag), " has the id ", id,
                                   ", but the table has ", rows, " rows");
        TORCH_CHECK_INDEX(!raises, batch.complaint);
      }
      id = drops ? kDropped : 0;
    }
  }
}

}  // namespace

int64_t sample_count(int64_t offsets, int64_t features) {
  TORCH_CHECK_VALUE(offsets > 0 && (offsets - 1) % features == 0, "embeddings: ", features,
                    " features and B samples take ", features, "*B+1 offsets, but there are ",
                    offsets);
  return (offsets - 1) / features;
}

void Batch::assign(const Config& config, Integers new_ids, Integers new_offsets) {
  const auto size = [](auto values) { return std::ssize(values); };
  const int64_t count = std::visit(size, new_ids);
  samples = sample_count(std::visit(size, new_offsets), std::ssize(config.feature_tables));
  std::visit([&](auto values) { offsets.assign(values.begin(), values.end()); }, new_offsets);
  check_offsets(config, *this, count);
  ids.resize(count);
  dropped = 0;
  if (!std::visit([&](auto values) { return copy_ids(config, *this, values); }, new_ids))
    replace_bad_ids(config, *this);
}

}  // namespace kiln::embedding
