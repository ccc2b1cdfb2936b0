// One run of a script, on the tensors that a call can reach now.
#pragma once

#include <span>
#include <vector>

#include "capture/script.h"
#include "capture/splice.h"
#include "record/generator.h"

namespace kiln {

class Replay {
 public:
  // The tensors must have the layouts that the script was written for, and outlive this.
  Replay(Script& script, std::span<const at::Tensor* const> tensors)
      : script_(script), tensors_(tensors) {}

  // These come first. Each is false if the script does not hold, and then nothing has changed.
  bool bind();
  bool set_scalar(size_t index, c10::IValue value);

  // After other code has run, which may have given the tensors other memory.
  bool bind_again();

  // Call between runs on the same memory, which the replay keeps alive whatever becomes of the
  // tensors. Such runs keep no undo log, so the caller must discard its state after an error.
  void rewind();

  // The segments run in order. False if the host reads another value than it did, which it does
  // before any state has changed.
  bool run(size_t index);
  // Adds the segment to the pending trace instead, as an optimizer's update. It must have no read.
  void splice_update(size_t index);
  // Once the segments that write it have run.
  at::Tensor make_result(size_t index);

 private:
  bool bind_windows();
  bool are_writes_apart() const;
  std::span<const c10::IValue> values_of(size_t segment);
  std::vector<c10::IValue>& own_values(size_t segment);
  Buffer& make_buffer(int32_t variable);
  void execute(Script::Segment& segment, std::span<const c10::IValue> values);
  at::Tensor view_for_call(const Script::Result& result);
  void perform(const Script::Call& call);
  bool reads_the_same(const Script::Read& read);

  Script& script_;
  std::span<const at::Tensor* const> tensors_;
  c10::SmallVector<Substitute, 8> places_;                          // for each variable
  c10::SmallVector<std::pair<int32_t, c10::Storage>, 2> storages_;  // of fresh variables
  std::vector<std::vector<c10::IValue>>
      values_;  // for each segment; empty if they are the script's
  std::optional<Streams> streams_;
  std::vector<c10::Storage> retained_;  // since the first rewind
};

}  // namespace kiln
