// The tables that turn operators into primitives. An operator that is in none runs through ATen.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "compiler/lowering/lowerer.h"
#include "compiler/refusal.h"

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
  //   X  the same, but a scalar keeps float precision beside a narrow float tensor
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
};

struct Reduction {
  enum class Gives : uint8_t { Same, Widened, Floats, Bool, Index, SameAndIndex };

  std::string_view name;  // with its overload
  // Positions of arguments; -1 if it has none.
  int dim_arg;
  int keepdim_arg;
  int dtype_arg;
  Gives gives;
  Value (*formula)(Lowerer&, Value);

  // An empty list of dimensions means all of them, except to `any` and `all`.
  bool reads_empty_as_all() const { return gives != Gives::Bool; }
};

struct Lowering {
  std::string_view name;
  bool (*lower)(Lowerer&) = nullptr;  // false: this case is left to ATen
  const Pointwise* pointwise = nullptr;
  const Reduction* reduction = nullptr;
  // A scalar argument whose value selects an algorithm, as 2 does in `x ** 2`.
  int baked_arg = -1;
  std::span<const double> baked_cases;

  // A matrix product or its like, before which a long trace may be cut.
  bool is_heavy = false;

  int baked_case(const c10::IValue& scalar) const;  // -1 if it is none of them
};

std::span<const Pointwise> arithmetic_operators();
std::span<const Pointwise> activation_operators();
std::span<const Pointwise> fill_operators();
std::span<const Reduction> reduction_operators();
std::span<const Lowering> normalization_operators();
std::span<const Lowering> loss_operators();
std::span<const Lowering> indexing_operators();
std::span<const Lowering> product_operators();
std::span<const Lowering> convolution_operators();
std::span<const Lowering> pooling_operators();
std::span<const Lowering> cell_operators();

bool lower_pointwise(Lowerer& lowerer);
bool lower_reduction(Lowerer& lowerer);

std::span<const Lowering> all_lowerings();
// `name` is without "aten::". `arg_count` leaves out the `out` argument.
const Lowering* find_lowering(std::string_view name, std::string_view overload, size_t arg_count);

bool is_lowerable(DType dtype);
// Whether routines take it: it has elements, and they are real, of 32 bits or 16.
bool suits_routine(const View& view);
// One number for both the height and the width, or one for each.
Window::Pair pair_argument(const Dims& numbers);
// An int or a list of them, or nothing for None.
Dims dims_argument(const c10::IValue& value);

// Appends the node's pieces, unless it refuses.
Refusal lower_node(const LoweringContext& context, int32_t node, std::vector<Group>& pieces);

}  // namespace kiln
