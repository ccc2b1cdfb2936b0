// Operators for torch_kiln/_generation/. Each does little work, for which ATen's general kernels
// would take many times as long.
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "compiler/philox.h"
#include "device/kernels.h"

namespace kiln {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kNoDistribution = "probability tensor contains either `inf`, `nan` or element < 0";

// Both are (batch, heads, positions, width).
void write_slot(const at::Tensor& cache, const at::Tensor& states, int64_t position) {
  TORCH_CHECK(cache.dim() == 4 && cache.is_contiguous() && cache.dtype() == states.dtype() &&
                  states.sizes().equals({cache.size(0), cache.size(1), 1, cache.size(3)}),
              "kiln: ", states.scalar_type(), " states of the sizes ", states.sizes(),
              " are not one position of a contiguous ", cache.scalar_type(), " cache of the sizes ",
              cache.sizes());
  TORCH_CHECK_INDEX(position >= 0 && position < cache.size(2), "kiln: position ", position,
                    " is outside a cache of ", cache.size(2));
  const at::Tensor source = states.stride(3) == 1 ? states : states.contiguous();
  const int64_t item = cache.element_size();
  const int64_t bytes = cache.size(3) * item;
  const auto* from = static_cast<const std::byte*>(source.const_data_ptr());
  auto* to = static_cast<std::byte*>(cache.mutable_data_ptr());
  for (int64_t row = 0; row < cache.size(0); ++row) {
    for (int64_t head = 0; head < cache.size(1); ++head) {
      std::memcpy(to + ((row * cache.size(1) + head) * cache.size(2) + position) * bytes,
                  from + (row * source.stride(0) + head * source.stride(1)) * item, bytes);
    }
  }
}

void write_position(const at::Tensor& keys, const at::Tensor& values, const at::Tensor& new_keys,
                    const at::Tensor& new_values, const at::Tensor& position) {
  TORCH_CHECK(position.numel() == 1, "kiln: expected one position, got ", position.numel());
  const int64_t at = *position.const_data_ptr<int64_t>();
  write_slot(keys, new_keys, at);
  write_slot(values, new_values, at);
}

struct Filters {
  int64_t top_k;
  double mass;  // that top-p rules out
  int64_t min_kept;
  double min_p;
};

// Draws from one row the token that transformers' top-k, top-p and min-p and the device's
// multinomial would. It orders only the tokens that may pass the filters, and makes random numbers
// only for those that do.
class Draw {
 public:
  // The row's random numbers begin at `first_number` of the stream.
  Draw(std::span<const float> scores, const Filters& filters, int64_t stream, int64_t first_number)
      : scores_(scores), filters_(filters), stream_(stream), first_number_(first_number) {}

  int64_t token() {
    keep_best();
    weigh();
    if (filters_.mass == 0) return race(0).token;
    const size_t first = find_nucleus();
    // The nucleus may end among equal scores. Which of them pass matters only if one would win.
    const float edge = candidates_[first].score;
    const std::span all(candidates_);
    const auto is_lower = [&](const Candidate& each) { return each.score < edge; };
    const size_t first_tied = first - std::ranges::partition(all.first(first), is_lower).size();
    const Candidate winner = race(first_tied);
    if (first_tied == first || winner.score != edge) return winner.token;
    std::ranges::partition(all.subspan(first), [&](const auto& it) { return it.score == edge; });
    order_as_aten(first_tied, edge);
    return race(first).token;
  }

 private:
  struct Candidate {
    int64_t token;
    float score;
    float weight;  // the best has 1
  };

  // Keeps the top k, and all tokens that tie with the last of them.
  void keep_best() {
    constexpr size_t kBlock = 32;
    const auto k = static_cast<size_t>(filters_.top_k);
    float bound = std::numeric_limits<float>::lowest();
    size_t limit = 2 * k;
    const auto thin_out = [&] {
      if (candidates_.size() <= k) return;
      const auto last = candidates_.begin() + filters_.top_k - 1;
      std::ranges::nth_element(candidates_, last, std::greater(), &Candidate::score);
      bound = last->score;
      std::erase_if(candidates_, [&](const Candidate& each) { return each.score < bound; });
      limit = 2 * candidates_.size();
    };
    for (size_t first = 0; first < scores_.size(); first += kBlock) {
      const size_t end = std::min(first + kBlock, scores_.size());
      // Most blocks have none, and this loop is vectorized.
      int count = 0;
      for (size_t at = first; at < end; ++at) count += int{!(scores_[at] < bound)};
      for (size_t at = first; count > 0 && at < end; ++at) {
        if (scores_[at] < bound) continue;
        TORCH_CHECK(scores_[at] < kInfinity, kNoDistribution);
        candidates_.push_back({static_cast<int64_t>(at), scores_[at], 0});
      }
      if (candidates_.size() >= limit) thin_out();
    }
    thin_out();
    TORCH_CHECK(!candidates_.empty(), kNoDistribution);
  }

  void weigh() {
    const float best = std::ranges::max(candidates_, {}, &Candidate::score).score;
    for (Candidate& each : candidates_) {
      each.weight = std::exp(each.score - best);
      total_ += each.weight;
    }
  }

  // Moves the tokens that top-p rules out to the front, followed by the lowest of the others.
  // Returns how many it rules out.
  size_t find_nucleus() {
    const size_t count = candidates_.size();
    const auto begin = candidates_.begin();
    // The first token that passes is in [low, high].
    auto low = begin;
    auto high = candidates_.end() - std::min(std::ssize(candidates_), filters_.min_kept);
    // Such weights cannot reach the mass even together, so they need no sorting.
    const double negligible = filters_.mass * total_ / 2 / static_cast<double>(count);
    const auto rest = std::ranges::partition(
        candidates_, [&](const Candidate& each) { return each.weight <= negligible; });
    if (rest.begin() <= high) low = rest.begin();
    const auto plus_weight = [](double sum, const Candidate& each) { return sum + each.weight; };
    double below = std::accumulate(begin, low, 0.0, plus_weight);
    std::ranges::nth_element(low, high, candidates_.end(), {}, &Candidate::score);
    while (low < high) {
      const auto middle = low + (high - low) / 2;
      std::ranges::nth_element(low, middle, high, {}, &Candidate::score);
      const double sum = std::accumulate(low, middle + 1, below, plus_weight);
      if (static_cast<float>(sum / total_) > static_cast<float>(filters_.mass)) {
        high = middle;
      } else {
        std::tie(low, below) = std::pair(middle + 1, sum);
      }
    }
    return low - begin;
  }

  // ATen's sort is not stable, so the order of ties depends on the whole row.
  void order_as_aten(size_t first_tied, float score) {
    const at::Tensor row = at::full({std::ssize(scores_)}, -kInfinity, at::kFloat);
    auto* const kept = row.mutable_data_ptr<float>();
    for (const Candidate& each : candidates_) kept[each.token] = each.score;
    const at::Tensor order = std::get<1>(row.sort());
    for (const int64_t token : std::span(order.const_data_ptr<int64_t>(), scores_.size())) {
      if (kept[token] == score) candidates_[first_tied++].token = token;
    }
  }

  // As draw_categories() in decompositions.cpp.
  Candidate race(size_t first) const {
    Candidate winner{};
    float highest = -1;
    for (const Candidate& each : std::span(candidates_).subspan(first)) {
      if (each.weight == 0 || each.weight < filters_.min_p) continue;
      const auto drawn = philox::uniform<double>(first_number_ + each.token, stream_, 0);
      const float speed = each.weight / -std::log1p(-static_cast<float>(drawn));
      if (speed > highest) std::tie(winner, highest) = std::tie(each, speed);
    }
    return winner;
  }

  std::span<const float> scores_;
  const Filters& filters_;
  int64_t stream_;
  int64_t first_number_;
  std::vector<Candidate> candidates_;
  double total_ = 0;
};

at::Tensor draw_likely(const at::Tensor& given, int64_t top_k, double mass, int64_t min_kept,
                       double min_p, std::optional<at::Generator> generator) {
  TORCH_CHECK(given.dim() == 2 && top_k > 0 && min_kept > 0 && min_p <= 1 && generator,
              "kiln: expected a matrix of scores on the device, and filters that keep a token");
  const at::Tensor scores = given.contiguous();
  const int64_t width = scores.size(1);
  const Filters filters{std::min(top_k, width), mass, min_kept, min_p};
  const auto stream = static_cast<int64_t>(generator->current_seed());
  at::Tensor tokens = at::empty({scores.size(0)}, at::kLong);
  for (int64_t row = 0; row < scores.size(0); ++row) {
    const std::span<const float> own(scores.const_data_ptr<float>() + row * width, width);
    tokens.mutable_data_ptr<int64_t>()[row] = Draw(own, filters, stream, row * width).token();
  }
  return tokens;
}

}  // namespace

void define_decoding_operators() {
  static auto* const own =
      new torch::Library(torch::Library::FRAGMENT, "_kiln", std::nullopt, __FILE__, __LINE__);
  own->def(
      "_write_position_(Tensor(a!) keys, Tensor(b!) values, Tensor new_keys, Tensor new_values, "
      "Tensor position) -> ()",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(write_position)));
  own->def(
      "_draw_likely(Tensor scores, int top_k, float mass, int min_kept, float min_p, *, "
      "Generator? generator=None) -> Tensor",
      torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(draw_likely)));
}

}  // namespace kiln
