#include "cuda/index_checks.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>

#include "graph/layout.h"

namespace kiln::cuda {
namespace {

class NamedArgs {
 public:
  NamedArgs(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> args)
      : schema_(schema), args_(args) {}

  // None if there is no such argument.
  c10::IValue operator[](std::string_view name) const {
    const std::optional<int> position = schema_.argumentIndexWithName(name);
    return position ? args_[*position] : c10::IValue();
  }

  // 0 if the dimension is invalid, which leaves the error to the CPU's kernel.
  int64_t size(std::string_view name, int64_t dim) const {
    const at::Tensor tensor = (*this)[name].toTensor();
    const int64_t rank = std::max<int64_t>(tensor.dim(), 1);
    if (dim < -rank || dim >= rank) return 0;
    return tensor.dim() == 0 ? 1 : tensor.size(dim);
  }

 private:
  const c10::FunctionSchema& schema_;
  c10::ArrayRef<c10::IValue> args_;
};

int64_t along_dim(const NamedArgs& args) { return args.size("self", args["dim"].toInt()); }
int64_t all_elements(const NamedArgs& args) { return args["self"].toTensor().numel(); }
int64_t own_rows(const NamedArgs& args) { return args.size("self", 0); }
int64_t weight_rows(const NamedArgs& args) { return args.size("weight", 0); }
int64_t weight_count(const NamedArgs& args) { return args["num_weights"].toInt(); }
int64_t past_indices(const NamedArgs& args) { return args["indices"].toTensor().numel() + 1; }
int64_t classes(const NamedArgs& args) {
  return args.size("self", args["self"].toTensor().dim() > 1 ? 1 : 0);
}

struct IndexRule {
  std::string_view family;
  std::string_view arg;
  int64_t (*bound)(const NamedArgs&);
  bool wraps = false;  // a negative index counts from the end
};

constexpr auto kIndexRules = std::to_array<IndexRule>({
    {"_embedding_bag", "indices", weight_rows},
    {"_embedding_bag", "offsets", past_indices},
    {"_embedding_bag_forward_only", "indices", weight_rows},
    {"_embedding_bag_forward_only", "offsets", past_indices},
    {"embedding", "indices", weight_rows},
    {"embedding_dense_backward", "indices", weight_count},
    {"embedding_renorm", "indices", own_rows},
    {"gather", "index", along_dim},
    {"index_add", "index", along_dim},
    {"index_copy", "index", along_dim},
    {"index_fill", "index", along_dim, true},
    {"index_reduce", "index", along_dim},
    {"index_select", "index", along_dim},
    {"multi_margin_loss", "target", classes},
    {"nll_loss2d_backward", "target", classes},
    {"nll_loss2d_forward", "target", classes},
    {"nll_loss_backward", "target", classes},
    {"nll_loss_forward", "target", classes},
    {"put", "index", all_elements, true},
    {"scatter", "index", along_dim},
    {"scatter_add", "index", along_dim},
    {"scatter_reduce", "index", along_dim},
    {"take", "index", all_elements, true},
});

bool is_outside(const at::Tensor& index, int64_t bound, bool wraps, const c10::IValue& ignored) {
  if (index.numel() == 0 || !at::isIntegralType(index.scalar_type(), /*includeBool=*/false))
    return false;
  const at::Tensor wide = index.to(at::kLong);
  at::Tensor outside = wide.ge(bound).logical_or_(wide.lt(wraps ? -bound : 0));
  if (ignored.isInt()) outside = outside.logical_and_(wide.ne(ignored.toInt()));
  return outside.any().item<bool>();
}

// As in x[indices], where a mask stands for as many dimensions as it has.
bool is_list_outside(const NamedArgs& args) {
  int64_t dim = 0;
  const c10::IValue indices = args["indices"];
  for (const c10::IValue& each : indices.toListRef()) {
    const at::Tensor index = each.toOptional<at::Tensor>().value_or(at::Tensor());
    const bool is_mask =
        index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
    if (index.defined() && !is_mask && is_outside(index, args.size("self", dim), true, {}))
      return true;
    dim += is_mask ? index.dim() : 1;
  }
  return false;
}

}  // namespace

std::string_view family_of(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  if (name.starts_with("aten::")) name.remove_prefix(name.find("::") + 2);
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

bool has_suspect_index(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> args) {
  const std::string_view family = family_of(schema);
  const NamedArgs named(schema, args);
  if (family == "index" || family == "_index_put_impl") return is_list_outside(named);
  if (const c10::IValue offsets = named["offsets"];
      family.starts_with("_embedding_bag") && offsets.isTensor()) {
    const at::Tensor& starts = offsets.toTensor();
    if (starts.dim() == 1 && starts.numel() > 1 && starts.diff().lt(0).any().item<bool>())
      return true;
  }
  return std::ranges::any_of(kIndexRules, [&](const IndexRule& rule) {
    return rule.family == family && is_outside(named[rule.arg].toTensor(), rule.bound(named),
                                               rule.wraps, named["ignore_index"]);
  });
}

}  // namespace kiln::cuda
