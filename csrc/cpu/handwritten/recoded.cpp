#include "cpu/handwritten/recoded.h"

#include <algorithm>
#include <optional>

#include "cpu/memory_pool.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kRecodedInParallel = 32'768;
constexpr int64_t kRecodedRows = 64;
constexpr int64_t kRecodedColumns = 4096;

// One dimension, of an array and of its words.
struct Axis {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t word_stride = 1;
  int64_t steps = 1;  // in a word
  int64_t block = 1;  // the length that one task takes
};

// The dimensions that the array moves along, innermost first. `paired` is always included.
c10::SmallVector<size_t, 6> dims_by_stride(const Array& array, std::optional<size_t> paired) {
  c10::SmallVector<size_t, 6> dims;
  for (size_t dim = 0; dim < array.sizes.size(); ++dim) {
    if (dim == paired || (array.sizes[dim] > 1 && array.strides[dim] != 0)) dims.push_back(dim);
  }
  std::ranges::sort(dims, {}, [&](size_t dim) {
    return std::pair(array.sizes[dim] == 1 ? INT64_MAX : array.strides[dim], dim);
  });
  return dims;
}

// At least two axes, innermost first, with contiguous ones coalesced. The paired axis is among the
// first two.
c10::SmallVector<Axis, 6> axes_of(const Array& array, const Array& words, Word word, size_t dim) {
  const int64_t steps = steps_in(word);
  c10::SmallVector<Axis, 6> axes;
  for (const size_t at : dims_by_stride(array, steps > 1 ? std::optional(dim) : std::nullopt)) {
    const Axis axis{array.sizes[at], array.strides[at], words.strides[at], at == dim ? steps : 1};
    if (!axes.empty() && axes.back().steps == 1 && axis.steps == 1 &&
        axes.back().size * axes.back().stride == axis.stride &&
        axes.back().size * axes.back().word_stride == axis.word_stride) {
      axes.back().size *= axis.size;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.size() < 2) axes.resize(2);
  for (size_t at = 2; at < axes.size(); ++at) {
    if (axes[at].steps > 1) std::swap(axes[at], axes[1]);
  }
  axes[0].block = kRecodedColumns;
  axes[1].block = kRecodedRows;
  return axes;
}

// Calls visit(columns, rows, offset, word_offset) for blocks of the two innermost axes.
template <typename Visit>
void for_each_block(const Array& array, const Array& words, Word word, size_t dim,
                    const Visit& visit) {
  const c10::SmallVector<Axis, 6> axes = axes_of(array, words, word, dim);
  const auto visit_block = [&](int64_t rest) {
    c10::SmallVector<Axis, 6> block = axes;
    int64_t offset = 0;
    int64_t word_offset = 0;
    for (Axis& axis : block) {
      const int64_t iterations = divide_up(axis.size, axis.block);
      const int64_t first = rest % iterations * axis.block;
      rest /= iterations;
      offset += first * axis.stride;
      word_offset += first / axis.steps * axis.word_stride;
      axis.size = std::min(axis.block, axis.size - first);
    }
    visit(block[0], block[1], offset, word_offset);
  };
  int64_t count = 1;
  for (const Axis& axis : axes) count *= divide_up(axis.size, axis.block);
  for_ranges(count, element_count(array.sizes) >= kRecodedInParallel,
             [&](int64_t task, int64_t end) {
               for (; task < end; ++task) visit_block(task);
             });
}

}  // namespace

Recoded::Recoded(const HandwrittenCall& original, Word word)
    : original_(original),
      word_(word),
      handwritten_(original.handwritten),
      addresses_(original.addresses.begin(), original.addresses.end()),
      call_{handwritten_, original.epilogue, original.geometry,
            addresses_,   original.params,   original.loops},
      conversions_(handwritten_.arrays.size()) {}

void Recoded::lay_out(size_t array, size_t dim) {
  const Array& from = original_.handwritten.arrays[array];
  const Element element = original_.element(array);
  if (!from || element == Element::Float) return;
  Array& words = handwritten_.arrays[array];
  const int64_t steps = steps_in(word_);
  words.dtype = DType::Float;
  words.cast_node = -1;
  if (steps > 1) words.sizes[dim] = divide_up(from.sizes[dim], steps);

  const auto dims = dims_by_stride(from, steps > 1 ? std::optional(dim) : std::nullopt);
  const bool has_words =
      word_ == Word::BFloat16Pair && element == Element::BFloat16 && from.strides[dim] == 1 &&
      from.sizes[dim] % 2 == 0 && reinterpret_cast<uintptr_t>(original_.data(array)) % 4 == 0 &&
      std::ranges::all_of(dims, [&](size_t at) { return at == dim || from.strides[at] % 2 == 0; });
  int64_t stride = 1;
  for (const size_t at : dims) {
    words.strides[at] = has_words ? divide_up(from.strides[at], 2) : stride;
    stride *= words.sizes[at];
  }
  conversions_[array] = {dim, !has_words};
}

void Recoded::fill(size_t array) {
  Conversion& conversion = conversions_[array];
  if (!conversion.is_needed || conversion.memory) return;
  const Array& words = handwritten_.arrays[array];
  conversion.memory = MemoryPool::instance().allocate(element_span(words.sizes, words.strides) *
                                                      int64_t{sizeof(float)});
  auto* const to = static_cast<float*>(conversion.memory.get());
  addresses_[addresses_.size() - handwritten_.arrays.size() + array] =
      reinterpret_cast<intptr_t>(to);
  if (words.address.is_written) return;

  const VectorLoops& loops = original_.loops;
  const Element element = original_.element(array);
  for_each_block(
      original_.handwritten.arrays[array], words, word_, conversion.dim,
      [&](const Axis& columns, const Axis& rows, int64_t offset, int64_t word_offset) {
        const TypedMatrix from =
            moved({original_.data<std::byte>(array), rows.stride, columns.stride, element}, offset);
        const Block block{to + word_offset, rows.word_stride, divide_up(rows.size, rows.steps),
                          divide_up(columns.size, columns.steps)};
        if (rows.steps > 1) {
          loops.encode_across(from, rows.size, word_, block);
        } else {
          loops.encode_along(from, columns.size, word_, block);
        }
      });
}

void Recoded::write_back(size_t array) const {
  if (!conversions_[array].is_needed) return;
  const Element element = original_.element(array);
  const int64_t bytes = bytes_of(element);
  for_each_block(original_.handwritten.arrays[array], handwritten_.arrays[array], Word::Float, 0,
                 [&](const Axis& columns, const Axis& rows, int64_t offset, int64_t word_offset) {
                   // A result is dense along its innermost dimension.
                   for (int64_t row = 0; row < rows.size; ++row) {
                     original_.loops.narrow(
                         call_.data(array) + word_offset + row * rows.word_stride, columns.size,
                         element,
                         original_.data<std::byte>(array) + (offset + row * rows.stride) * bytes);
                   }
                 });
}

bool run_on_floats(const HandwrittenCall& call, bool (*handwritten)(const HandwrittenCall&)) {
  Recoded recoded(call, Word::Float);
  recoded.convert(0);
  recoded.convert(1);
  return handwritten(recoded.call());
}

}  // namespace kiln::cpu
