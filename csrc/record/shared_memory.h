// Buffers whose memory the host may read and write at any time: NumPy's, or another process's.
//
// No work on such a buffer stays pending, so both sides always see what they would in eager.
#pragma once

#include <span>

#include "record/tensor.h"
#include "runtime/context.h"

namespace kiln {

// A CPU tensor over the same memory. The buffer is shared for as long as that tensor's storage
// lives.
at::Tensor share_with_host(const at::Tensor& tensor);
// Whether this address of the host is inside such a buffer.
bool is_shared_with_device(uintptr_t address);

// The bytes that `host` needs on each side of the contents.
int64_t shared_margin();
// Makes a kiln storage consist of the bytes of a CPU storage, for good. Its old contents are gone.
void place_in_host_memory(const c10::Storage& storage, const c10::Storage& host);

// Runs the work just recorded, if one of the buffers that it uses is shared.
void cut_if_shared(const Context::Lock& lock, std::span<const Claim> claims);

}  // namespace kiln
