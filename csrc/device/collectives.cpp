// torch.distributed's collectives, which run on the bytes of kiln tensors as CPU tensors.
//
// Each is issued at the call. Recorded, they would reach the other ranks in an order that depends
// on where each rank cuts.
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>
#include <utility>

#include "device/device.h"
#include "device/kernels.h"
#include "record/compound.h"
#include "record/signature.h"
#include "record/transfer.h"
#include "runtime/native.h"
#include "support/metrics.h"
#include "support/torch_versions.h"

namespace kiln {
namespace {

using at::Tensor;
using Future = c10::ivalue::Future;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The CPU tensors that stand for one call's kiln tensors.
class Loans {
 public:
  Tensor lend(const Tensor& tensor, Use use, const Cause& cause) {
    if (!is_kiln(tensor)) return tensor;
    const Tensor native = is_compound(tensor) ? tensor.cpu() : hold(tensor, use, cause);
    loans_.push_back({tensor, native, is_compound(tensor) && use != Use::Read});
    return native;
  }

  // A backend's result is one of its arguments, a view of one, or new.
  c10::IValue as_kiln(const c10::IValue& value) const {
    return map_tensors(value, [&](const Tensor& result) {
      for (const auto& [kiln, native, is_copy] : loans_) {
        if (native.is_same(result)) return kiln;
        if (native.is_alias_of(result) && native.dtype() == result.dtype()) {
          return kiln.detach().as_strided(result.sizes(), result.strides(),
                                          kiln.storage_offset() + result.storage_offset());
        }
      }
      return result.to(kiln_device());
    });
  }

  // A sparse result has another size than its argument, so it cannot be written in place.
  void copy_back(c10d::Work& work) const {
    for (const auto& [kiln, native, is_copy] : loans_) {
      if (!is_copy) continue;
      work.wait();
      kiln.copy_(native);
    }
  }

 private:
  struct Loan {
    Tensor kiln;
    Tensor native;
    bool is_written_copy;
  };

  // While the backend has the result, the storage lives, and so no cut frees its memory.
  static Tensor hold(const Tensor& tensor, Use use, const Cause& cause) {
    const Tensor native = borrow(tensor, use, cause);
    const NativeScope scope;
    Tensor held = at::from_blob(
        native.data_ptr(), native.sizes(), native.strides(),
        [native, storage = tensor.storage()](void* /*data*/) {}, native.options());
    held._set_conj(native.is_conj());
    held._set_neg(native.is_neg());
    return held;
  }

  std::vector<Loan> loans_;
};

// The backend's work, with kiln tensors for results.
class LentWork final : public c10d::Work {
 public:
  LentWork(WorkPtr work, std::shared_ptr<const Loans> loans)
      : Work(-1, work->retrieveOpType()), work_(std::move(work)), loans_(std::move(loans)) {}

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  void abort() override { work_->abort(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
#if KILN_WORK_HAS_TIMEOUT
  std::chrono::milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif

  bool wait(std::chrono::milliseconds timeout) override {
    const bool has_finished = work_->wait(timeout);
    synchronize();
    return has_finished;
  }

  std::vector<Tensor> result() override {
    return loans_->as_kiln(work_->result()).toTensorVector();
  }

  c10::intrusive_ptr<Future> getFuture() override {
    const c10::intrusive_ptr<Future> future = work_->getFuture();
    return future->then([loans = loans_](Future& done) { return loans->as_kiln(done.value()); },
                        future->elementType());
  }

 private:
  WorkPtr work_;
  std::shared_ptr<const Loans> loans_;
};

void run_collective(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  if (!keys.has_backend(c10::BackendComponent::PrivateUse1Bit)) {
    handle.redispatchBoxed(keys & kBelow, stack);
    return;
  }
  const c10::FunctionSchema& schema = handle.schema();
  const Cause cause{Cause::Kind::Collective, schema.name(), &counter(schema.name())};
  const auto loans = std::make_shared<Loans>();
  // The schemas do not say so, but each writes its first argument, except for send.
  Use use = schema.name() == "c10d::send" ? Use::Read : Use::ReadWrite;
  for (c10::IValue& arg : std::span(*stack).last(schema.arguments().size())) {
    arg = map_tensors(arg, [&](const Tensor& tensor) { return loans->lend(tensor, use, cause); });
    use = Use::Read;
  }
  {
    const NativeScope scope;
    handle.callBoxed(stack);
  }
  for (c10::IValue& result : std::span(*stack).last(schema.returns().size())) {
    if (!result.isCustomClass()) {
      result = loans->as_kiln(result);
    } else if (WorkPtr work = result.toCustomClass<c10d::Work>()) {
      loans->copy_back(*work);
      result = WorkPtr(c10::make_intrusive<LentWork>(std::move(work), loans));
    }
  }
}

}  // namespace

// PyTorch has kernels of its own under the device's key, and warns if they are replaced. This key
// comes just before.
void register_collectives() {
  torch::Library& library = new_library("c10d", c10::DispatchKey::BackendSelect);
  for (const c10::OperatorHandle& handle : operators_in("c10d")) {
    if (!handle.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) continue;
    library.impl(c10::toString(handle.operator_name()).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

}  // namespace kiln
