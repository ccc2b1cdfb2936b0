// Everything in PyTorch's private C++ interface that differs between the supported releases.
#pragma once

#include <c10/core/DispatchKey.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/version.h>

#include <memory>
#include <optional>

#define KILN_TORCH_AT_LEAST(minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 200 + (minor))

// Whether c10d::Work has the virtual function getTimeout().
#define KILN_WORK_HAS_TIMEOUT KILN_TORCH_AT_LEAST(14)

namespace at {
class Tensor;
}  // namespace at

namespace c10 {
class KernelFunction;
class OperatorHandle;
struct StorageImpl;
}  // namespace c10

namespace kiln::torch_versions {

// Removes and returns the fallback that PyTorch has registered for the Fake key, if any. Newer
// releases implement fake tensors with it, and the dispatcher allows only one fallback per key.
std::optional<c10::KernelFunction> take_fake_fallback();

// Whether PyTorch's C++ FakeTensorMode is active on this thread.
bool is_in_fake_mode();

// at::isTensorSubclassLike(), which from 2.16 on mistakes Kiln's tracer for a FakeTensorMode.
bool is_subclass_like(const at::Tensor& tensor);

// The entry of the operator's dispatch table for that key.
const c10::KernelFunction& kernel_for(const c10::OperatorHandle& op, c10::DispatchKey key);

// Whether the storage raises an error when its data pointer is read.
bool throws_on_access(const c10::StorageImpl& storage);

// Raises as_strided()'s errors.
void check_strides(c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset);

// Whether an event with this c10::EventFlag records a time. From 2.16 on the flag is a bitmask.
constexpr bool is_timed_event(auto flag) { return (static_cast<int>(flag) & 1) != 0; }

// Makes an autograd node.
template <typename Node>
auto make_node(auto&&... arguments) {
#if KILN_TORCH_AT_LEAST(13)
  return c10::make_intrusive<Node>(std::forward<decltype(arguments)>(arguments)...);
#else
  return std::make_shared<Node>(std::forward<decltype(arguments)>(arguments)...);
#endif
}

}  // namespace kiln::torch_versions
