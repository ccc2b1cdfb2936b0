#include "cpu/handwritten/kept.h"

#include "cpu/memory_pool.h"
#include "cpu/threads.h"
#include "graph/buffer.h"

namespace kiln::cpu {
namespace {

// A smaller operand is packed about as fast as its cached copy is looked up.
constexpr int64_t kMinKeptWords = 2048;

}  // namespace

Kept::Kept(const HandwrittenCall& call, size_t array, Form form, IntArrayRef details,
           int64_t floats, c10::function_ref<void(float*)> fill) {
  Buffer* source = call.sources[array];
  if (source == nullptr) return;
  const Array& view = call.handwritten.arrays[array];
  c10::SmallVector<int64_t, 24> layout{
      static_cast<int64_t>(form), static_cast<int64_t>(call.handwritten.kind),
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

KeptPanels::KeptPanels(const HandwrittenCall& call, size_t array, const MatmulOperands& operands,
                       c10::function_ref<void()> prepare)
    : floats_(floats_in(operands.sizes.word)),
      panel_(call.loops.panel),
      k_(operands.sizes.k),
      width_(round_up(operands.sizes.columns * floats_, panel_)) {
  const MatmulOperands::Sizes& sizes = operands.sizes;
  // An operand that is broadcast over the batch would be copied once for each entry.
  const bool is_shared = call.handwritten.kind == Handwritten::Kind::Matrices &&
                         sizes.batches > 1 && call.handwritten.arrays[array].strides[0] == 0;
  if (sizes.columns * k_ < kMinKeptWords || is_shared) return;
  const int64_t floats = sizes.batches * width_ * k_;
  const auto fill = [&](float* memory) {
    if (prepare) prepare();
    const int64_t panels = width_ / panel_;
    for_tasks(sizes.batches * panels, call.is_worth_threads(floats * kReadCost), [&](int64_t task) {
      const int64_t columns = panel_ / floats_;
      const int64_t column = task % panels * columns;
      for (int64_t first = 0; first < k_; first += sizes.k_step) {
        operands.right(task / panels, {first, std::min(sizes.k_step, k_ - first)},
                       {column, std::min(columns, sizes.columns - column)},
                       memory + offset_of(task / panels, first, column));
      }
    });
  };
  kept_ = Kept(call, array, Kept::Form::Panels, {static_cast<int64_t>(sizes.word), sizes.k_step},
               floats, fill);
}

}  // namespace kiln::cpu
