// An operator's schema and its entry in Kiln's tables, digested once for the recorder.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

#include "compiler/lowering/lowering.h"
#include "graph/tensor_lists.h"
#include "operators/entry.h"
#include "record/tensor.h"
#include "runtime/cause.h"

namespace kiln {

// The cache that depends on an argument's value.
enum class KeyedBy : uint8_t { Nothing, Graph, Plan };

struct Parameter {
  Use use = Use::Read;
  KeyedBy keyed_by = KeyedBy::Graph;
  bool is_generator = false;
  bool is_out = false;
};

// The operator inside points back into it, so it must not move.
class Signature {
 public:
  explicit Signature(const c10::OperatorHandle& handle);
  Signature(const Signature&) = delete;
  Signature& operator=(const Signature&) = delete;
  ~Signature() = default;

  c10::OperatorHandle handle;
  Operator op;
  int effects = 0;
  bool (*rule)(ShapeCall&) = nullptr;
  std::vector<Parameter> parameters;
  // For each return, the argument that it is, or -1 for a new tensor.
  std::vector<int> returned_args;
  bool is_sum = false;  // add() or add_() of two tensors
  Cause cause;          // of the cut, when it runs at once

  bool has(Effect effect) const { return (effects & effect) != 0; }
  bool has_hidden_writes() const { return hidden_writes_[0] >= 0; }
  // How this call uses an argument, hidden writes included.
  Use use_of(Args args, size_t arg) const;

 private:
  void read_schema();
  void consult_tables();
  void digest(const Entry& entry);

  std::optional<c10::OperatorHandle> out_variant_;
  Lowering lowering_;
  std::array<int, 2> hidden_writes_{-1, -1};
  int written_if_ = -1;
};

// Appends a value that holds no tensor.
void append_to_key(Key& key, const c10::IValue& value);

}  // namespace kiln
