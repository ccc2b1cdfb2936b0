#include "cpu/routines/routines.h"

#include <array>

namespace kiln::cpu {

const VectorLoops& vector_loops(Isa isa) {
  constexpr std::array kByIsa{baseline_loops, avx2_loops, avx512_loops};
  return kByIsa.at(static_cast<size_t>(isa))();
}

bool run_routine(const RoutineCall& call) {
  constexpr std::array kByKind{
      multiply_matrices,       convolve, find_filter_gradient,     convolve_depthwise,
      find_depthwise_gradient, attend,   find_attention_gradients, sum_rows};
  static_assert(kByKind.size() == static_cast<size_t>(Routine::Kind::SumRows) + 1);
  return kByKind.at(static_cast<size_t>(call.routine.kind))(call);
}

}  // namespace kiln::cpu
