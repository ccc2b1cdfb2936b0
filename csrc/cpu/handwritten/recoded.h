// A call whose bfloat16, float16 or 8-bit arrays are replaced by arrays of 32-bit words, so that
// the float32 code can run it.
#pragma once

#include <c10/core/Allocator.h>

#include <vector>

#include "cpu/handwritten/kernels.h"

namespace kiln::cpu {

class Recoded {
 public:
  Recoded(const HandwrittenCall& original, Word word);
  Recoded(const Recoded&) = delete;
  Recoded& operator=(const Recoded&) = delete;

  const HandwrittenCall& call() const { return call_; }

  // Sets an array's sizes and strides in words. Each word packs neighbours along `dim`.
  void lay_out(size_t array, size_t dim);
  // Gives it its memory, and its values if it is read. A second call does nothing.
  void fill(size_t array);
  void convert(size_t array, size_t dim = 0) {
    lay_out(array, dim);
    fill(array);
  }
  // Rounds a result into the original array.
  void write_back(size_t array) const;

 private:
  struct Conversion {
    size_t dim = 0;
    bool is_needed = false;
    c10::DataPtr memory;
  };

  const HandwrittenCall& original_;
  Word word_;
  Handwritten handwritten_;
  c10::SmallVector<int64_t, 32> addresses_;
  HandwrittenCall call_;
  std::vector<Conversion> conversions_;
};

// Runs a hand-written kernel on its first two arrays, widened to floats.
bool run_on_floats(const HandwrittenCall& call, bool (*handwritten)(const HandwrittenCall&));

}  // namespace kiln::cpu
