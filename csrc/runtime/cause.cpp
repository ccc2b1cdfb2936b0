#include "runtime/cause.h"

#include <array>

namespace kiln {
namespace {

constexpr auto kWordings = std::to_array<Wording>({
    {"sync() was called"},
    {"the optimizer's step ended"},
    {"step() or compile() began or ended"},
    {"a timed statement ended"},
    {"a call was replayed"},
    {"the program waited for the device"},
    {"the host read a value", "Read values after the step, or keep them on the device."},
    {"an operator had to run at once",
     "If its result's sizes depend on data, use a form of fixed size, such as torch.where for a "
     "boolean mask."},
    {"an operator used a tensor that shares its memory with a NumPy array or another process",
     "Drop the array, or keep a copy instead: tensor.numpy().copy()."},
    {"other ranks needed the results"},
    {"the trace reached its limit on operators or on memory held",
     "Call torch_kiln.sync() once in each iteration of the loop."},
    {"another thread needed the results",
     "Call torch_kiln.sync() before handing tensors to another thread."},
    {"a compiled function or a scan needed its inputs"},
    {"a compiled function or a scan ran"},
    {"new weights or buffers had to exist before their first update"},
});
static_assert(kWordings.size() == static_cast<size_t>(Cause::Kind::NewWeights) + 1);

}  // namespace

std::string Cause::text() const {
  const std::string text(kWordings[static_cast<size_t>(kind)].text);
  return name.empty() ? text : text + " (" + std::string(name) + ')';
}

std::string_view Cause::advice() const { return kWordings[static_cast<size_t>(kind)].advice; }

}  // namespace kiln
