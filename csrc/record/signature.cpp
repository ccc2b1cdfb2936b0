#include "record/signature.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/metrics.h"

namespace kiln {
namespace {

// The type inside any Optional and List.
c10::TypeKind innermost_kind(c10::TypePtr type) {
  while (type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType) {
    type = type->containedType(0);
  }
  return type->kind();
}

KeyedBy keyed_by(c10::TypeKind kind) {
  if (kind == c10::TypeKind::NumberType || kind == c10::TypeKind::FloatType)
    return KeyedBy::Nothing;
  return kind == c10::TypeKind::SymIntType ? KeyedBy::Plan : KeyedBy::Graph;
}

}  // namespace

Signature::Signature(const c10::OperatorHandle& handle) : handle(handle) {
  op.name = c10::toString(handle.operator_name());
  op.handle = &this->handle;
  const std::string& name = handle.schema().name();
  op.short_name = name.substr(name.find("::") + 2);
  op.unfused_count = &counter("unfused::" + op.short_name);
  is_sum = op.name == "aten::add.Tensor" || op.name == "aten::add_.Tensor";
  cause = {Cause::Kind::Operator, name, &counter(name)};
  for (const c10::Argument& argument : handle.schema().arguments())
    op.arg_names.push_back(argument.name());
  consult_tables();
  read_schema();
}

void Signature::digest(const Entry& entry) {
  const auto position = [&](ArgName arg) { return arg == ArgName() ? -1 : op.position(arg); };
  effects = entry.effects;
  rule = entry.rule;
  lowering_ = {entry.lower, entry.pointwise, entry.element, position(entry.baked.arg),
               entry.baked.cases};
  if (entry.lower != nullptr) op.lowering = &lowering_;
  op.role = entry.role;
  std::ranges::transform(entry.matmul_operands, op.matmul_operands.begin(), position);
  std::ranges::transform(entry.hidden_writes.args, hidden_writes_.begin(), position);
  written_if_ = position(entry.hidden_writes.condition);
}

void Signature::consult_tables() {
  const c10::FunctionSchema& schema = handle.schema();
  if (!op.name.starts_with("aten::") && !op.name.starts_with("_kiln::")) {
    // Deferring a user's own operator would show it stale globals and reorder its side effects.
    effects = RunsAtOnce;
    return;
  }
  digest(find_entry(schema));
  // The fused optimizers.
  op.allocates = !op.short_name.starts_with("_fused_") || !schema.returns().empty();
  if (rule == nullptr && op.lowering == nullptr && !handle.hasTag(at::Tag::pointwise)) {
    effects |= CanFail;
  }
  if (handle.hasTag(at::Tag::pointwise)) effects |= UsesDefaultDtype;
  const bool depends_on_data =
      handle.hasTag(at::Tag::dynamic_output_shape) || handle.hasTag(at::Tag::data_dependent_output);
  if (depends_on_data && !has(Indexes)) effects |= RunsAtOnce;
  if (has(PrefersOut)) {
    out_variant_ = c10::Dispatcher::singleton().findSchemaOrThrow(schema.name().c_str(), "out");
    op.out_variant = &*out_variant_;
  }
}

void Signature::read_schema() {
  const std::vector<c10::Argument>& arguments = handle.schema().arguments();
  for (const c10::Argument& argument : arguments) {
    const c10::TypeKind kind = innermost_kind(argument.real_type());
    Parameter parameter{.keyed_by = keyed_by(kind),
                        .is_generator = kind == c10::TypeKind::GeneratorType,
                        .is_out = argument.is_out()};
    // Upsampling's scales decide whether its rule accepts the call.
    if (op.role == Role::Upsampling && kind == c10::TypeKind::FloatType)
      parameter.keyed_by = KeyedBy::Plan;
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      parameter.use = argument.is_out() ? Use::Write : Use::ReadWrite;
    }
    if (kind == c10::TypeKind::ClassType || kind == c10::TypeKind::StorageType) {
      effects |= RunsAtOnce;
    }
    parameters.push_back(parameter);
  }
  if (has(Overwrites)) parameters[0].use = Use::Write;

  for (const c10::Argument& result : handle.schema().returns()) {
    const c10::AliasInfo* alias = result.alias_info();
    const auto same = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
      return alias != nullptr && alias->isWrite() && argument.alias_info() != nullptr &&
             argument.alias_info()->beforeSets() == alias->beforeSets();
    });
    returned_args.push_back(same == arguments.end() ? -1
                                                    : static_cast<int>(same - arguments.begin()));
    const bool is_view = alias != nullptr && same == arguments.end();
    if (is_view || result.type()->kind() != c10::TypeKind::TensorType) {
      effects |= RunsAtOnce;
    }
  }
}

Use Signature::use_of(Args args, size_t arg) const {
  const bool is_hidden =
      std::cmp_equal(hidden_writes_[0], arg) || std::cmp_equal(hidden_writes_[1], arg);
  if (is_hidden && (written_if_ < 0 || args[written_if_].toBool())) {
    return Use::ReadWrite;
  }
  return parameters[arg].use;
}

void append_to_key(Key& key, const c10::IValue& value) {
  if (value.isInt()) {
    key.insert(key.end(), {1, value.toInt()});
  } else if (value.isBool()) {
    key.insert(key.end(), {2, int64_t{value.toBool()}});
  } else if (value.isDouble()) {
    key.insert(key.end(), {3, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isComplexDouble()) {
    key.insert(key.end(), {4, std::bit_cast<int64_t>(value.toComplexDouble().real()),
                           std::bit_cast<int64_t>(value.toComplexDouble().imag())});
  } else if (value.isString()) {
    const std::string_view text = value.toStringView();
    key.insert(key.end(), {5, std::ssize(text)});
    key.insert(key.end(), text.begin(), text.end());
  } else if (value.isList()) {
    key.insert(key.end(), {6, std::ssize(value.toListRef())});
    for (const c10::IValue& element : value.toListRef()) append_to_key(key, element);
  } else {
    key.push_back(0);
  }
}

}  // namespace kiln
