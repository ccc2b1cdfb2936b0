// Each warp runs as far as it can before the next one starts, so a missing barrier shows. Every
// other launch runs its blocks and warps backwards, so a reliance on their order shows too.
#include "grid.h"

#include <algorithm>
#include <map>
#include <optional>
#include <stdexcept>

namespace stand_in {
namespace {

using Flow = Instruction::Flow;

class Warp {
 public:
  Warp(const Program& program, Machine machine) : program_(program), machine_(machine) {}

  void start(unsigned block_x, unsigned block_y) {
    machine_.registers[BlockX].fill(block_x);
    machine_.registers[BlockY].fill(block_y);
    paths_ = {{0, kAllLanes}};
  }

  // Returns the barrier that it has reached, or nothing if it has ended.
  std::optional<size_t> run() {
    while (!paths_.empty()) {
      const auto ready = std::ranges::find_if(
          paths_, [&](const auto& path) { return may_run(path.first, path.second); });
      if (ready == paths_.end())
        throw std::runtime_error("only part of a warp reaches a barrier or a shuffle");
      const auto [at, mask] = *ready;
      paths_.erase(ready);
      if (const std::optional<size_t> barrier = follow(at, mask)) return barrier;
    }
    return std::nullopt;
  }

 private:
  bool may_run(size_t at, Mask mask) const {
    const Flow flow = program_.instructions.at(at).flow;
    return mask == kAllLanes || (flow != Flow::Barrier && flow != Flow::WholeWarp);
  }

  void leave_at(size_t at, Mask mask) {
    if (mask != 0) paths_[at] |= mask;
  }

  Mask guarded(const Instruction& instruction, Mask mask) const {
    if (instruction.guard < 0) return mask;
    Mask set = 0;
    const Register& guard = machine_.registers[instruction.guard];
    for (int lane = 0; lane < kLanes; ++lane) set |= static_cast<Mask>(guard[lane] & 1) << lane;
    return mask & (instruction.is_guard_negated ? ~set : set);
  }

  // Up to the next branch, or to where other lanes wait.
  std::optional<size_t> follow(size_t at, Mask mask) {
    const auto waiting = paths_.upper_bound(at);
    for (const size_t end = waiting == paths_.end() ? SIZE_MAX : waiting->first;
         at < end && may_run(at, mask); ++at) {
      const Instruction& instruction = program_.instructions[at];
      const Mask active = guarded(instruction, mask);
      if (instruction.action) {
        perform(instruction, active);
        continue;
      }
      if (instruction.flow == Flow::Branch) leave_at(instruction.target, active);
      leave_at(at + 1, instruction.flow == Flow::Barrier ? mask : mask & ~active);
      return instruction.flow == Flow::Barrier ? std::optional(at) : std::nullopt;
    }
    leave_at(at, mask);
    return std::nullopt;
  }

  void perform(const Instruction& instruction, Mask active) {
    try {
      instruction.action(machine_, active);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(error.what() + (" in " + instruction.text));
    }
  }

  const Program& program_;
  Machine machine_;
  std::map<size_t, Mask> paths_;  // the lanes at each instruction
};

void run_block(std::vector<Warp>& warps) {
  for (;;) {
    const std::optional<size_t> barrier = warps.front().run();
    for (Warp& warp : std::span(warps).subspan(1)) {
      if (warp.run() != barrier) throw std::runtime_error("only part of a block reaches a barrier");
    }
    if (!barrier) return;
  }
}

}  // namespace

void run_grid(const Program& program, GridShape shape, std::span<std::byte> argument) {
  // Launches run under the device's lock.
  static auto* const registers = new std::vector<Register>;
  static bool goes_backwards = false;
  goes_backwards = !goes_backwards;
  const auto in_order = [](size_t at, size_t count) {
    return goes_backwards ? count - 1 - at : at;
  };

  if (shape.threads == 0 || shape.threads % kLanes != 0) throw std::runtime_error("a partial warp");
  const size_t count = shape.threads / kLanes;
  registers->resize(std::max(registers->size(), count * program.register_count));
  std::vector<std::byte> shared(program.shared_bytes);
  std::vector<Warp> warps;
  for (size_t at = 0; at < count; ++at) {
    const auto own =
        std::span(*registers).subspan(at * program.register_count, program.register_count);
    for (const auto& [number, value] : program.constants) own[number].fill(value);
    for (int lane = 0; lane < kLanes; ++lane)
      own[ThreadX][lane] = in_order(at, count) * kLanes + lane;
    warps.emplace_back(program, Machine{own, argument, shared});
  }
  const size_t blocks = size_t{shape.x} * shape.y;
  for (size_t at = 0; at < blocks; ++at) {
    const size_t block = in_order(at, blocks);
    std::ranges::fill(shared, std::byte{0xFF});
    for (Warp& warp : warps) warp.start(block % shape.x, block / shape.x);
    run_block(warps);
  }
}

}  // namespace stand_in
