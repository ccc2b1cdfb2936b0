// Hand-written kernels: work that is not a loop nest over primitives, and that each target
// implements in its own way.
#pragma once

#include <array>
#include <vector>

#include "compiler/address.h"
#include "compiler/sampling.h"
#include "graph/graph.h"

namespace kiln {

// A view that a hand-written kernel accesses at arbitrary positions.
struct Array {
  Address address;
  Dims sizes;
  Dims strides;
  DType dtype = DType::Undefined;
  // A node that casts it to the kernel's dtype. The kernel applies that cast as it reads.
  int32_t cast_node = -1;

  explicit operator bool() const { return address.buffer >= 0; }
  bool operator==(const Array&) const = default;
};

// Position p of a result sees the image at p * stride + origin + tap * dilation, for each tap below
// `taps`, and zero outside the image. Each has a number for the height and one for the width.
struct Window {
  using Pair = std::array<int64_t, 2>;

  Pair positions{};
  Pair taps{};
  Pair stride{};
  Pair origin{};
  Pair dilation{};

  bool operator==(const Window&) const = default;
};

struct Handwritten {
  enum class Kind : uint8_t {
    // The matmuls. Each result element goes to Prim::Matmul in the epilogue, which stores it.
    // (left [batch, rows, K], right [batch, K, columns])
    Matrices,
    // (left [groups?, rows, K], right [groups?, K, columns], int32 ends [groups]). The ends split
    // the rows or the columns of the operand that has no groups, or K if neither has.
    GroupedMatrices,
    // (left [1, rows, K], int8 [columns, K], scales [columns, groups], int8 zeros as those)
    ScaledBytes,
    // (left [1, rows, K], int4 in ATen's blocks [columns, K / 2],
    // scales and zeros [groups, columns, 2])
    ScaledNibbles,
    // (image [n, groups * c, h, w], filter [o, c, taps..., groups, phases...]), with rows
    // (groups, n, positions...) and columns (phases..., o)
    Convolution,
    // (image [n, groups * c, h, w], grad [n, groups * o, positions...]), with rows (groups, o) and
    // columns (c / channel_run, taps..., channel_run)
    FilterGradient,
    // As a Convolution with one phase, with rows (n, positions...) and columns (groups, o)
    Narrow,
    // As a FilterGradient, with columns (c, taps...)
    NarrowGradient,
    // (image [n, c, h, w], filter [c, 1, taps..., 1, 1, 1]), with rows (n, positions...) and
    // columns (c)
    Depthwise,
    // (image [n, c, h, w], grad [n, c, positions...]), with rows (taps...) and columns (c)
    DepthwiseGradient,

    // (from) -> (to), both dense [images, height, width, length]. The parameters are a double for
    // each axis: an upsampling's scale, or what an average divides by in all, or 0.
    Resample,
    ResampleBackward,
    // As those, with the int64 row-major place of each maximum in its image as a third array.
    Maxima,
    MaximaBackward,
    // (query, key, value, mask?, seed?) -> (output, logsumexp), with parameters (dropout, scale?).
    // The seed's 64 bits are the dropout's stream, and the scores' row-major index its counter.
    Attention,
    // (query, key, value, mask?, seed?, output, logsumexp, grad) -> the gradients of the first
    // three
    AttentionBackward,
    // The arrays that compiler/cell.h lists, with a parameter for the Cell.
    Recurrence,
    RecurrenceBackward,
    // (rows [..., width], int64 indices [...]) -> sums [any, width], with a parameter for the index
    // that is skipped. Out-of-range indices are skipped too.
    SumRows,
  };

  Kind kind = Kind::Matrices;
  // The operands' dtype. Accumulators are float, unless this is Int or Double.
  DType dtype = DType::Float;
  std::vector<Array> arrays;
  int64_t columns = 0;  // of a matmul
  Window window;
  int64_t groups = 1;
  int64_t channel_run = 0;
  bool is_causal = false;
  Sampling sampling = Sampling::Window;

  static bool is_matmul_kind(Kind kind) { return kind <= Kind::DepthwiseGradient; }
  bool is_matmul() const { return is_matmul_kind(kind); }
  // A matmul must not allocate: an optimizer's update fuses into it, and would need an undo copy.
  bool may_allocate() const { return kind > Kind::ScaledNibbles && kind != Kind::SumRows; }
  bool operator==(const Handwritten&) const = default;
};

}  // namespace kiln
