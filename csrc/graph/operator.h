// What the compiler and the executor know about one PyTorch operator.
#pragma once

#include <string>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace kiln {

class Counter;
struct Lowering;

// Made when the device is registered and never freed, so its address identifies it.
struct Operator {
  std::string name;        // such as "aten::add.Tensor"
  std::string short_name;  // "add"
  std::vector<std::string> arg_names;
  const c10::OperatorHandle* handle = nullptr;
  // The overload that writes into memory of our choice, where that one is preferred.
  const c10::OperatorHandle* out_variant = nullptr;
  const Lowering* lowering = nullptr;
  Counter* unfused_count = nullptr;
  bool is_heavy = false;  // as its lowering says
  bool allocates = true;  // ATen's kernel may ask for memory
};

}  // namespace kiln
