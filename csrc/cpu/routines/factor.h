// One factor of a product of matrices, in whatever type it is stored, and its blocks as words.
#pragma once

#include <optional>

#include "cpu/routines/blocked_product.h"

namespace kiln::cpu {

// Its lines are the rows of a left factor, or the columns of a right one.
class Factor {
 public:
  static Factor left_of(const RoutineCall& call);
  static Factor right_of(const RoutineCall& call);

  // Such a factor is always on the right.
  bool has_scales() const { return kind_ != Routine::Kind::Matrices; }
  bool has_nibbles() const { return kind_ == Routine::Kind::ScaledNibbles; }
  bool has_dense_depth() const { return matrix_.column_stride == 1; }
  bool has_dense_lines() const { return matrix_.row_stride == 1; }
  Element element() const { return matrix_.element; }
  // A row for each line.
  TypedMatrix matrix(int64_t batch) const { return moved(matrix_, batch * batch_stride_); }
  // The same, if it consists of such words already.
  std::optional<Matrix> words(int64_t batch, Word word) const;

  ScaledBytes bytes_from(int64_t line) const;
  // The block that has this line.
  ScaledNibbles nibbles_at(int64_t line) const;

  // `depth` counts words. The memory is as Factors gets it.
  Strips strips(int64_t batch, Word word, Range lines, Range depth, float* memory) const;
  Panels panels(int64_t batch, Word word, Range lines, Range depth, float* memory) const;

 private:
  Factor(const RoutineCall& call, Routine::Kind kind, size_t array, const TypedMatrix& matrix);

  // In elements.
  Range steps_of(Range depth, Word word) const;
  // Each fills the columns of one panel.
  void fill_by_lines(int64_t batch, Word word, int64_t line, Range steps, const Block& panel) const;
  void fill_from_nibbles(Word word, int64_t line, Range steps, const Block& panel) const;

  const RoutineCall* call_;
  Routine::Kind kind_;
  TypedMatrix matrix_;
  int64_t batch_stride_;
  int64_t depth_;
};

}  // namespace kiln::cpu
