#include "compiler/verify.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/handwritten.h"

namespace kiln {
namespace {

// One step's use of one view.
struct Touch {
  int32_t buffer;
  int32_t operand;
  bool reads;
  bool writes;
  int64_t first_byte;
  int64_t end_byte;
  int64_t bytes;  // of its distinct elements
};

class Verifier {
 public:
  Verifier(const Graph& graph, std::span<const int64_t> byte_offsets, const Plan& plan)
      : graph_(graph), byte_offsets_(byte_offsets), plan_(plan), written_(graph.buffers.size()) {
    promised_.resize(graph.buffers.size());
    for (const Operand& operand : graph.operands) {
      if (!operand.writes() || element_count(graph.sizes(operand)) == 0) continue;
      Promise& promise = promised_[operand.buffer];
      if (promise.operand >= 0) continue;
      // A scatter into a new tensor does not write the elements that it does not hit.
      promise = {static_cast<int32_t>(&operand - graph.operands.data()),
                 operand.is_whole && !operand.reads() ? graph.buffers[operand.buffer].bytes : 1};
    }
  }

  void check_steps() {
    for (step_ = 0; std::cmp_less(step_, plan_.steps.size()); ++step_) {
      const std::vector<Touch> touches = touches_of(plan_.steps[step_]);
      for (const Touch& touch : touches) check_place(touch);
      for (const Touch& touch : touches) {
        if (touch.reads && touch.operand > promised_[touch.buffer].operand)
          require(is_written(touch.buffer), touch.buffer, "is read before it is written");
      }
      for (const Touch& touch : touches) written_[touch.buffer] += touch.writes ? touch.bytes : 0;
    }
  }

  void check_results(const std::vector<bool>& kept) const {
    for (int32_t buffer = 0; std::cmp_less(buffer, kept.size()); ++buffer) {
      if (!kept[buffer]) continue;
      require(is_written(buffer), buffer, "is kept, but never written");
      require(plan_.placements[buffer].place != Place::Arena, buffer, "is kept in the arena");
    }
  }

  void check_arena() {
    std::multimap<int32_t, int32_t> by_first_step;
    for (int32_t buffer = 0; std::cmp_less(buffer, plan_.placements.size()); ++buffer) {
      const Placement& placement = plan_.placements[buffer];
      if (placement.place == Place::Arena) by_first_step.emplace(placement.first_step, buffer);
    }
    std::vector<int32_t> live;
    for (const auto& [step, buffer] : by_first_step) {
      step_ = step;
      const int32_t host = plan_.placements[buffer].host;
      const int64_t room = host < 0 ? plan_.arena_bytes : graph_.buffers[host].bytes;
      require(begin_of(buffer) >= 0 && end_of(buffer) <= room, buffer, "is outside the arena");
      require(host < 0 || (plan_.placements[host].place == Place::Kept &&
                           plan_.placements[host].first_step > plan_.placements[buffer].last_step),
              buffer, "reuses the memory of a result that is in use");
      std::erase_if(live, [&](int32_t other) { return plan_.placements[other].last_step < step_; });
      for (const int32_t other : live) {
        if (plan_.placements[other].host != host) continue;
        require(end_of(other) <= begin_of(buffer) || end_of(buffer) <= begin_of(other) ||
                    takes_over(other, buffer),
                buffer, "overlaps another live buffer");
      }
      live.push_back(buffer);
    }
  }

 private:
  // The graph's first write to a buffer, and the bytes that any later read relies on.
  struct Promise {
    int32_t operand = -1;
    int64_t bytes = 0;
  };

  void require(bool holds, int32_t buffer, const char* fault) const {
    TORCH_CHECK(holds, "kiln: a plan is wrong: at step ", step_, ", b", buffer, ' ', fault, ".\n",
                describe(graph_, plan_));
  }

  bool is_written(int32_t buffer) const {
    return graph_.buffers[buffer].is_input || written_[buffer] >= promised_[buffer].bytes;
  }
  int64_t begin_of(int32_t buffer) const { return plan_.placements[buffer].arena_offset; }
  int64_t end_of(int32_t buffer) const { return begin_of(buffer) + graph_.buffers[buffer].bytes; }

  // A kernel's output may reuse the memory of an input that it reads for the last time.
  bool takes_over(int32_t loaded, int32_t stored) const {
    return plan_.placements[loaded].last_step == step_ && begin_of(loaded) == begin_of(stored) &&
           std::ranges::any_of(plan_.steps[step_].overlays, [&](const Overlay& overlay) {
             return overlay.loaded == loaded && overlay.stored == stored;
           });
  }

  void check_place(const Touch& touch) const {
    const Placement& placement = plan_.placements[touch.buffer];
    require(placement.place != Place::None && placement.first_step <= step_ &&
                step_ <= placement.last_step,
            touch.buffer, "is used outside its lifetime");
    require(touch.bytes == 0 ||
                (touch.first_byte >= 0 && touch.end_byte <= graph_.buffers[touch.buffer].bytes),
            touch.buffer, "is accessed outside its bytes");
  }

  // `byte_stride(dim)` gives each dimension's.
  Touch touch_of(const Address& address, bool reads, IntArrayRef sizes,
                 const auto& byte_stride) const {
    const int64_t item = item_bytes(graph_.operands[address.operand].dtype);
    const int64_t start = byte_offsets_[address.operand] + address.extra_bytes;
    Touch touch{address.buffer, address.operand, reads, address.is_written,
                start,          start + item,    item};
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t reach = (sizes[dim] - 1) * byte_stride(dim);
      (reach < 0 ? touch.first_byte : touch.end_byte) += reach;
      if (reach != 0 || sizes[dim] == 0) touch.bytes *= sizes[dim];
    }
    return touch;
  }

  Touch touch_of(const Address& address, bool reads, IntArrayRef sizes, IntArrayRef strides) const {
    const int64_t item = item_bytes(graph_.operands[address.operand].dtype);
    return touch_of(address, reads, sizes, [&](size_t dim) { return strides[dim] * item; });
  }

  std::vector<Touch> touches_of(const Step& step) const {
    std::vector<Touch> touches;
    if (step.is_call()) {
      for (const Operand& operand : graph_.operands_of(graph_.nodes[step.nodes.front()])) {
        if (!operand.defined()) continue;
        const auto index = static_cast<int32_t>(&operand - graph_.operands.data());
        touches.push_back(touch_of({operand.buffer, index, 0, operand.writes()}, operand.reads(),
                                   graph_.sizes(operand), graph_.strides(operand)));
      }
      return touches;
    }
    const size_t arrays = step.handwritten ? step.handwritten->arrays.size() : 0;
    const size_t accesses = step.addresses.size() - arrays;
    for (size_t at = 0; at < step.addresses.size(); ++at) {
      const Address& address = step.addresses[at];
      if (address.buffer < 0) continue;
      if (at < accesses) {
        touches.push_back(
            touch_of(address, !address.is_written, step.geometry.sizes,
                     [&](size_t dim) { return step.geometry.strides[dim * accesses + at]; }));
      } else {
        const Array& array = step.handwritten->arrays[at - accesses];
        touches.push_back(
            touch_of(address, !address.is_written, array.sizes, IntArrayRef(array.strides)));
      }
    }
    return touches;
  }

  const Graph& graph_;
  std::span<const int64_t> byte_offsets_;
  const Plan& plan_;
  std::vector<Promise> promised_;
  std::vector<int64_t> written_;  // the bytes that the steps so far have stored in each buffer
  int32_t step_ = 0;
};

}  // namespace

void verify_plan(const Graph& graph, std::span<const int64_t> byte_offsets,
                 const std::vector<bool>& kept, const Plan& plan) {
  Verifier verifier(graph, byte_offsets, plan);
  verifier.check_steps();
  verifier.check_results(kept);
  verifier.check_arena();
}

}  // namespace kiln
