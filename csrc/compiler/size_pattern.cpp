#include "compiler/size_pattern.h"

#include <map>
#include <utility>

namespace kiln {
namespace {

// What an operand has besides the graph's structure. A list of sizes among the arguments may be of
// another length, which moves all later operands' places.
int64_t form_of(const Operand& operand) {
  return int64_t{operand.first_dim} * 2 + int{operand.is_whole};
}

size_t number_count(const Graph& graph) { return form_position(graph, graph.operands.size()); }

template <typename Visit>
void for_each_number(const Graph& graph, const Visit& visit) {
  for (const int64_t word : graph.shapes) visit(word);
  for (const BufferInfo& buffer : graph.buffers) visit(buffer.bytes);
  for (const Operand& operand : graph.operands) visit(form_of(operand));
}

}  // namespace

int64_t number_at(const Graph& graph, size_t position) {
  const size_t first_bytes = bytes_position(graph, 0);
  const size_t first_form = form_position(graph, 0);
  if (position < first_bytes) return graph.shapes[position];
  if (position < first_form) return graph.buffers[position - first_bytes].bytes;
  return form_of(graph.operands[position - first_form]);
}

SizePattern::SizePattern(const Graph& graph) { widen(graph); }

bool SizePattern::matches(const Graph& graph) const {
  if (number_count(graph) != codes_.size()) return false;
  // Constants read the first entry, which spares the loop a branch that no CPU could predict.
  c10::SmallVector<int64_t, 64> values{0};
  for (const uint32_t position : variables_) values.push_back(number_at(graph, position));
  const int32_t* code = codes_.data();
  uint64_t differences = 0;
  for_each_number(graph, [&](int64_t number) {
    const int64_t constant = std::max(*code, 0);
    differences |= static_cast<uint64_t>(number ^ (constant + values[constant - *code]));
    ++code;
  });
  return differences == 0;
}

void SizePattern::widen(const Graph& graph) {
  const bool starts_over = number_count(graph) != codes_.size();
  std::vector<int32_t> codes;
  codes.reserve(number_count(graph));
  std::vector<uint32_t> variables;
  // Numbers stay together if they were equal before, and are again.
  std::map<std::pair<int32_t, int64_t>, int32_t> variable_of;
  for_each_number(graph, [&](int64_t number) {
    const int32_t before = starts_over ? static_cast<int32_t>(number) : codes_[codes.size()];
    if (before >= 0 && before == number) {
      codes.push_back(before);
      return;
    }
    const auto [found, is_new] = variable_of.try_emplace({before, number}, variables.size());
    if (is_new) variables.push_back(codes.size());
    codes.push_back(~found->second);
  });
  codes_ = std::move(codes);
  variables_ = std::move(variables);
}

}  // namespace kiln
