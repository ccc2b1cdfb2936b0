// Submits a replayed job to an accelerator as one LaunchGraph.
//
// The graph's launches take new addresses in each run, but its ATen calls cannot. So a result that
// ATen touches is made in the graph's own memory and copied out, and an input that ATen reads is
// copied in, once it has been seen to move.
#pragma once

#include <thread>

#include "compiler/accelerator.h"
#include "runtime/job.h"

namespace kiln {

// The job's turn in the backlog protects it.
class GraphReplay {
 public:
  // False if it has submitted nothing, and the job has to run step by step.
  bool run(Frame& frame, const std::shared_ptr<const Plan>& plan, int64_t first_ticket);

 private:
  enum class Binding : uint8_t {
    Own,     // in the graph's memory, if it has any
    Direct,  // only launches use it
    Pinned,  // an input of ATen's that has not moved yet
    Staged,
  };

  struct Variable {
    Binding binding = Binding::Own;
    std::byte* address = nullptr;  // when it was captured
  };

  bool prepare(const Frame& frame);
  bool note_call(const Frame& frame, const Node& node);
  bool note_changes(const Frame& frame);
  void capture(Frame& frame);
  void launch_all(const Frame& frame, Frame& inner, Launcher& launcher, bool is_capturing);

  std::shared_ptr<const Plan> plan_;
  std::vector<Variable> variables_;                          // for each buffer
  std::vector<std::pair<uint32_t, c10::IValue>> arguments_;  // of the ATen calls, by their index
  std::unique_ptr<LaunchGraph> graph_;
  std::thread::id thread_;  // of the last run
  int captures_left_ = 0;
  int64_t first_ticket_ = 0;
};

}  // namespace kiln
