#include "cuda/group_reduction.h"

#include <llvm/IR/Module.h>

#include "codegen/primitives.h"
#include "compiler/sweeps.h"
#include "cuda/kernel_abi.h"

namespace kiln::cuda {
namespace {

using llvm::Value;

constexpr unsigned kSharedSpace = 3;

// A kernel's reductions of one size use it in turn.
Value* shared_memory(llvm::Module& module, int64_t bytes) {
  const std::string name = "exchange_" + std::to_string(bytes);
  if (llvm::GlobalVariable* known = module.getNamedGlobal(name)) return known;
  auto* type = llvm::ArrayType::get(llvm::Type::getInt8Ty(module.getContext()), bytes);
  auto* memory = new llvm::GlobalVariable(
      module, type, /*isConstant=*/false, llvm::GlobalValue::InternalLinkage,
      llvm::UndefValue::get(type), name, nullptr, llvm::GlobalValue::NotThreadLocal, kSharedSpace);
  memory->setAlignment(llvm::Align(sizeof(int64_t)));
  return memory;
}

}  // namespace

GroupReduction::GroupReduction(ThreadBuilder& builder, const Instr& instr, int64_t lanes,
                               int64_t index)
    : builder_(builder), instr_(instr), wide_(accumulator_dtype(instr)), index_(index) {
  for (int64_t lane = 0; lane < lanes; ++lane) {
    totals_.push_back(builder.variable(builder.type_of(wide_)));
    builder.CreateStore(emit_identity(builder, instr.prim, wide_), totals_.back());
  }
}

Value* GroupReduction::read(size_t lane) {
  return builder_.CreateLoad(builder_.type_of(wide_), totals_[lane]);
}

Value* GroupReduction::combine(Value* left, Value* right) {
  return emit_combination(builder_, instr_.prim, wide_, left, right);
}

void GroupReduction::accumulate(size_t lane, Value* value) {
  builder_.CreateStore(combine(read(lane), value), totals_[lane]);
}

void GroupReduction::add(const Values& values, const Values& masks) {
  const bool joins_lanes = totals_.size() == 1;
  for (size_t lane = 0; lane < values.size(); ++lane) {
    Value* value = emit_cast(builder_, values[lane], instr_.dtype, wide_);
    if (joins_lanes && masks[lane] != nullptr)
      value =
          builder_.CreateSelect(masks[lane], value, emit_identity(builder_, instr_.prim, wide_));
    accumulate(joins_lanes ? 0 : lane, value);
  }
}

void GroupReduction::combine_group() {
  Value* shift = builder_.field(offsetof(Header, member_shift));
  Value* end_bit = builder_.CreateAdd(shift, builder_.field(offsetof(Header, member_bits)));
  Value* one = builder_.getInt64(1);
  Value* warp_bits = builder_.getInt64(llvm::Log2_64(kWarpThreads));
  builder_.loop(shift, builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smin, end_bit, warp_bits),
                one, [&](Value* bit) {
                  for (size_t lane = 0; lane < totals_.size(); ++lane)
                    accumulate(lane, builder_.exchange(read(lane), builder_.CreateShl(one, bit)));
                });
  Value* first_bit = builder_.CreateBinaryIntrinsic(llvm::Intrinsic::smax, shift, warp_bits);
  builder_.when(builder_.CreateICmpSGT(end_bit, first_bit), [&] {
    combine_warps(builder_.CreateShl(one, first_bit), builder_.CreateShl(one, end_bit));
  });
}

// The warps' totals are `step` threads apart, in an aligned run of `end` threads.
void GroupReduction::combine_warps(Value* step, Value* end) {
  llvm::Type* element = builder_.type_of(wide_)->getElementType();
  Value* memory = shared_memory(*builder_.GetInsertBlock()->getModule(),
                                std::ssize(totals_) * kMaxBlockThreads * item_bytes(wide_));
  const auto place = [&](size_t lane, Value* thread) {
    return builder_.CreateGEP(
        element, memory, builder_.CreateAdd(thread, builder_.getInt64(lane * kMaxBlockThreads)));
  };
  Value* thread = builder_.thread_index();
  for (size_t lane = 0; lane < totals_.size(); ++lane) {
    builder_.CreateStore(builder_.first_lane(read(lane)), place(lane, thread));
    builder_.CreateStore(emit_identity(builder_, instr_.prim, wide_), totals_[lane]);
  }
  builder_.barrier();
  Value* base = builder_.CreateAnd(thread, builder_.CreateNot(builder_.CreateSub(end, step)));
  builder_.loop(base, builder_.CreateAdd(base, end), step, [&](Value* other) {
    for (size_t lane = 0; lane < totals_.size(); ++lane)
      accumulate(lane, builder_.splat(builder_.CreateLoad(element, place(lane, other))));
  });
  builder_.barrier();
}

Value* GroupReduction::partial_address(const Member& member, Value* split, size_t lane) {
  const auto inside = [&](Value* outer, Value* count, Value* index) {
    return builder_.CreateAdd(builder_.CreateMul(outer, count), index);
  };
  Value* word = inside(builder_.getInt64(index_), builder_.field(offsetof(Header, splits)), split);
  word = inside(word, builder_.field(offsetof(Header, slots)), member.slot);
  word = inside(word, builder_.getInt64(totals_.size()), builder_.getInt64(lane));
  return inside(word, builder_.getInt64(sizeof(int64_t)),
                builder_.field(offsetof(Header, partials)));
}

void GroupReduction::write_partials(const Member& member) {
  for (size_t lane = 0; lane < totals_.size(); ++lane)
    builder_.store(read(lane), partial_address(member, builder_.split_index(), lane));
}

void GroupReduction::add_partials(const Member& member) {
  builder_.loop(member.number, builder_.field(offsetof(Header, splits)), member.group_size,
                [&](Value* split) {
                  for (size_t lane = 0; lane < totals_.size(); ++lane)
                    accumulate(lane, builder_.load(wide_, partial_address(member, split, lane)));
                });
}

Values GroupReduction::results() {
  Values results;
  for (size_t lane = 0; lane < totals_.size(); ++lane)
    results.push_back(emit_cast(builder_, read(lane), wide_, instr_.dtype));
  return results;
}

}  // namespace kiln::cuda
