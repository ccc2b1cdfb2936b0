// Registers the kiln device with PyTorch. Loading the library registers nothing.
#pragma once

namespace kiln {

// Idempotent. If it throws for a bad setting or another backend, nothing has been registered.
void register_device();

// The part that captures of CPU tensors need, which shows nowhere in PyTorch: the allocator and the
// kernels of tensors that have no device yet. Idempotent.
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
