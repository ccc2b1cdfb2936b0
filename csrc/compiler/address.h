#pragma once

#include <cstdint>

namespace kiln {

// Where a step finds the first element of a view.
struct Address {
  int32_t buffer = -1;  // none for an Index or a Matmul, and for an absent array
  int32_t operand = -1;
  int64_t extra_bytes = 0;  // of an Index: its first value
  bool is_written = false;

  bool operator==(const Address&) const = default;
};

}  // namespace kiln
