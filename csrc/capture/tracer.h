// Records a function without running it.
//
// The function sees placeholders: tensors of its own device that have no memory. Below autograd,
// each operator is diverted to kiln tensors that stand in for them, and recorded as on the device.
// Any other tensor that the function uses becomes an input too.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "capture/captured_call.h"

namespace kiln {

class Tracer {
 public:
  // The only key between autograd and the kernels that torch.tensor() knows to bypass. It is shared
  // with PyTorch's fake tensors (tracing_kernel.h).
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;

  // What is recorded between begin() and end(). A later part may read the results of an earlier
  // one.
  struct Part {
    Trace trace;
    size_t first_entry = 0;  // of the entries that it made
    std::vector<int64_t> streams;
    // The origin() of each storage that it uses but did not make.
    std::vector<at::Tensor> sources;
  };

  explicit Tracer(c10::Device device) : device_(device) {}
  ~Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  // The tracer that this thread's operators go to, or null.
  static Tracer* current();

  at::Tensor placeholder(const Shape& shape);
  // The tensor that names a tensor's memory: a placeholder(), a tensor from outside, or else a 1-d
  // placeholder over the whole of what an operator made.
  at::Tensor origin(const at::Tensor& tensor) { return origin_of(entry_of(tensor)); }
  // Whether an operator of the present part made the tensor's memory.
  bool is_new(const at::Tensor& tensor) {
    const Entry& entry = entry_of(tensor);
    return entry.kind == Kind::Made && entry.index >= first_entry_;
  }
  // Whether a schema said that an operator writes the tensor's memory.
  bool is_mutated(const at::Tensor& tensor) { return entry_of(tensor).is_mutated; }
  std::vector<at::Tensor> outside_tensors() const;
  // Those among them, and their aliases, that require a gradient.
  const std::vector<at::Tensor>& tracked() const { return tracked_; }

  void begin();
  // Raises if anything was refused, even if the function caught that.
  std::shared_ptr<Part> end();
  // `inputs` are origins, and include the part's sources.
  CapturedCall capture(const Part& part, std::span<const at::Tensor> inputs,
                       std::span<const at::Tensor> outputs);

  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  // Records a replay. Returns its results' storages.
  std::vector<c10::Storage> append(const Capture& capture, c10::Device device,
                                   std::span<const at::Tensor> inputs,
                                   std::span<const CapturedCall::Input> uses,
                                   std::span<const int64_t> streams);

 private:
  enum class Kind : uint8_t { Placeholder, Outside, Made };

  // One storage.
  struct Entry {
    Kind kind;
    size_t index;
    c10::Storage shown;     // to the function
    c10::Storage stand_in;  // to the recorder
    DType dtype;
    at::Tensor origin;
    bool is_mutated = false;
  };

  // The thread's state from before begin().
  struct Outer {
    Tracer* tracer;
    at::Tensor generator_state;
    at::impl::SavedTensorDefaultHooksTLS hooks;
    c10::InferenceMode without_inference{false};
  };

  Entry& add_entry(Kind kind, c10::Storage stand_in, DType dtype);
  static const at::Tensor& origin_of(Entry& entry);
  Entry& entry_of(const at::Tensor& tensor);
  at::Tensor stand_in(const at::Tensor& tensor, bool is_mutated);
  at::Tensor shown(const at::Tensor& stand_in);
  void take_layout(const at::Tensor& tensor, const at::Tensor& stand_in);
  bool is_diverted(const c10::FunctionSchema& schema, std::span<c10::IValue> args) const;
  void check(const c10::OperatorHandle& op, std::span<const c10::IValue> args);
  void divert(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  void leave();

  c10::Device device_;
  std::deque<Entry> entries_;
  std::unordered_map<const c10::StorageImpl*, Entry*> by_storage_;  // shown, and stand-in
  std::unordered_multimap<const c10::StorageImpl*, Entry*> outside_;
  std::vector<at::Tensor> tracked_;

  Trace trace_;
  size_t first_entry_ = 0;
  std::optional<Outer> outer_;
  std::string refusal_;
  // Of the first part. A later part that draws them again is recomputing it.
  std::vector<int64_t> first_streams_;
  at::Tensor state_after_first_;
  bool has_parts_ = false;
};

}  // namespace kiln
