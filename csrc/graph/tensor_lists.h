// Walks the tensors in an operator's argument.
#pragma once

#include <ATen/core/TensorBody.h>
#include <ATen/core/ivalue.h>

namespace kiln {

// Calls visit(tensor) for each defined tensor in an argument.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, visit);
  }
}

// The argument with each defined tensor replaced by change(tensor). Lists are copied.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

}  // namespace kiln
