#include "cpu/handwritten/kernels.h"

#include <array>

#include "cpu/handwritten/amx.h"

namespace kiln::cpu {

VectorLoops vector_loops(Isa isa, Extensions extensions) {
#ifdef __x86_64__
  constexpr std::array kByIsa{baseline_loops, avx2_loops, avx512_loops};
#else
  constexpr std::array kByIsa{baseline_loops};
#endif
  VectorLoops loops = kByIsa.at(static_cast<size_t>(isa))();
  if (!extensions.bfloat16) loops.multiply_bfloat16_pairs = nullptr;
  if (!extensions.vnni) loops.multiply_int8_quads = nullptr;
  if (extensions.amx) use_amx(loops);
  return loops;
}

Element HandwrittenCall::element(size_t array) const {
  switch (handwritten.arrays[array].dtype) {
    case DType::Double:
      return Element::Double;
    case DType::BFloat16:
      return Element::BFloat16;
    case DType::Half:
      return Element::Half;
    case DType::Char:
      return Element::Int8;
    case DType::Byte:
      return Element::UInt8;
    default:
      return handwritten.arrays[array].cast_node >= 0 ? Element::RoundedFloat : Element::Float;
  }
}

TypedMatrix HandwrittenCall::matrix(size_t array, size_t row_dim, size_t column_dim) const {
  const Array& view = handwritten.arrays[array];
  const auto stride = [&](size_t dim) { return view.sizes[dim] == 1 ? 1 : view.strides[dim]; };
  return {data<const std::byte>(array), stride(row_dim), stride(column_dim), element(array)};
}

Word HandwrittenCall::word() const {
  if (handwritten.dtype == DType::Double) return Word::Double;
  if (handwritten.dtype == DType::Int) {
    return loops.multiply_int8_quads != nullptr && element(0) == Element::Int8 ? Word::Int8Quad
                                                                               : Word::Int16Pair;
  }
  return handwritten.dtype == DType::BFloat16 && loops.multiply_bfloat16_pairs != nullptr
             ? Word::BFloat16Pair
             : Word::Float;
}

Multiply HandwrittenCall::multiply(Word word) const {
  const std::array by_word{loops.multiply, loops.multiply_bfloat16_pairs,
                           loops.multiply_int16_pairs, loops.multiply_int8_quads,
                           loops.multiply_doubles};
  return by_word[static_cast<size_t>(word)];
}

bool run_handwritten(const HandwrittenCall& call) {
  constexpr std::array kByKind{multiply_matrices,
                               multiply_groups,
                               multiply_matrices,
                               multiply_matrices,
                               convolve,
                               find_filter_gradient,
                               convolve_narrow,
                               find_narrow_gradient,
                               convolve_depthwise,
                               find_depthwise_gradient,
                               resample,
                               resample,
                               find_maxima,
                               find_maxima_gradient,
                               attend,
                               find_attention_gradients,
                               recur,
                               find_recurrence_gradients,
                               sum_rows};
  static_assert(kByKind.size() == static_cast<size_t>(Handwritten::Kind::SumRows) + 1);
  return kByKind.at(static_cast<size_t>(call.handwritten.kind))(call);
}

}  // namespace kiln::cpu
