// Pooling and upsampling. Each takes one axis and then the other, so a window costs its height and
// its width and not their product.
#include <algorithm>
#include <bit>

#include "cpu/handwritten/kernels.h"
#include "cpu/handwritten/tap_table.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kParallelPixels = 65'536;
// The intermediate result of the two passes stays in the first-level cache.
constexpr int64_t kBandElements = 4096;

// One of the hand-written kernel's arrays.
template <typename Number>
struct Images {
  Number* data;
  int64_t count;
  int64_t height;
  int64_t width;
  int64_t length;

  Images(const HandwrittenCall& call, size_t array)
      : data(call.data<Number>(array)),
        count(call.handwritten.arrays[array].sizes[0]),
        height(call.handwritten.arrays[array].sizes[1]),
        width(call.handwritten.arrays[array].sizes[2]),
        length(call.handwritten.arrays[array].sizes[3]) {}

  int64_t row_elements() const { return width * length; }
  int64_t elements() const { return count * height * row_elements(); }
  Number* row(int64_t image, int64_t at = 0) const {
    return data + (image * height + at) * row_elements();
  }
};

template <typename Real>
const ResamplingLoops<Real>& resampling_loops(const HandwrittenCall& call) {
  if constexpr (std::is_same_v<Real, float>) {
    return call.loops.resample_floats;
  } else {
    return call.loops.resample_doubles;
  }
}

template <typename Real>
class Resampler {
 public:
  explicit Resampler(const HandwrittenCall& call)
      : loops_(resampling_loops<Real>(call)),
        from_(call, 0),
        to_(call, 1),
        down_(find_taps<Real>(call.handwritten, 0, from_.height, to_.height,
                              std::bit_cast<double>(call.params[0]))),
        across_(find_taps<Real>(call.handwritten, 1, from_.width, to_.width,
                                std::bit_cast<double>(call.params[1]))) {}

  void run() const {
    // Without channels innermost, the horizontal pass is scalar, so it runs on the side with fewer
    // rows.
    if (from_.length == 1 && from_.height < to_.height && down_.divisors.empty()) {
      across_first();
    } else {
      down_first();
    }
  }

 private:
  bool is_large() const { return from_.elements() + to_.elements() >= kParallelPixels; }

  void across_first() const {
    for_ranges(to_.count, is_large(), [&](int64_t image, int64_t end) {
      const Scratch scratch(from_.height * to_.width * int64_t{sizeof(Real)});
      auto* between = reinterpret_cast<Real*>(scratch.data());
      for (; image < end; ++image) {
        loops_.blend(across_.blend(from_.height, 1, 0, to_.width), from_.row(image), between);
        loops_.blend(down_.blend(1, to_.width, 0, to_.height), between, to_.row(image));
      }
    });
  }

  void down_first() const {
    const int64_t band = std::clamp<int64_t>(kBandElements / from_.row_elements(), 1, to_.height);
    const int64_t bands = divide_up(to_.height, band);
    for_ranges(to_.count * bands, is_large(), [&](int64_t task, int64_t end) {
      const Scratch scratch(band * from_.row_elements() * int64_t{sizeof(Real)});
      auto* between = reinterpret_cast<Real*>(scratch.data());
      for (; task < end; ++task) {
        const int64_t image = task / bands;
        const int64_t first = task % bands * band;
        const int64_t rows = std::min(band, to_.height - first);
        loops_.blend(down_.blend(1, from_.row_elements(), first, first + rows), from_.row(image),
                     between);
        const Blend<Real> across = across_.blend(rows, to_.length, 0, to_.width);
        Real* sums = to_.row(image, first);
        loops_.blend(across, between, sums);
        if (!down_.divisors.empty())
          loops_.divide(across.axis, down_.divisors.data() + first, across_.divisors.data(), sums);
      }
    });
  }

  const ResamplingLoops<Real>& loops_;
  Images<const Real> from_;
  Images<Real> to_;
  TapTable<Real> down_;
  TapTable<Real> across_;
};

template <typename Real>
void pick_maxima(const HandwrittenCall& call) {
  const Images<const Real> from(call, 0);
  const Images<Real> to(call, 1);
  const Images<int64_t> places(call, 2);
  const std::vector<Span> rows = find_windows(call.handwritten, 0, from.height, to.height);
  const std::vector<Span> columns = find_windows(call.handwritten, 1, from.width, to.width);
  const Window::Pair& steps = call.handwritten.window.dilation;
  const bool is_large = from.elements() + to.elements() >= kParallelPixels;
  for_ranges(to.count * to.height, is_large, [&](int64_t task, int64_t end) {
    const int64_t line_bytes = from.row_elements() * int64_t{sizeof(Real)};
    const Scratch scratch(2 * line_bytes);
    Pick<Real> pick{.row_step = steps[0],
                    .across = {1, from.width, to.width, to.length, columns.data()},
                    .column_step = steps[1],
                    .line = reinterpret_cast<Real*>(scratch.data()),
                    .line_places = reinterpret_cast<PlaceOf<Real>*>(scratch.data() + line_bytes)};
    for (; task < end; ++task) {
      pick.rows = rows[task % to.height];
      resampling_loops<Real>(call).pick(pick, from.row(task / to.height), to.row(0, task),
                                        places.row(0, task));
    }
  });
}

// Each thread owns whole images, so gradients are added in their order.
template <typename Real>
void return_to_maxima(const HandwrittenCall& call) {
  const Images<const Real> grads(call, 0);
  const Images<Real> to(call, 1);
  const Images<const int64_t> places(call, 2);
  const int64_t pixels = to.height * to.width;
  const int64_t count = grads.height * grads.row_elements();
  const bool is_large = grads.elements() + to.elements() >= kParallelPixels;
  for_ranges(to.count, is_large, [&](int64_t image, int64_t end) {
    for (; image < end; ++image) {
      Real* sums = to.row(image);
      const Real* grad = grads.row(image);
      const int64_t* place = places.row(image);
      std::fill_n(sums, pixels * to.length, 0);
      for (int64_t at = 0, channel = 0; at < count; ++at) {
        if (place[at] >= 0 && place[at] < pixels) sums[place[at] * to.length + channel] += grad[at];
        channel = channel + 1 == to.length ? 0 : channel + 1;
      }
    }
  });
}

bool has_doubles(const HandwrittenCall& call) { return call.handwritten.dtype == DType::Double; }

}  // namespace

bool resample(const HandwrittenCall& call) {
  has_doubles(call) ? Resampler<double>(call).run() : Resampler<float>(call).run();
  return true;
}

bool find_maxima(const HandwrittenCall& call) {
  has_doubles(call) ? pick_maxima<double>(call) : pick_maxima<float>(call);
  return true;
}

bool find_maxima_gradient(const HandwrittenCall& call) {
  has_doubles(call) ? return_to_maxima<double>(call) : return_to_maxima<float>(call);
  return true;
}

}  // namespace kiln::cpu
