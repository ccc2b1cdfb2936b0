// A convolution and its filter's gradient, as matmuls with the matrix of an image's patches
// (implicit im2col). The convolution's groups are the matmul's batches.
#include <algorithm>

#include "cpu/handwritten/filter.h"
#include "cpu/handwritten/kept.h"
#include "cpu/handwritten/patches.h"
#include "cpu/handwritten/recoded.h"
#include "cpu/handwritten/winograd/winograd.h"

namespace kiln::cpu {
namespace {

// A K step holds every tap of some channels: 64 of them for a 3x3 filter.
constexpr int64_t kTapsKStep = 576;
// The gathered right operand of a filter's gradient is used by few rows, so it is kept small.
constexpr int64_t kFilterKStep = 256;
// Gathered patches stay in the first-level cache.
constexpr int64_t kGatheredRows = 2 * kStripRows;

int64_t channel_run(const Array& filter) {
  const int64_t channels = filter.sizes[1];
  const int64_t taps = filter.sizes[2] * filter.sizes[3];
  if (taps == 1) return even_k_step(channels);
  return std::min(channels, std::max(kMaxLanes, kTapsKStep / taps / kMaxLanes * kMaxLanes));
}

class Convolution final : public MatmulOperands {
 public:
  Convolution(const HandwrittenCall& call, const DenseImages& images)
      : MatmulOperands({}),
        call_(call),
        filter_(call),
        patches_(call, images, channel_run(call.handwritten.arrays[1])) {
    sizes = {.batches = call.handwritten.groups,
             .rows = patches_.rows(),
             .columns = call.handwritten.columns,
             .k = patches_.columns(),
             .k_step = channel_run(call.handwritten.arrays[1]) * patches_.taps()};
    sizes.packs_left = !patches_.are_pixels();
    if (sizes.packs_left) sizes.group_rows = kGatheredRows;
  }

  Strips left(int64_t group, Range rows, Range k, float* memory) const override {
    if (patches_.are_pixels())
      return strips_of(starting_at(patches_.pixels(group), rows.first, k.first));
    const Block block{memory, k.count, rows.count, k.count};
    patches_.gather(group, rows.first, k.first, block);
    return strips_of(matrix_of(block));
  }

  Panels right(int64_t group, Range k, Range columns, float* memory) const override {
    const VectorLoops& loops = call_.loops;
    const Range channels{k.first / filter_.taps(), k.count / filter_.taps()};
    if (filter_.taps() == 1 && !filter_.has_phases()) {
      return loops.pack_panels(starting_at(filter_.first_tap(group), channels.first, columns.first),
                               channels.count, columns.count, memory);
    }
    return fill_panels(loops, k.count, columns, memory, [&](const Block& panel, int64_t column) {
      filter_.pack(group, channels, column, panel);
    });
  }

 private:
  const HandwrittenCall& call_;
  Filter filter_;
  Patches patches_;
};

class FilterGradient final : public MatmulOperands {
 public:
  FilterGradient(const HandwrittenCall& call, const DenseImages& images, const DenseImages& grad)
      : MatmulOperands({}),
        loops_(call.loops),
        grad_(grad),
        patches_(call, images, call.handwritten.channel_run) {
    sizes = {.batches = call.handwritten.groups,
             .rows = grad_.channels / call.handwritten.groups,
             .columns = patches_.columns(),
             .k = patches_.rows(),
             .k_step = even_k_step(patches_.rows(), kFilterKStep),
             .packs_left = true};
  }

  Strips left(int64_t group, Range rows, Range k, float* memory) const override {
    return left_block(loops_, sizes.word,
                      transposed(starting_at(grad_.matrix(), 0, group * sizes.rows)), rows, k,
                      memory);
  }

  Panels right(int64_t group, Range k, Range columns, float* memory) const override {
    if (patches_.are_pixels()) {
      return loops_.pack_panels(starting_at(patches_.pixels(group), k.first, columns.first),
                                k.count, columns.count, memory);
    }
    return fill_panels(loops_, k.count, columns, memory, [&](const Block& panel, int64_t column) {
      patches_.gather(group, k.first, column, panel);
    });
  }

 private:
  const VectorLoops& loops_;
  const DenseImages& grad_;
  Patches patches_;
};

// A word holds neighbouring channels, which must belong to one group.
bool convolve_as_words(const HandwrittenCall& call) {
  const bool has_pairs =
      call.handwritten.groups == 1 || call.handwritten.arrays[1].sizes[1] % 2 == 0;
  const Word word = has_pairs ? call.word() : Word::Float;
  Recoded recoded(call, word);
  recoded.convert(0, 1);
  recoded.lay_out(1, 1);
  const DenseImages images(recoded.call(), 0);
  Convolution plain(recoded.call(), images);
  plain.sizes.word = word;
  const auto fill_filter = [&] { recoded.fill(1); };
  const KeptPanels kept =
      bytes_of(call.element(1)) > 1 ? KeptPanels(call, 1, plain, fill_filter) : KeptPanels();
  if (!kept) fill_filter();
  return multiply_in_blocks(recoded.call(), plain, kept);
}

// A word holds the same pixel of neighbouring images.
bool find_filter_gradient_as_words(const HandwrittenCall& call) {
  const Word word = call.handwritten.arrays[0].sizes[0] > 1 ? call.word() : Word::Float;
  Recoded recoded(call, word);
  recoded.convert(0, 0);
  recoded.convert(1, 0);
  const DenseImages images(recoded.call(), 0);
  const DenseImages grad(recoded.call(), 1);
  FilterGradient plain(recoded.call(), images, grad);
  plain.sizes.word = word;
  return multiply_in_blocks(recoded.call(), plain, {});
}

}  // namespace

bool convolve(const HandwrittenCall& call) {
  if (!call.has_only_floats()) return convolve_as_words(call);
  const DenseImages images(call, 0);
  const Convolution plain(call, images);
  return !Filter(call).has_phases() && winograd::suits(call, plain.sizes.columns) &&
                 !winograd::may_be_masked(call)
             ? winograd::convolve(call, images, plain)
             : multiply_in_blocks(call, plain, KeptPanels(call, 1, plain));
}

bool find_filter_gradient(const HandwrittenCall& call) {
  if (!call.has_only_floats()) return find_filter_gradient_as_words(call);
  const DenseImages images(call, 0);
  const DenseImages grad(call, 1);
  const FilterGradient plain(call, images, grad);
  return winograd::suits(call, grad.channels)
             ? winograd::find_filter_gradient(call, images, grad, plain)
             : multiply_in_blocks(call, plain, {});
}

}  // namespace kiln::cpu
