// Pointwise operators, each of which is one row of a table, and its own shape rule.
#pragma once

#include "operators/tables.h"

namespace kiln {

// A pointwise operator's arguments, converted for arithmetic.
struct Inputs {
  Lowerer& lowerer;
  c10::SmallVector<Value, 6> values;

  Value operator[](size_t arg) const { return values[arg]; }
};

// The first two numbers among a pointwise operator's y, p, f and r arguments.
struct Numbers {
  double first;
  double second;
  DType common;
};

struct Pointwise {
  enum Trait : uint8_t {
    // The common dtypes that it is defined for.
    OnFloats = 1,
    OnIntegers = 2,
    OnBool = 4,
    OnNumbers = OnFloats | OnIntegers,
    OnAll = OnNumbers | OnBool,

    Promotes = 8,                        // its tensors may differ in dtype
    ToFloat = OnFloats | Promotes | 16,  // integers and bool become the default float dtype
    ToBool = OnAll | Promotes | 32,      // the result is bool
    NoBoolOperand = 64,
    Divides = 128,  // on integers it can fail
  };

  // "add" stands for every overload of add and add_ with as many arguments as `signature` has,
  // not counting `out`. "lerp.Tensor" stands for those of one overload name, and goes first.
  std::string_view name;
  // A letter for each argument:
  //   x  a tensor or number that is broadcast and promoted
  //   X  the same, but a scalar keeps float precision with a bfloat16 or float16 tensor
  //   y  like x, but may be None, and a number must fit the common dtype
  //   p  a number that must fit the common dtype, and keeps float precision
  //   f  a fill value: a number or 0-d tensor that must fit the common dtype
  //   r  a real number, whatever the common dtype
  //   c  a bool tensor
  //   v  a tensor of any dtype, converted to the common one
  //   w  the tensor that is overwritten; it gives the common dtype
  //   m  a rounding mode: "floor" or "trunc"
  //   a  an approximation: "none" or "tanh"
  //   -  anything else
  std::string_view signature;
  int traits;
  Value (*formula)(const Inputs&);
  // False for numbers that eager refuses.
  bool (*accepts)(const Numbers&) = nullptr;
  // Values of its second argument that select an algorithm.
  std::span<const double> baked_cases;
};

using In = const Inputs&;

std::span<const Pointwise> arithmetic_operators();
std::span<const Pointwise> activation_operators();
std::span<const Pointwise> fill_operators();

bool pointwise_rule(ShapeCall& call);
bool lower_pointwise(Lowerer& lowerer);

}  // namespace kiln
