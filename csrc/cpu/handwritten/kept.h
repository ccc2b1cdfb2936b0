// Data that hand-written kernels derive from a weight alone, cached from one run to the next.
#pragma once

#include "cpu/handwritten/blocked_matmul.h"
#include "graph/packed.h"

namespace kiln::cpu {

class Kept {
 public:
  enum class Form : uint8_t { Panels, WinogradTaps, HasZero };

  Kept() = default;
  // `fill` must depend only on the array, the form and the details. This stays empty unless the
  // array is a weight that has been read several times, and never written in between.
  Kept(const HandwrittenCall& call, size_t array, Form form, IntArrayRef details, int64_t floats,
       c10::function_ref<void(float*)> fill);

  explicit operator bool() const { return copy_ != nullptr; }
  float* data() const { return static_cast<float*>(copy_->get()); }

 private:
  packed::Copy copy_;
};

// A whole right operand, prepacked. Each panel spans all of K.
class KeptPanels {
 public:
  KeptPanels() = default;
  // `prepare` is called before `operands` is asked for any block.
  KeptPanels(const HandwrittenCall& call, size_t array, const MatmulOperands& operands,
             c10::function_ref<void()> prepare = {});

  explicit operator bool() const { return static_cast<bool>(kept_); }
  Panels at(int64_t batch, int64_t k, int64_t column) const {
    return {kept_.data() + offset_of(batch, k, column), panel_, k_ * panel_};
  }

 private:
  int64_t offset_of(int64_t batch, int64_t k, int64_t column) const {
    return (batch * width_ + column * floats_) * k_ + k * panel_;
  }

  int64_t floats_ = 1;  // of a word
  int64_t panel_ = 0;
  int64_t k_ = 0;
  int64_t width_ = 0;  // in floats
  Kept kept_;
};

}  // namespace kiln::cpu
