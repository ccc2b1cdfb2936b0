// Everything in PyTorch's private C++ interface that differs between the supported releases.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <c10/core/DispatchKey.h>
#include <torch/version.h>

#include <optional>

#define KILN_TORCH_AT_LEAST(minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 200 + (minor))

namespace kiln::torch_versions {

// Until 2.12 the Fake key is handled before the Python key, and later after it.
constexpr bool kFakePrecedesPython = c10::DispatchKey::Fake > c10::DispatchKey::Python;

// Removes and returns the fallback that PyTorch has registered for the Fake key, if any. Newer
// releases implement fake tensors with it, and the dispatcher allows only one fallback per key.
std::optional<c10::KernelFunction> take_fake_fallback();

// Whether PyTorch's C++ FakeTensorMode is active on this thread.
bool is_in_fake_mode();

}  // namespace kiln::torch_versions
