// The ABI between the launcher and generated code.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kiln::cpu {

// The part of the three loops that one call runs.
struct Tile {
  int64_t outer = 1;
  int64_t middle = 1;
  int64_t inner = 1;

  // The calling thread's own memory, in slots that hold a line for each iteration of the middle
  // loop.
  std::byte* scratch = nullptr;
  int64_t slot_bytes = 0;
  int64_t line_bytes = 0;

  // A full reduction that threads share. With `partial_out`, a call leaves one word for each
  // reduction there and stops. The last call folds in `partials` and stores the results.
  int64_t* partial_out = nullptr;
  const int64_t* partials = nullptr;
  int64_t partial_count = 0;

  // Column reductions whose rows threads share go a pass at a time; the one after the last stores
  // the columns' results. A pass also folds in the accumulators of `partial_count` other calls,
  // whose scratch memory follows this one's.
  int64_t only_pass = -1;
  // Each line of those calls held 2^fold_shift of this one's, side by side.
  int64_t fold_shift = 0;

  // Each lane has a row of its own, so nothing is reduced across lanes, an access that is invariant
  // along the inner loop has a whole vector, and that loop takes a vector for each element.
  bool has_row_lanes = false;
};

// `strides` has the outer, middle and inner loop's stride for every access, loop by loop. With
// row lanes a fourth follows: an index's from lane to lane, and for another access the distance to
// what is worth prefetching.
// Returns nonzero if a check failed.
using KernelEntry = int32_t (*)(const Tile* tile, const int64_t* addresses, const int64_t* strides,
                                const int64_t* params);

inline constexpr size_t kLaneStrides = 3;
inline constexpr size_t kStrideRows = 4;

inline constexpr const char* kKernelSymbol = "kiln_kernel";
inline constexpr int64_t kMaxLanes = 16;

}  // namespace kiln::cpu
