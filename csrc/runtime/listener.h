// Is notified of everything that one thread does on the device, as it happens.
#pragma once

#include <span>

#include "graph/operator.h"
#include "graph/trace.h"
#include "runtime/cause.h"

namespace kiln {

class Listener {
 public:
  // While it lives, the calling thread has no listener.
  class Pause {
   public:
    Pause() : paused_(exchange(nullptr)) {}
    ~Pause() { exchange(paused_); }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    Listener* paused_;
  };

  // The calling thread's, or null.
  static Listener* current();
  static Listener* exchange(Listener* listener);

  virtual ~Listener() = default;

  // The trace's last node is new. The context's lock is held.
  virtual void on_node(const Trace& trace) = 0;
  // How many of the nodes reported so far belong to the same segment as the next one.
  virtual int64_t recent_nodes() const = 0;
  // A new buffer got a copy of a tensor of the host.
  virtual void on_upload(Buffer& copy, const at::Tensor& source) = 0;
  virtual void on_read(const TensorView& element, const c10::Scalar& value) = 0;
  // An operator has run at once, and may run again in a replay.
  virtual void on_call(const c10::OperatorHandle& op, std::span<const c10::IValue> args,
                       std::span<const c10::IValue> results) = 0;
  // Any other work, which has no node. The context's lock is held.
  virtual void on_unrecorded(const Cause& cause, SourceLine line) = 0;
};

}  // namespace kiln
