// Everything that one call of a function did on the device, independent of the memory that it used.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <deque>
#include <optional>
#include <vector>

#include "capture/capture.h"
#include "record/tensor.h"

namespace kiln {

// The call's tensors are those that it could reach when it began: its arguments and its state.
struct Script {
  // What the call used as one buffer.
  struct Variable {
    enum class Kind : uint8_t {
      Window,    // the bytes that some of the call's tensors cover, at any offset in a storage
      Upload,    // a copy of one of the call's tensors, which is on the host
      Constant,  // nobody can write it
      Hidden,    // it existed before the call, but is not one of the call's tensors
      Fresh,
    };

    Kind kind = Kind::Fresh;
    int64_t bytes = 0;
    int32_t tensor = -1;  // a window's first, or an upload's source
    bool is_used = false;
    bool is_written = false;
    bool is_kept = false;  // a fresh one outlives the segment that makes it
    // Of a buffer that existed before the call, and is not a window.
    uint64_t serial = 0;
    BufferRef constant;
    c10::weak_intrusive_ptr<Buffer> hidden{BufferRef()};
  };

  // Where one of the call's tensors begins in its window.
  struct Anchor {
    int32_t tensor = 0;
    int32_t variable = 0;
    int64_t byte_offset = 0;
    bool takes_gradient = false;
  };

  // The host read this, and what follows holds only for the same value.
  struct Read {
    int32_t variable = 0;
    int64_t byte_offset = 0;
    int64_t bytes = 0;
    int64_t bits = 0;
    SourceLine line;
  };

  // A tensor that a replay makes.
  struct Result {
    int32_t variable = 0;
    Shape shape;
    int64_t byte_offset = 0;
  };

  // Of an operator that runs at once.
  struct Call {
    struct Argument {
      c10::IValue value;
      int32_t host_tensor = -1;  // one of the call's
      std::optional<Result> on_device;
    };

    c10::OperatorHandle op;
    std::vector<Argument> arguments;
    std::vector<int32_t> results;  // variables
  };

  // What runs as one job.
  struct Segment {
    Trace trace;                     // has no buffers
    std::vector<int32_t> variables;  // by slot
    std::vector<Capture::Draw> draws;
    std::optional<size_t> update_start;  // the first node of an optimizer's step
    std::optional<Read> read;            // at its end
    std::optional<Call> call;            // at its end, instead of a read
    HeldPlan plan;
  };

  // An argument of a node that may have another value in a replay.
  struct Scalar {
    uint32_t segment = 0;
    uint32_t node = 0;
    uint32_t value = 0;
    // Past these, eager might refuse it.
    double lowest = 0;
    double highest = 0;
    bool is_baked = false;
  };

  std::vector<Variable> variables;
  std::vector<Anchor> anchors;  // those of one window are adjacent
  std::deque<Segment> segments;
  std::vector<Result> results;
  std::vector<Scalar> scalars;
  uint64_t stream_count = 0;
  // Which tensors overlap, and the cases that numbers select. A call may differ in these and be
  // pure.
  Key variant;

  const c10::IValue& value_of(const Scalar& scalar) const {
    return segments[scalar.segment].trace.bindings.values[scalar.value];
  }
  SourceLine line_of(const Scalar& scalar) const;
  // Fills in `scalars`, and what the plans keep.
  void complete();
  int64_t bytes() const;
};

// The line at which two scripts first differ in anything but their scalars.
std::optional<SourceLine> first_difference(const Script& left, const Script& right);

}  // namespace kiln
