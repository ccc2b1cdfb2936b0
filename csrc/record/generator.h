// The device's random generator: a seed, and the number of streams drawn from it.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace kiln {

at::Generator new_generator();
const at::Generator& default_generator();

// The key of one random operator's numbers. It is taken at recording, so cuts do not matter.
int64_t next_stream(const std::optional<at::Generator>& given);

}  // namespace kiln
