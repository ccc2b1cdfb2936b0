// A capture as a function of tensors, on the CPU or on the device.
#pragma once

#include <span>
#include <vector>

#include "capture/capture.h"
#include "record/tensor.h"

namespace kiln {

// Dense, with memory of its own, on the CPU or the device, and with no subclass that dispatches.
bool is_plain(const at::Tensor& tensor);
// The same, but on any device that has a target.
bool is_capturable(const at::Tensor& tensor);

// False if the range of bytes of a written tensor overlaps that of any other.
bool are_writes_apart(std::span<const at::Tensor> read, std::span<const at::Tensor> written);

// False if what is replayed now has to join a trace: a tracer's, one that is listened to, or one
// that must not be cut.
bool can_replay_at_once(c10::Device device);

class CapturedCall {
 public:
  struct Input {
    Shape shape;
    bool is_mutated = false;  // as a schema says, which batch norm's does not
  };

  // A view of an input or of a result.
  struct Output {
    bool is_of_input = false;
    int32_t port = 0;
    Shape shape;
    int64_t byte_offset = 0;
    int32_t repeats = -1;  // an earlier output that is the very same tensor
    bool is_input_itself = false;
  };

  // A port's place in each iteration of a loop: the rows of `tensor` from `first`, in steps that
  // wrap around. With a step of 0 it is the tensor itself.
  struct Walk {
    at::Tensor tensor;
    int64_t first = 0;
    int64_t step = 0;
  };

  CapturedCall(Capture capture, c10::Device device, std::vector<Input> inputs,
               std::vector<Output> outputs, size_t stream_count);

  size_t stream_count() const { return stream_count_; }

  // False if an input that is written overlaps another, which the capture assumes to be disjoint.
  bool accepts(std::span<const at::Tensor> inputs) const;

  // The inputs must have the recorded layouts, and be accepted. One that nothing else refers to is
  // freed after its last use. Streams that are not given are drawn. With `is_lazy`, kiln tensors'
  // work joins the pending trace.
  std::vector<at::Tensor> call(std::vector<at::Tensor> inputs, std::vector<int64_t> streams,
                               bool is_lazy);

  // Runs `iterations` times. Each output must be a whole result of its own. `streams` has the same
  // number for each iteration.
  void repeat(int64_t iterations, std::span<const Walk> inputs, std::span<const Walk> outputs,
              std::span<const int64_t> streams);

 private:
  void check_layout(size_t input, const at::Tensor& tensor, size_t leading_dims) const;
  void mark_mutated(size_t input, const at::Tensor& tensor) const;
  void materialize(std::span<const at::Tensor> tensors, size_t input_count) const;
  std::vector<c10::Storage> run(std::vector<at::Tensor>& inputs, std::span<const int64_t> streams);
  std::vector<at::Tensor> make_outputs(std::span<const at::Tensor> inputs,
                                       std::span<const c10::Storage> results) const;

  Capture capture_;
  c10::Device device_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  size_t stream_count_;
  std::vector<bool> is_viewed_;  // by an output, for each input
  bool writes_inputs_ = false;
};

}  // namespace kiln
