// Matmuls with so few rows that the other operand is read once, and never packed.
#pragma once

#include "cpu/handwritten/matmul_operand.h"

namespace kiln::cpu {

class ThinMatmul {
 public:
  enum class Method : uint8_t {
    Dots,     // the right operand is contiguous along K
    Streams,  // its lines are contiguous
  };

  // The sizes count elements.
  ThinMatmul(const HandwrittenCall& call, const MatmulOperands::Sizes& sizes,
             const MatmulOperand& left, const MatmulOperand& right, Method method)
      : call_(call),
        loops_(call.loops),
        sizes_(sizes),
        left_(left),
        right_(right),
        method_(method),
        word_(call.word() == Word::Double ? Word::Double : Word::Float) {}

  // Returns false if a Check failed.
  bool run() const;

 private:
  // A range of K, for some columns.
  struct Part {
    int64_t batch;
    int64_t column;
    Range k;
    Matrix left;
    Block sums;
    float* spare;
  };

  int64_t longest_run() const;
  Matrix left_floats(int64_t batch, Range k, float* memory) const;
  void run_task(int64_t batch, Range columns, Epilogue& epilogue) const;
  void sum(const Part& part) const;
  void sum_word_streams(const Part& part, const Matrix& right) const;
  void sum_scaled_bytes(const Part& part) const;
  void sum_nibbles(const Part& part) const;

  const HandwrittenCall& call_;
  const VectorLoops& loops_;
  const MatmulOperands::Sizes& sizes_;
  const MatmulOperand& left_;
  const MatmulOperand& right_;
  Method method_;
  Word word_;  // smaller dtypes are widened
};

}  // namespace kiln::cpu
