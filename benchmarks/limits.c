// The fastest loops of two kinds, for each thread of a team. LANES is given by the compiler's flags.
#include <stdint.h>

typedef float Vec __attribute__((vector_size(LANES * 4)));
enum { kChains = 12, kStreams = 4 };

// Returns the floating-point operations of all threads.
int64_t multiply_and_add(int64_t iterations, int threads, float* sink) {
#pragma omp parallel num_threads(threads)
  {
    Vec sums[kChains];
    const Vec factor = sink[0] - (Vec){};
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = factor + (float)chain;
    for (int64_t iteration = 0; iteration < iterations; ++iteration) {
      for (int chain = 0; chain < kChains; ++chain) sums[chain] = sums[chain] * factor + factor;
    }
    for (int chain = 1; chain < kChains; ++chain) sums[0] += sums[chain];
    for (int lane = 0; lane < LANES; ++lane) sink[1] += sums[0][lane];
  }
  return iterations * threads * kChains * LANES * 2;
}

// These return the bytes that they moved.
int64_t read_all(const Vec* from, int64_t bytes, int threads, float* sink) {
  const int64_t length = bytes / (int64_t)sizeof(Vec) / kStreams;
#pragma omp parallel num_threads(threads)
  {
    Vec sum = {};
#pragma omp for
    for (int64_t at = 0; at < length; ++at) {
      sum += (from[at] + from[length + at]) + (from[2 * length + at] + from[3 * length + at]);
    }
    for (int lane = 0; lane < LANES; ++lane) sink[1] += sum[lane];
  }
  return bytes;
}

int64_t scale_all(const Vec* from, Vec* to, int64_t bytes, int threads) {
  // Stores at the same place in a page as the loads that follow would delay those.
  const int64_t shift = 2048 / sizeof(Vec);
  const int64_t length = bytes / (int64_t)sizeof(Vec) - shift;
#pragma omp parallel for num_threads(threads)
  for (int64_t at = 0; at < length; ++at) to[at + shift] = from[at] * 2;
  return 2 * length * (int64_t)sizeof(Vec);
}
