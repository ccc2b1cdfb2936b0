#include "capture/tracing_kernel.h"

#include "capture/tracer.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

class TracingKernel final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    Tracer* tracer = Tracer::current();
    if (fake_fallback_ && (tracer == nullptr || torch_versions::is_in_fake_mode())) {
      fake_fallback_->callBoxed(op, keys, stack);
      return;
    }
    TORCH_CHECK(tracer != nullptr, "kiln: a function that is being captured used another thread");
    tracer->call(op, *stack);
  }

 private:
  std::optional<c10::KernelFunction> fake_fallback_ = torch_versions::take_fake_fallback();
};

}  // namespace

torch::CppFunction make_tracing_fallback() {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<TracingKernel>());
}

}  // namespace kiln
