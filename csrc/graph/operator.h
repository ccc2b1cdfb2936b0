// What the compiler and the executor know about one PyTorch operator.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace c10 {
class OperatorHandle;
}

namespace kiln {

class Counter;
struct Lowering;

// An argument, by its name in the operator's schema.
class ArgName {
 public:
  constexpr ArgName() = default;
  constexpr ArgName(const char* name) : name_(name) {}
  // For a table whose rows serve schemas with different names.
  static constexpr ArgName at(std::integral auto position) {
    ArgName arg;
    arg.position_ = static_cast<int>(position);
    return arg;
  }

  bool operator==(const ArgName&) const = default;

 private:
  friend struct Operator;

  std::string_view name_;
  int position_ = -1;
};
using ArgNames = std::initializer_list<ArgName>;

// A long trace may be cut before a matmul or a convolution. Attention counts as a matmul.
// Upsampling is marked because the pixels that ATen reads may depend on the layout.
enum class Role : uint8_t { Plain, Upsampling, Scatter, Matmul, Convolution };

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
  Role role = Role::Plain;
  std::array<int, 2> matmul_operands{-1, -1};  // argument positions, from its entry
  bool allocates = true;                       // ATen's kernel may ask for memory

  bool is_heavy() const { return role >= Role::Matmul; }
  int find(ArgName arg) const;  // -1 if it has none
  bool has(ArgName arg) const { return find(arg) >= 0; }
  int position(ArgName arg) const;  // asserts that it has the argument
};

}  // namespace kiln
