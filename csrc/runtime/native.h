// Tensors of the target's own PyTorch device, over a buffer's bytes, for ATen's kernels to use.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/TensorBody.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "compiler/accelerator.h"
#include "compiler/target.h"
#include "graph/trace.h"

namespace kiln {

// A cut inherits its caller's thread-local state. Within this scope autograd, autocast, inference
// mode and Python's dispatch modes are off.
class NativeScope {
 public:
  NativeScope();
  ~NativeScope() { c10::AutogradState::set_tls_state(autograd_); }
  NativeScope(const NativeScope&) = delete;
  NativeScope& operator=(const NativeScope&) = delete;

 private:
  c10::AutogradState autograd_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

// A kernel that resizes it moves to new memory, and leaves these bytes alone.
c10::Storage native_storage(c10::DataPtr data, int64_t bytes);
// With `is_zero` it is one of autograd's zero tensors, and the storage must hold zeros.
at::Tensor native_tensor(c10::Storage storage, const TensorView& view, bool is_zero = false);
at::Generator native_generator(Target& target, int64_t stream);
void call_native(Target& target, const c10::OperatorHandle& op, std::vector<c10::IValue>& stack);

// Whether `tensor` is `view` of the bytes at `start`.
bool is_view_of(const at::Tensor& tensor, const void* start, const TensorView& view);

// Takes over the memory of a result that nothing else refers to, if it is laid out as `view` of
// `bytes` bytes. Otherwise returns null.
c10::DataPtr take_memory(const at::Tensor& result, const TensorView& view, int64_t bytes);

}  // namespace kiln
