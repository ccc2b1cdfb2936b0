#include "embedding/groups.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace kiln::embedding {
namespace {

struct Item {
  int64_t id;
  Use use;
};

// A stable radix sort. The result is in one of the two spans.
std::span<Item> sort_by_id(std::span<Item> items, std::span<Item> spare, int64_t rows) {
  constexpr int kMaxDigitBits = 11;
  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(rows)));
  // With few items, use narrow digits, since many counters would cost more than they save.
  const int widest = std::clamp(static_cast<int>(std::bit_width(items.size())), 4, kMaxDigitBits);
  const int passes = (bits + widest - 1) / widest;
  const int digit_bits = (bits + passes - 1) / passes;
  const int64_t mask = (int64_t{1} << digit_bits) - 1;
  std::array<uint32_t, size_t{1} << kMaxDigitBits> counters;
  const std::span<uint32_t> places = std::span(counters).first(mask + 1);
  for (int shift = 0; shift < bits; shift += digit_bits) {
    std::ranges::fill(places, 0);
    for (const Item& item : items) ++places[(item.id >> shift) & mask];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), uint32_t{0});
    for (const Item& item : items) spare[places[(item.id >> shift) & mask]++] = item;
    std::swap(items, spare);
  }
  return items;
}

std::span<Item> collect(const Batch& batch, std::span<const int64_t> features, bool is_pooled,
                        Item* items) {
  Item* next = items;
  uint32_t result = 0;
  for (const int64_t feature : features) {
    const std::span<const int64_t> bags = batch.bags(feature);
    for (size_t bag = 0; bag + 1 < bags.size(); ++bag) {
      for (int64_t at = bags[bag], end = bags[bag + 1]; at < end; ++at) {
        const int64_t id = batch.ids[at];
        if (id != kDropped) *next++ = {id, {static_cast<uint32_t>(at), result}};
        result += is_pooled ? 0 : 1;
      }
      result += is_pooled ? 1 : 0;
    }
  }
  return {items, next};
}

}  // namespace

void group_by_row(const Config& config, const Batch& batch, std::span<const int64_t> features,
                  Groups& groups) {
  size_t count = 0;
  for (const int64_t feature : features)
    count += batch.bags(feature).back() - batch.bags(feature).front();
  thread_local std::vector<Item> scratch;
  if (scratch.size() < 2 * count) scratch.resize(2 * count);
  std::span<Item> items = collect(batch, features, config.pooling != Pooling::None, scratch.data());
  if (!items.empty()) {
    items = sort_by_id(items, std::span(scratch).subspan(count, items.size()),
                       config.tables[config.feature_tables[features[0]]].rows);
  }

  groups.uses.resize(items.size());
  groups.ids.resize(items.size());
  groups.starts.resize(items.size() + 1);
  // No branch, since whether an id repeats cannot be predicted.
  size_t distinct = 0;
  int64_t previous = kDropped;
  for (size_t at = 0; at < items.size(); ++at) {
    const Item item = items[at];
    groups.uses[at] = item.use;
    groups.ids[distinct] = item.id;
    groups.starts[distinct] = at;
    distinct += item.id != previous ? 1 : 0;
    previous = item.id;
  }
  groups.starts[distinct] = items.size();
  groups.ids.resize(distinct);
  groups.starts.resize(distinct + 1);
}

std::vector<std::vector<int64_t>> features_by_table(const Config& config) {
  std::vector<std::vector<int64_t>> features(config.tables.size());
  for (int64_t feature = 0; feature < std::ssize(config.feature_tables); ++feature)
    features[config.feature_tables[feature]].push_back(feature);
  return features;
}

}  // namespace kiln::embedding
