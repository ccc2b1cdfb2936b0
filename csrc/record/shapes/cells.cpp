// The rules of the recurrent cells. device/cells.h defines them.
#include <array>

#include "record/shapes/shapes.h"

namespace kiln {
namespace {

// Each argument and result is a matrix, as wide as the state times its entry.
bool has_widths(ShapeCall& call, size_t state_arg, std::initializer_list<int64_t> args,
                std::initializer_list<int64_t> results) {
  const at::Tensor& state = call.tensor(state_arg);
  if (state.dim() != 2 || state.numel() == 0 || state.scalar_type() != DType::Float) return false;
  size_t arg = 0;
  for (const int64_t gates : args) {
    if (!matches(call.tensor(arg++), {state.size(0), gates * state.size(1)}, state)) return false;
  }
  for (const int64_t gates : results)
    call.give({state.size(0), gates * state.size(1)}, DType::Float);
  return call.vouch(DType::Float);
}

constexpr auto kCellRules = std::to_array<NamedRule>({
    {"_lstm_cell", [](ShapeCall& call) { return has_widths(call, 1, {4, 1}, {1, 1}); }},
    {"_lstm_cell_backward",
     [](ShapeCall& call) { return has_widths(call, 0, {1, 1, 4, 1}, {4, 1}); }},
    {"_gru_cell", [](ShapeCall& call) { return has_widths(call, 2, {3, 3, 1}, {1}); }},
    {"_gru_cell_backward",
     [](ShapeCall& call) { return has_widths(call, 0, {1, 3, 3, 1}, {3, 3, 1}); }},
});

}  // namespace

std::span<const NamedRule> cell_rules() { return kCellRules; }

}  // namespace kiln
