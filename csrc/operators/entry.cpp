#include "operators/entry.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <string>
#include <unordered_map>

#include "operators/pointwise.h"
#include "support/made_once.h"

namespace kiln {
namespace {

constexpr std::array kTables{
    attention_operators, convolution_operators, gating_operators,        group_norm_operators,
    indexing_operators,  loss_operators,        normalization_operators, pooling_operators,
    matmul_operators,    rearranging_operators, recurrence_operators,    reduction_operators,
    scan_operators,      scatter_operators,     unlowered_operators,     upsampling_operators,
};

std::vector<Entry> collect_entries() {
  std::vector<Entry> all;
  for (const auto table : {arithmetic_operators(), activation_operators(), fill_operators()}) {
    for (const Pointwise& row : table) {
      all.push_back(
          {.name = row.name,
           .rule = pointwise_rule,
           .lower = lower_pointwise,
           .effects =
               row.signature.front() == 'w' ? UsesDefaultDtype | Overwrites : UsesDefaultDtype,
           .baked = {row.baked_cases.empty() ? ArgName() : ArgName::at(1), row.baked_cases},
           .pointwise = &row});
    }
  }
  for (const auto table : kTables) std::ranges::copy(table(), std::back_inserter(all));
  return all;
}

// The device asks for each of ATen's thousands of operators when it is registered.
const std::unordered_multimap<std::string_view, const Entry*>& entries_by_name() {
  return made_once([] {
    std::unordered_multimap<std::string_view, const Entry*> entries;
    for (const Entry& entry : all_entries()) entries.emplace(entry.name, &entry);
    return entries;
  });
}

std::string join(std::string_view name, std::string_view overload) {
  return overload.empty() ? std::string(name) : std::string(name) + '.' + std::string(overload);
}

std::string_view without_suffix(std::string_view text, std::string_view suffix) {
  return text.ends_with(suffix) ? text.substr(0, text.size() - suffix.size()) : text;
}

}  // namespace

std::span<const Entry> all_entries() {
  return made_once([] { return collect_entries(); });
}

const Entry& find_entry(const c10::FunctionSchema& schema) {
  static constexpr Entry kEmpty;
  const std::string_view name =
      std::string_view(schema.name()).substr(schema.name().find("::") + 2);
  const auto find = [&](std::string_view wanted, bool is_pointwise) -> const Entry* {
    for (auto [at, end] = entries_by_name().equal_range(wanted); at != end; ++at) {
      const Pointwise* row = at->second->pointwise;
      const auto arg_count = std::ranges::count(schema.arguments(), false, &c10::Argument::is_out);
      if (is_pointwise ? row != nullptr && std::ssize(row->signature) == arg_count : row == nullptr)
        return at->second;
    }
    return nullptr;
  };
  const std::string_view family = without_suffix(name, "_");
  for (const Entry* entry :
       {find(join(name, schema.overload_name()), false),
        find(join(family, without_suffix(schema.overload_name(), "_out")), true),
        find(family, true)}) {
    if (entry != nullptr) return *entry;
  }
  return kEmpty;
}

}  // namespace kiln
