#pragma once

#include <torch/library.h>

namespace kiln {

// The fallback for Tracer::kKey, which sends operators to the thread's tracer. It takes over
// PyTorch's own fallback for that key, and passes on the calls that are meant for it.
torch::CppFunction make_tracing_fallback();

}  // namespace kiln
