// The device's random generator: a seed, and the number of streams drawn from it.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace kiln {

at::Generator new_generator();
const at::Generator& default_generator();

// An operator that is given a CPU generator runs at once on the CPU's kernel, and so draws eager's
// numbers.
inline bool is_host_generator(const std::optional<at::Generator>& given) {
  return given && given->defined() && given->device().is_cpu();
}

// The key of one random operator's numbers. It is taken at recording, so cuts do not matter.
int64_t next_stream(const std::optional<at::Generator>& given);

// Consecutive streams of one generator.
struct Streams {
  uint64_t seed = 0;
  uint64_t first = 0;

  int64_t operator[](uint64_t index) const;
};

// Of the default generator. They can be given back unless more have been taken since.
Streams take_streams(uint64_t count);
void give_back_streams(const Streams& taken, uint64_t count);

// Where a capture's streams come from: for CPU tensors that is the CPU's generator, so that
// seeding, `fork_rng` and checkpointing cover them without the device.
const at::Generator& generator_of(c10::DeviceType device);
int64_t draw_stream(c10::DeviceType device);
// Makes next_stream() on this thread draw for `device`. Returns the one that it drew for before.
c10::DeviceType draw_for(c10::DeviceType device);

}  // namespace kiln
