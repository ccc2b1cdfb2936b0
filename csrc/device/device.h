// Registers the kiln device with PyTorch. Loading the library registers nothing.
#pragma once

#include <optional>
#include <string>

namespace kiln {

// Idempotent. If it throws for a bad setting or another backend, nothing has been registered.
// The first call chooses the target; without one, KILN_TARGET does.
void register_device(std::optional<std::string> target = std::nullopt);

// Registers only what captures of CPU tensors need, which is invisible to the user: the allocator
// and the kernels, without a named device. Idempotent.
void register_recording();

// Makes the device "xla" mean this one, which must be registered. Idempotent.
void register_xla_alias();

// Their parts.
void register_allocator();
void register_operators();
void register_backend();
void register_autocast();
void register_mixed_devices();
void register_collectives();
void prepare_autograd();

}  // namespace kiln
