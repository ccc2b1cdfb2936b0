#include "cpu/codegen/moved_access.h"

#include "codegen/primitives.h"

namespace kiln::cpu {
namespace {

using llvm::Value;

Line moved_by(VectorBuilder& builder, Line line, Value* elements) {
  line.start = builder.offset(line.start, elements, builder.getInt64(item_bytes(line.dtype)));
  return line;
}

Value* only_wanted(VectorBuilder& builder, Value* elements, Value* is_wanted) {
  return builder.CreateSelect(is_wanted, elements,
                              llvm::Constant::getNullValue(elements->getType()));
}

// Most vectors are contiguous in memory, forwards or backwards. The others, at an edge, take a
// small loop.
Value* gather_neighbours(VectorBuilder& builder, const MovedLine& moved, const Position& at,
                         Value* is_wanted) {
  const int64_t lanes = float_lanes(builder.isa());
  Value* first = builder.first_lane(moved.elements);
  Value* distances = builder.CreateSub(moved.elements, builder.splat(first));
  Value* steps = builder.lane_numbers(builder.getInt64Ty());
  Value* active = at.mask == nullptr ? is_wanted : builder.CreateAnd(is_wanted, at.mask);
  Line dense = moved.line;
  dense.pattern = InnerStride::Unit;
  Position whole{.index = builder.getInt64(0)};
  const auto all_at = [&](Value* wanted_distances) {
    return builder.CreateAndReduce(
        builder.CreateAnd(builder.CreateICmpEQ(distances, wanted_distances), active));
  };

  const auto lane_by_lane = [&] {
    const Position each{at.index, at.count == nullptr ? builder.getInt64(lanes) : at.count, active};
    return builder.load(moved.line, each, only_wanted(builder, moved.elements, is_wanted));
  };
  const auto backwards = [&] {
    Value* last = builder.CreateSub(first, builder.getInt64(lanes - 1));
    return builder.CreateVectorReverse(builder.load(moved_by(builder, dense, last), whole));
  };
  const auto otherwise = [&] {
    return at.mask != nullptr
               ? lane_by_lane()
               : builder.either(all_at(builder.CreateNeg(steps)), backwards, lane_by_lane);
  };
  if (!has_masked_access(builder.isa(), static_cast<int>(item_bytes(dense.dtype)))) {
    const auto forwards = [&] { return builder.load(moved_by(builder, dense, first), whole); };
    return builder.either(all_at(steps), forwards, otherwise);
  }
  Value* strays = builder.CreateAnd(builder.CreateICmpNE(distances, steps), active);
  const auto forwards = [&] {
    return builder.load(moved_by(builder, dense, first), {.index = whole.index, .mask = active});
  };
  return builder.either(builder.CreateNot(builder.CreateOrReduce(strays)), forwards, otherwise);
}

void combine_into(VectorBuilder& builder, Prim prim, const Line& line, const Position& at,
                  Value* value) {
  if (prim != Prim::Scatter)
    value = emit_combination(builder, prim, line.dtype, builder.load(line, at), value);
  builder.store(line, at, value);
}

}  // namespace

Value* emit_gather(VectorBuilder& builder, MovedLine moved, const Position& at, Value* is_wanted) {
  if (is_wanted != nullptr) {
    if (!moved.is_uniform && moved.line.pattern == InnerStride::Broadcast)
      return gather_neighbours(builder, moved, at, is_wanted);
    moved.elements = only_wanted(builder, moved.elements, is_wanted);
  }
  if (!moved.is_uniform) return builder.load(moved.line, at, moved.elements);
  return builder.load(moved_by(builder, moved.line, builder.first_lane(moved.elements)), at);
}

void emit_scatter(VectorBuilder& builder, Prim prim, const MovedLine& moved, const Position& at,
                  Value* value) {
  if (moved.is_uniform && moved.line.pattern != InnerStride::Broadcast) {
    combine_into(builder, prim, moved_by(builder, moved.line, builder.first_lane(moved.elements)),
                 at, value);
    return;
  }
  // Two lanes may write the same element, so they are stored one at a time.
  Value* count = at.count == nullptr ? builder.getInt64(float_lanes(builder.isa())) : at.count;
  const auto stage = [&](Value* vector) {
    Value* staging = builder.variable(vector->getType());
    builder.CreateStore(vector, staging);
    return staging;
  };
  const DType dtype = moved.line.dtype;
  Value* offsets = stage(moved.elements);
  Value* values = builder.variable(builder.type_of(DType::Long));
  const Position whole{.index = builder.getInt64(0)};
  builder.store({.start = values, .dtype = dtype}, whole, value);
  builder.loop(count, [&](Value* lane) {
    Value* elements = builder.CreateLoad(builder.getInt64Ty(),
                                         builder.CreateGEP(builder.getInt64Ty(), offsets, lane));
    const Line target{.start = builder.lane_address(moved.line, at, lane),
                      .pattern = InnerStride::Broadcast,
                      .dtype = dtype};
    const Line staged{.start = values, .pattern = InnerStride::Broadcast, .dtype = dtype};
    combine_into(builder, prim, moved_by(builder, target, elements), whole,
                 builder.load(moved_by(builder, staged, lane), whole));
  });
}

}  // namespace kiln::cpu
