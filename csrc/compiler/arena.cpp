#include "compiler/arena.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace kiln {
namespace {

// Smaller temporaries stay in the arena, whose few cache lines remain hot.
constexpr int64_t kMinHostedBytes = 64 << 10;
constexpr int64_t kMinPeakBytes = 4 << 20;
// Lowering the peak moves it to another step, so this takes several rounds.
constexpr int kHostingRounds = 4;
// The arena is laid out for each new size, which must take far less time than writing it.
constexpr int64_t kBytesOfComparison = 128;
// Gaps of up to one part in this many are tolerated.
constexpr int64_t kToleratedGaps = 100;

// Best fit over the gaps, which are kept in order of address.
class ArenaLayout {
 public:
  int64_t size() const { return size_; }

  int64_t take(int64_t bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->bytes >= bytes && (best == gaps_.end() || gap->bytes < best->bytes)) best = gap;
    }
    if (best == gaps_.end()) {
      if (gaps_.empty() || gaps_.back().end() != size_) gaps_.push_back({size_, 0});
      best = gaps_.end() - 1;
      best->bytes = bytes;
      size_ = best->end();
    }
    const int64_t offset = best->offset;
    *best = {offset + bytes, best->bytes - bytes};
    if (best->bytes == 0) gaps_.erase(best);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    auto gap =
        gaps_.insert(std::ranges::lower_bound(gaps_, offset, {}, &Gap::offset), {offset, bytes});
    join_with_next(gap);
    if (gap != gaps_.begin()) join_with_next(gap - 1);
  }

 private:
  struct Gap {
    int64_t offset;
    int64_t bytes;
    int64_t end() const { return offset + bytes; }
  };

  void join_with_next(std::vector<Gap>::iterator gap) {
    const auto next = gap + 1;
    if (next == gaps_.end() || gap->end() != next->offset) return;
    gap->bytes += next->bytes;
    gaps_.erase(next);
  }

  std::vector<Gap> gaps_;
  int64_t size_ = 0;
};

struct Peak {
  int32_t step;
  int64_t bytes;
};

Peak find_peak(std::span<const LiveRange> ranges) {
  std::vector<int64_t> live(std::ranges::max(ranges, {}, &LiveRange::last_step).last_step + 2);
  for (const LiveRange& range : ranges) {
    if (range.host >= 0) continue;
    live[range.first_step] += range.bytes;
    live[range.last_step + 1] -= range.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  const auto most = std::ranges::max_element(live);
  return {static_cast<int32_t>(most - live.begin()), *most};
}

// Moves the temporaries that are live at this step into the hosts. For example, a layer's
// activations fit into the gradients of the layer before. Returns whether any moved.
bool place_in_hosts(std::span<LiveRange> ranges, std::span<Host> hosts, int32_t step) {
  std::vector<LiveRange*> live;
  for (LiveRange& range : ranges) {
    if (range.host < 0 && range.bytes >= kMinHostedBytes && range.first_step <= step &&
        step <= range.last_step)
      live.push_back(&range);
  }
  std::ranges::stable_sort(live, std::greater<>(), &LiveRange::bytes);
  bool has_moved = false;
  for (LiveRange* range : live) {
    // Take the host that is written soonest, because it fits the fewest other temporaries.
    const auto host = std::find_if(
        std::ranges::upper_bound(hosts, range->last_step, {}, &Host::first_step), hosts.end(),
        [&](const Host& any) { return any.used + range->bytes <= any.bytes; });
    if (host == hosts.end()) continue;
    range->host = host->buffer;
    range->offset = std::exchange(host->used, host->used + range->bytes);
    has_moved = true;
  }
  return has_moved;
}

int64_t place_in_order(std::span<LiveRange> ranges) {
  ArenaLayout arena;
  std::vector<const LiveRange*> live;  // a heap, with the first to end on top
  for (LiveRange& range : ranges) {
    if (range.host >= 0) continue;
    while (!live.empty() && live.front()->last_step < range.first_step) {
      arena.give_back(live.front()->offset, live.front()->bytes);
      std::ranges::pop_heap(live, std::greater<>(), &LiveRange::last_step);
      live.pop_back();
    }
    range.offset = arena.take(range.bytes);
    live.push_back(&range);
    std::ranges::push_heap(live, std::greater<>(), &LiveRange::last_step);
  }
  return arena.size();
}

// Leaves fewer gaps, but takes quadratic time. Each range gets the lowest offset that is still
// free.
int64_t place_largest_first(std::span<LiveRange> ranges) {
  std::vector<LiveRange*> order;
  for (LiveRange& range : ranges) {
    if (range.host < 0) order.push_back(&range);
  }
  std::ranges::stable_sort(order, std::greater<>(), &LiveRange::bytes);
  std::vector<LiveRange> placed;  // in order of address
  int64_t size = 0;
  for (LiveRange* range : order) {
    int64_t offset = 0;
    for (const LiveRange& other : placed) {
      if (other.offset >= offset + range->bytes) break;
      if (other.first_step <= range->last_step && range->first_step <= other.last_step)
        offset = std::max(offset, other.offset + other.bytes);
    }
    range->offset = offset;
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &LiveRange::offset), *range);
    size = std::max(size, offset + range->bytes);
  }
  return size;
}

bool is_worth_packing(std::span<const LiveRange> ranges, int64_t size) {
  const int64_t count = std::ssize(ranges);
  return size >= kMinPeakBytes && count * count * kBytesOfComparison <= size &&
         size - find_peak(ranges).bytes > size / kToleratedGaps;
}

}  // namespace

int64_t lay_out_arena(std::span<LiveRange> ranges, std::vector<Host> hosts) {
  std::erase_if(hosts, [](const Host& host) { return host.bytes < kMinHostedBytes; });
  std::ranges::stable_sort(hosts, {}, &Host::first_step);
  for (int round = 0; round < kHostingRounds && !hosts.empty() && !ranges.empty(); ++round) {
    const Peak peak = find_peak(ranges);
    if (peak.bytes < kMinPeakBytes || !place_in_hosts(ranges, hosts, peak.step)) break;
  }
  const int64_t size = place_in_order(ranges);
  if (!is_worth_packing(ranges, size)) return size;
  std::vector<LiveRange> packed(ranges.begin(), ranges.end());
  const int64_t packed_size = place_largest_first(packed);
  if (packed_size < size) std::ranges::copy(packed, ranges.begin());
  return std::min(size, packed_size);
}

}  // namespace kiln
