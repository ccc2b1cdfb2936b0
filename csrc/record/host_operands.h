// CPU tensors that are mixed with kiln tensors in one call.
#pragma once

#include <span>
#include <vector>

#include "record/signature.h"

namespace kiln {

// Each copies a tensor to the other device, and counts the copy because the program did not ask for
// it. Autograd sees the copy. A tensor that is already there is returned as it is.
at::Tensor operand_on_device(const at::Tensor& tensor);
std::vector<at::Tensor> operands_on_device(at::TensorList tensors);
at::Tensor operand_on_host(const at::Tensor& tensor);

// Whether the operator picks a few elements of its first argument. If that is on the CPU, it is
// cheaper to bring the indices there.
bool gathers_from_first(std::string_view name);

// How a call that has reached the recorder can go on.
enum class Venue : uint8_t {
  Trace,   // what it reads from the CPU has been uploaded
  AtOnce,  // it writes a CPU tensor, or draws from a CPU generator
  Host,    // its tensors are all on the CPU now
};

Venue place_operands(const Signature& signature, std::span<c10::IValue> args);

}  // namespace kiln
