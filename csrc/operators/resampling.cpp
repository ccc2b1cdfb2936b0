#include "operators/resampling.h"

#include <algorithm>

namespace kiln {
namespace {

// An array of a hand-written kernel, which may have to be staged in a temporary.
class Staged {
 public:
  Staged(const Lowerer& lowerer, int temporary, const View& view, bool has_channels_inside)
      : given_(view.rank() == 3 ? view.unsqueezed(dim_bit(2)) : view),
        has_channels_inside_(has_channels_inside) {
    if (!view) return;
    const Quantities strides =
        has_channels_inside ? channels_last_strides(given_.sizes) : row_major_strides(given_.sizes);
    is_direct_ = view.dtype == math_dtype(view.dtype);
    for (size_t dim = 0; dim < strides.size(); ++dim) {
      is_direct_ = is_direct_ && (given_.sizes[dim] == 1 || given_.strides[dim] == strides[dim]);
    }
    used_ = is_direct_ ? given_ : lowerer.temporary(temporary, given_.sizes, strides);
  }

  void copy_in(Lowerer& lowerer) const { copy(lowerer, given_, used_); }
  void copy_out(Lowerer& lowerer) const { copy(lowerer, used_, given_); }

  // As [images, height, width, length].
  View images() const {
    if (!used_) return {};
    const Quantities& sizes = used_.sizes;
    View view = used_;
    view.sizes = has_channels_inside_ ? Quantities{sizes[0], sizes[2], sizes[3], sizes[1]}
                                      : Quantities{sizes[0] * sizes[1], sizes[2], sizes[3], 1};
    view.strides = row_major_strides(view.sizes);
    return view;
  }

 private:
  void copy(Lowerer& lowerer, const View& from, const View& to) const {
    if (is_direct_) return;
    lowerer.begin(to.sizes);
    lowerer.store(to, lowerer.load(from));
  }

  View given_;
  View used_;
  bool has_channels_inside_;
  bool is_direct_ = true;
};

}  // namespace

bool validate_resampling(ShapeCall& call, const at::Tensor& source) {
  const Dims& sizes = call.inference.results.front().sizes;
  const auto is_small = [](IntArrayRef all) {
    return std::ranges::max(all.slice(2)) <= kMaxImageSide &&
           element_count(all.slice(2)) <= INT32_MAX;
  };
  if (!is_small(source.sizes()) || !is_small(sizes)) return true;
  const DType dtype = math_dtype(source.scalar_type());
  call.give_temporary(source.numel(), dtype);
  call.give_temporary(element_count(sizes), dtype);
  if (call.has("indices")) call.give_temporary(source.numel(), DType::Long);
  if (call.inference.results.size() > 1) call.give_temporary(element_count(sizes), DType::Long);
  return call.mark_validated(source.scalar_type());
}

void lower_resampling(Lowerer& lowerer, HandwrittenDraft handwritten, const View& source,
                      const View& places, c10::function_ref<Value(size_t axis)> read_parameter) {
  // The array that is usually the larger sets the layout, so that only the other is copied.
  const bool is_gradient = lowerer.has("grad_output");
  const bool is_inside = has_channels_inside(
      is_pooling(handwritten.sampling) == is_gradient ? lowerer.result() : source);
  const Staged from(lowerer, 0, source, is_inside);
  const Staged to(lowerer, 1, lowerer.result(), is_inside);
  const Staged winners(lowerer, 2, places, is_inside);
  const bool writes_places = handwritten.kind == Handwritten::Kind::Maxima;

  from.copy_in(lowerer);
  if (!writes_places) winners.copy_in(lowerer);
  handwritten.dtype = math_dtype(source.dtype);
  handwritten.arrays = {lowerer.array(from.images()),
                        lowerer.array(to.images(), /*is_written=*/true),
                        lowerer.array(winners.images(), writes_places)};
  lowerer.begin_handwritten(std::move(handwritten));
  for (size_t axis = 0; axis < 2; ++axis) {
    if (!read_parameter(axis)) lowerer.number(0, DType::Long);
  }
  if (writes_places) winners.copy_out(lowerer);
  to.copy_out(lowerer);
}

}  // namespace kiln
