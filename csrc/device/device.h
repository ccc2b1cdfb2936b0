// Registers the kiln device with PyTorch. Loading the library registers nothing.
#pragma once

namespace kiln {

// Idempotent. If it throws for a bad setting or another backend, nothing has been registered.
void register_device();

// Its parts.
void register_backend();
void register_operators();
void prepare_autograd();

}  // namespace kiln
