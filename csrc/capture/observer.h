// Writes the script of an ordinary call, which runs just as it would unobserved.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <unordered_map>

#include "capture/script.h"
#include "record/generator.h"
#include "runtime/listener.h"

namespace kiln {

class Observer final : public Listener {
 public:
  // Why the call cannot be replayed.
  struct Refusal {
    std::string text;
    SourceLine line;
  };

  // The call's tensors must be plain.
  explicit Observer(std::span<const at::Tensor> tensors);

  // Ends the present segment, and returns the number of segments so far.
  size_t end_segment();
  void begin_update();
  // The call goes on with work that the script leaves out, and that no replay can take back.
  void note_gap();
  // Returns the index of the result, which a replay makes like `tensor`.
  size_t add_result(const at::Tensor& tensor);
  // The line that made a tensor which is still reachable, and is no result.
  std::optional<SourceLine> find_leak() const;
  // The indices of the call's tensors whose windows were used, or of the host's that a replay reads
  // afresh.
  std::vector<int32_t> tensors_of(Script::Variable::Kind kind) const;

  // Null if it was refused.
  std::shared_ptr<Script> finish();
  const std::optional<Refusal>& refusal() const { return refusal_; }

  void on_node(const Trace& trace) override;
  int64_t recent_nodes() const override {
    return std::ssize(script_->segments.back().trace.graph.nodes);
  }
  void on_upload(Buffer& copy, const at::Tensor& source) override;
  void on_read(const TensorView& element, const c10::Scalar& value) override;
  void on_call(const c10::OperatorHandle& op, std::span<const c10::IValue> args,
               std::span<const c10::IValue> results) override;
  void on_unrecorded(const Cause& cause, SourceLine line) override;

  ~Observer() override;
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

 private:
  using Variable = Script::Variable;

  // The part of a real buffer that a variable stands for.
  struct Part {
    int32_t variable;
    int64_t first_byte;
  };

  struct Life {
    c10::weak_intrusive_ptr<Buffer> buffer{BufferRef()};
    SourceLine line;
    int32_t first_segment = -1;
    bool is_result = false;
    BufferRef stand_in;  // in the present segment
  };

  void refuse(std::string text, SourceLine line);
  int32_t add_variable(Variable variable, Buffer& buffer, int64_t first_byte);
  int32_t add_unknown(Buffer& buffer, bool has_contents, SourceLine line);
  Part find_part(const TensorView& view, bool has_contents, SourceLine line);
  void use(int32_t variable, SourceLine line);
  Script::Call::Argument describe(const c10::IValue& value, SourceLine line);
  void find_draws();

  std::shared_ptr<Script> script_ = std::make_shared<Script>();
  uint64_t first_serial_ = Buffer::next_serial();
  Streams streams_ = take_streams(0);
  std::unordered_map<uint64_t, c10::SmallVector<Part, 1>> parts_;  // by the buffer's serial
  std::unordered_map<const c10::TensorImpl*, int32_t> host_tensors_;
  std::vector<Life> lives_;               // for each variable
  std::vector<int32_t> passed_to_calls_;  // host tensors
  bool has_changed_state_ = false;
  std::optional<Refusal> refusal_;
};

}  // namespace kiln
