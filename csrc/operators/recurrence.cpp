// A recurrent layer's loop over time, and its gradient. device/cells.h defines them.
#include <algorithm>
#include <array>

#include "compiler/cell.h"
#include "operators/tables.h"

namespace kiln {
namespace {

bool is_dense_floats(const at::Tensor& tensor, IntArrayRef sizes) {
  return tensor.defined() && tensor.scalar_type() == DType::Float && tensor.sizes() == sizes &&
         tensor.numel() > 0 && tensor.is_contiguous();
}

// Of the arguments that both operators have, and a sequence that gives the number of rows.
struct LayerSizes {
  const ShapeCall& call;
  const at::Tensor& hidden = call.tensor("hidden");
  Cell cell = static_cast<Cell>(call.integer("kind"));
  CellParts parts = parts_of(cell);

  int64_t directions() const { return hidden.size(0); }
  int64_t width() const { return hidden.size(2); }

  bool has_one_for_each_direction(ArgName list, IntArrayRef sizes) const {
    const c10::ArrayRef<c10::IValue> tensors = call.value(list).toListRef();
    return std::ssize(tensors) == directions() &&
           std::ranges::all_of(tensors, [&](const c10::IValue& each) {
             return is_dense_floats(each.toTensor(), sizes);
           });
  }

  bool are_valid(const at::Tensor& sequence) const {
    if (call.integer("kind") < 0 || call.integer("kind") >= kCellCount || hidden.dim() != 3 ||
        !is_dense_floats(hidden, hidden.sizes()) || directions() > 2 || sequence.dim() != 2)
      return false;
    const at::Tensor& given = call.tensor("batch_sizes");
    const bool has_steps = given.defined() ? given.scalar_type() == DType::Long &&
                                                 given.dim() == 1 && given.is_contiguous()
                                           : sequence.size(0) % hidden.size(1) == 0;
    return has_steps && has_one_for_each_direction("weights", {parts.gates * width(), width()}) &&
           (cell == Cell::Lstm ? is_dense_floats(call.tensor("cell"), hidden.sizes())
                               : !call.tensor("cell").defined());
  }
};

bool give_states(ShapeCall& call) {
  const at::Tensor& cell = call.tensor("cell");
  return call.mark_validated(DType::Float) && call.give_like(call.tensor("hidden")) &&
         (cell.defined() ? call.give_like(cell) : call.give_undefined());
}

bool recurrence_rule(ShapeCall& call) {
  const LayerSizes layer{call};
  const c10::ArrayRef<c10::IValue> inputs = call.value("inputs").toListRef();
  if (inputs.empty() || !layer.are_valid(inputs[0].toTensor())) return false;
  const int64_t rows = inputs[0].toTensor().size(0);
  const int64_t gates = layer.parts.gates * layer.width();
  if (!layer.has_one_for_each_direction("inputs", {rows, gates}) ||
      !(call.value("biases").toListRef().empty() ||
        layer.has_one_for_each_direction("biases", gates)))
    return false;
  return give_states(call) && call.give({rows, layer.directions() * layer.width()}, DType::Float) &&
         (call.flag("saves")
              ? call.give({layer.directions(), rows, layer.parts.saved * layer.width()},
                          DType::Float)
              : call.give_undefined());
}

bool recurrence_backward_rule(ShapeCall& call) {
  const LayerSizes layer{call};
  const at::Tensor& output = call.tensor("output");
  if (!layer.are_valid(output)) return false;
  const auto sizes_of = [&](int64_t parts) {
    return Dims{layer.directions(), output.size(0), parts * layer.width()};
  };
  return is_dense_floats(output, {output.size(0), layer.directions() * layer.width()}) &&
         is_dense_floats(call.tensor("saved"), sizes_of(layer.parts.saved)) && give_states(call) &&
         call.give(sizes_of(layer.parts.gradients), DType::Float);
}

template <Handwritten::Kind kKind>
bool lower_recurrence(Lowerer& lowerer) {
  using namespace recurrence;
  if (!lowerer.is_validated()) return false;
  HandwrittenDraft handwritten{.kind = kKind};
  handwritten.arrays.resize(kArrayCount);
  const auto read = [&](size_t first, const std::vector<View>& views) {
    for (const View& view : views) handwritten.arrays[first++] = lowerer.array(view);
  };
  const auto write = [&](size_t first, std::initializer_list<int> results) {
    for (const int result : results)
      handwritten.arrays[first++] = lowerer.array(lowerer.result(result), /*is_written=*/true);
  };
  read(kBatchSizes, {lowerer.tensor("batch_sizes")});
  read(kGivenStates, {lowerer.tensor("hidden"), lowerer.tensor("cell")});
  read(kWeights, lowerer.tensors("weights"));
  write(kFinalStates, {0, 1});
  if constexpr (kKind == Handwritten::Kind::Recurrence) {
    read(kInputs, lowerer.tensors("inputs"));
    read(kBiases, lowerer.tensors("biases"));
    write(kOutput, {2});
    write(kSaved, {3});
  } else {
    read(kOutput, {lowerer.tensor("output")});
    read(kSaved, {lowerer.tensor("saved")});
    write(kGradients, {2});
  }
  lowerer.begin_handwritten(std::move(handwritten));
  lowerer.number(lowerer.quantity("kind"), DType::Long);
  return true;
}

constexpr auto kRecurrences = std::to_array<Entry>({
    {.name = "_recur",
     .rule = recurrence_rule,
     .lower = lower_recurrence<Handwritten::Kind::Recurrence>,
     .role = Role::Matmul},
    {.name = "_recur_backward",
     .rule = recurrence_backward_rule,
     .lower = lower_recurrence<Handwritten::Kind::RecurrenceBackward>,
     .role = Role::Matmul},
});

}  // namespace

std::span<const Entry> recurrence_operators() { return kRecurrences; }

}  // namespace kiln
