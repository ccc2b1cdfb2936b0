// One operand of a matmul, in whatever dtype it is stored, and its blocks as words.
#pragma once

#include <optional>

#include "cpu/handwritten/blocked_matmul.h"

namespace kiln::cpu {

// Its lines are the rows of a left operand, or the columns of a right one.
class MatmulOperand {
 public:
  static MatmulOperand left_of(const HandwrittenCall& call);
  static MatmulOperand right_of(const HandwrittenCall& call);

  // Such an operand is always on the right.
  bool has_scales() const { return kind_ != Handwritten::Kind::Matrices; }
  bool has_nibbles() const { return kind_ == Handwritten::Kind::ScaledNibbles; }
  bool has_dense_k() const { return matrix_.column_stride == 1; }
  bool has_dense_lines() const { return matrix_.row_stride == 1; }
  Element element() const { return matrix_.element; }
  // A row for each line.
  TypedMatrix matrix(int64_t batch) const { return moved(matrix_, batch * batch_stride_); }
  // The same, if it consists of such words already.
  std::optional<Matrix> words(int64_t batch, Word word) const;

  ScaledBytes bytes_from(int64_t line) const;
  // The block that has this line.
  ScaledNibbles nibbles_at(int64_t line) const;

  // `k` counts words. `memory` is as in MatmulOperands.
  Strips strips(int64_t batch, Word word, Range lines, Range k, float* memory) const;
  Panels panels(int64_t batch, Word word, Range lines, Range k, float* memory) const;

 private:
  MatmulOperand(const HandwrittenCall& call, Handwritten::Kind kind, size_t array,
                const TypedMatrix& matrix);

  // In elements.
  Range steps_of(Range k, Word word) const;
  // Each fills the columns of one panel.
  void fill_by_lines(int64_t batch, Word word, int64_t line, Range steps, const Block& panel) const;
  void fill_from_nibbles(Word word, int64_t line, Range steps, const Block& panel) const;

  const HandwrittenCall* call_;
  Handwritten::Kind kind_;
  TypedMatrix matrix_;
  int64_t batch_stride_;
  int64_t k_;
};

}  // namespace kiln::cpu
