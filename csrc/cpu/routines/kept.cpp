#include "cpu/routines/kept.h"

#include "cpu/memory_pool.h"
#include "cpu/threads.h"
#include "graph/buffer.h"

namespace kiln::cpu {
namespace {

// A smaller factor is packed about as fast as its copy is found.
constexpr int64_t kMinKeptWords = 2048;

}  // namespace

Kept::Kept(const RoutineCall& call, size_t array, Form form, IntArrayRef details, int64_t floats,
           c10::function_ref<void(float*)> fill) {
  Buffer* source = call.sources[array];
  if (source == nullptr) return;
  const Array& view = call.routine.arrays[array];
  c10::SmallVector<int64_t, 24> layout{
      static_cast<int64_t>(form), static_cast<int64_t>(call.routine.kind),
      static_cast<int64_t>(array), static_cast<int64_t>(call.element(array)),
      call.data<std::byte>(array) - source->data()};
  for (const IntArrayRef numbers : {IntArrayRef(view.sizes), IntArrayRef(view.strides), details})
    layout.append(numbers.begin(), numbers.end());
  const int64_t bytes = floats * int64_t{sizeof(float)};
  copy_ = packed::find(*source, layout, bytes, [&] {
    c10::DataPtr memory = MemoryPool::instance().set_aside(bytes);
    fill(static_cast<float*>(memory.get()));
    return memory;
  });
}

KeptPanels::KeptPanels(const RoutineCall& call, size_t array, const Factors& factors,
                       c10::function_ref<void()> prepare)
    : floats_(floats_in(factors.sizes.word)),
      panel_(call.loops.panel),
      depth_(factors.sizes.depth),
      width_(round_up(factors.sizes.columns * floats_, panel_)) {
  const Factors::Sizes& sizes = factors.sizes;
  // A factor that is shared by a batch would be copied for each of it.
  const bool is_shared = call.routine.kind == Routine::Kind::Matrices && sizes.batches > 1 &&
                         call.routine.arrays[array].strides[0] == 0;
  if (sizes.columns * depth_ < kMinKeptWords || is_shared) return;
  const int64_t floats = sizes.batches * width_ * depth_;
  const auto fill = [&](float* memory) {
    if (prepare) prepare();
    const int64_t panels = width_ / panel_;
    for_tasks(sizes.batches * panels, call.is_worth_threads(floats * kReadCost), [&](int64_t task) {
      const int64_t columns = panel_ / floats_;
      const int64_t column = task % panels * columns;
      for (int64_t first = 0; first < depth_; first += sizes.depth_step) {
        factors.right(task / panels, {first, std::min(sizes.depth_step, depth_ - first)},
                      {column, std::min(columns, sizes.columns - column)},
                      memory + offset_of(task / panels, first, column));
      }
    });
  };
  kept_ = Kept(call, array, Kept::Form::Panels,
               {static_cast<int64_t>(sizes.word), sizes.depth_step}, floats, fill);
}

}  // namespace kiln::cpu
