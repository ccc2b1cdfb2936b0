#include "compiler/measures.h"

#include "compiler/lowering/lowering.h"
#include "graph/trace.h"

namespace kiln {

int64_t Reading::from(const Trace& trace) const {
  if (of == Of::Number) return number_at(trace.graph, index);
  if (of == Of::Offset) return trace.bindings.byte_offsets[index];
  const Dims elements = dims_argument(trace.bindings.values[index]);
  if (of == Of::ArgumentLength) return std::ssize(elements);
  // The condition on the length rejects a list that has become shorter.
  return element < elements.size() ? elements[element] : 0;
}

Measures::Measures(const Trace& trace, const SizePattern& pattern, Formulas& formulas,
                   std::vector<Reading>& readings)
    : trace_(trace), pattern_(&pattern), formulas_(&formulas), readings_(&readings) {
  variables_.reserve(pattern.variables().size());
  for (const uint32_t position : pattern.variables()) {
    variables_.push_back(read({Reading::Of::Number, position}, /*may_vary=*/true));
  }
  // The passes read an operand's form directly from the graph, so the plan is specialized on it.
  for (size_t position = form_position(trace.graph, 0); position < pattern.size(); ++position) {
    number(position, 0).fixed();
  }
}

Quantities Measures::numbers(size_t first, size_t count) const {
  Quantities quantities;
  for (size_t position = first; position < first + count; ++position) {
    quantities.push_back(number(position, trace_.graph.shapes[position]));
  }
  return quantities;
}

bool Measures::has_elements(const Operand& operand) const {
  for (size_t position = operand.first_dim; position < operand.first_dim + operand.rank;
       ++position) {
    if (number(position, trace_.graph.shapes[position]) == 0) return false;
  }
  return true;
}

Quantity Measures::bytes(int32_t buffer) const {
  return number(bytes_position(trace_.graph, buffer), trace_.graph.buffers[buffer].bytes);
}

Quantity Measures::byte_offset(int32_t operand) {
  return read({Reading::Of::Offset, static_cast<uint32_t>(operand)},
              !trace_.graph.operands[operand].is_whole);
}

size_t Measures::length(const Arg& arg) {
  return read({Reading::Of::ArgumentLength, arg.index}, !arg.is_structural).fixed();
}

Quantity Measures::element(const Arg& arg, size_t element) {
  return read({Reading::Of::ArgumentElement, arg.index, static_cast<uint32_t>(element)},
              !arg.is_structural);
}

Quantity Measures::read(const Reading& reading, bool may_vary) {
  if (formulas_ == nullptr || !may_vary) return reading.from(trace_);
  const auto [found, is_new] = inputs_.try_emplace(reading);
  if (is_new) {
    readings_->push_back(reading);
    found->second = formulas_->input(reading.from(trace_));
  }
  return found->second;
}

}  // namespace kiln
