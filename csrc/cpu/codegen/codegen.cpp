// The loop nests. No IR pass runs afterwards, so each value is emitted in the outermost loop that
// it varies in.
#include "cpu/codegen/codegen.h"

#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/raw_ostream.h>

#include <bit>
#include <cstddef>
#include <utility>

#include "codegen/primitives.h"
#include "cpu/codegen/accumulator.h"
#include "cpu/codegen/moved_access.h"
#include "cpu/codegen/scan.h"
#include "cpu/kernel_abi.h"
#include "cpu/machine_code.h"
#include "cpu/schedule.h"

namespace kiln::cpu {
namespace {

using llvm::Value;

enum Loop : uint8_t { Outer, Middle, Inner };

class KernelEmitter {
 public:
  KernelEmitter(const KernelSpec& spec, Isa isa, llvm::Function& function)
      : spec_(spec), schedule_(make_schedule(spec)), builder_(function, isa), function_(function) {}

  void emit() {
    read_arguments();
    InstrIds all = schedule_.row_effects;
    for (const Pass& pass : schedule_.passes) {
      std::ranges::copy(roots_of(spec_, pass), std::back_inserter(all));
    }
    compute(all, kUniform);
    if (spec_.kind == LoopKind::Columns) {
      emit_columns();
    } else if (spec_.kind == LoopKind::Pointwise) {
      loop(Outer, [&] { loop(Middle, [&] { emit_row(); }); });
    } else {
      loop(Outer, [&] { emit_row(); });
    }
    leave();
    builder_.promote_variables();
  }

 private:
  // What is valid at the insertion point. Leaving a loop restores the scope around it.
  struct Scope {
    std::vector<Value*> values;
    std::vector<Value*> starts;  // of each access, at the current iteration of the outer loops
    Value* middle_index = nullptr;
    Position at;
  };

  Value* word(unsigned argument, size_t byte_offset, llvm::Type* type) {
    Value* address =
        builder_.CreatePtrAdd(function_.getArg(argument), builder_.getInt64(byte_offset));
    return builder_.CreateLoad(type, address);
  }
  Value* tile_number(size_t field) { return word(0, field, builder_.getInt64Ty()); }
  Value* tile_pointer(size_t field) { return word(0, field, builder_.getPtrTy()); }
  Value* has_row_lanes() {
    return builder_.CreateIsNotNull(word(0, offsetof(Tile, has_row_lanes), builder_.getInt8Ty()));
  }

  void read_arguments() {
    const size_t count = spec_.accesses.size();
    extents_ = {tile_number(offsetof(Tile, outer)), tile_number(offsetof(Tile, middle)),
                tile_number(offsetof(Tile, inner))};
    for (size_t access = 0; access < count; ++access) {
      scope_.starts.push_back(word(1, access * sizeof(int64_t), builder_.getPtrTy()));
    }
    if (schedule_.slot_count > 0) {
      scratch_ = tile_pointer(offsetof(Tile, scratch));
      slot_bytes_ = tile_number(offsetof(Tile, slot_bytes));
      line_bytes_ = tile_number(offsetof(Tile, line_bytes));
    }
    for (const Instr& instr : spec_.body) {
      if (instr.prim == Prim::Index) lane_steps_[instr.immediate] = lane_steps(instr.immediate);
    }
    scope_.values.resize(spec_.body.size());
    is_stashed_.resize(spec_.body.size());
    failed_ = builder_.variable(builder_.type_of(DType::Bool));
    builder_.CreateStore(llvm::Constant::getNullValue(failed_->getAllocatedType()), failed_);
  }

  // Read where it is used, so that outer strides hold no register across the inner loop.
  Value* stride(Value* strides, size_t access) {
    llvm::Type* type = builder_.getInt64Ty();
    return builder_.CreateLoad(type, builder_.CreateConstGEP1_64(type, strides, access));
  }
  Value* stride(Loop level, size_t access) { return stride(strides_of(level), access); }
  Value* strides_of(size_t row) {
    return builder_.CreateConstGEP1_64(builder_.getInt64Ty(), function_.getArg(2),
                                       row * spec_.accesses.size());
  }
  Value* lane_strides_or(Loop level) {
    if (!schedule_.takes_row_lanes) return strides_of(level);
    return builder_.CreateSelect(has_row_lanes(), strides_of(kLaneStrides), strides_of(level));
  }

  // How far each lane of an index is from the first.
  Value* lane_steps(size_t access) {
    Value* numbers = builder_.lane_numbers(builder_.getInt64Ty());
    if (!schedule_.takes_row_lanes && spec_.accesses[access].inner != InnerStride::Other) {
      return spec_.accesses[access].inner == InnerStride::Unit
                 ? numbers
                 : llvm::Constant::getNullValue(numbers->getType());
    }
    return builder_.CreateMul(numbers, builder_.splat(stride(lane_strides_or(Inner), access)));
  }

  Value* failed_lanes() { return builder_.CreateLoad(failed_->getAllocatedType(), failed_); }

  void leave() {
    builder_.CreateRet(
        builder_.CreateZExt(builder_.CreateOrReduce(failed_lanes()), builder_.getInt32Ty()));
  }

  void loop(Loop level, llvm::function_ref<void()> body) {
    const Scope outside = scope_;
    const bool is_reduced = level >= free_loops(spec_.kind);
    builder_.loop(extents_[level], [&](Value* iteration) {
      for (size_t access = 0; access < scope_.starts.size(); ++access) {
        if (is_reduced && !spec_.accesses[access].spans_reduced) continue;
        scope_.starts[access] =
            builder_.offset(scope_.starts[access], iteration, stride(level, access));
      }
      if (is_reduced && spec_.kind != LoopKind::Columns) scope_.middle_index = iteration;
      body();
    });
    scope_ = outside;
  }

  void inner_loop(const InstrIds& roots, llvm::function_ref<void()> finish) {
    compute(roots, kPerRow | kAlongReduced);
    const Scope outside = scope_;
    builder_.vector_loop(extents_[Inner], [&](const Position& at) {
      scope_.at = at;
      compute(roots, kEverywhere);
      finish();
      scope_ = outside;
    });
  }

  // Emits what `roots` need, as far as it varies only in the `allowed` ways. Stores are left to
  // store(), which runs after all loads.
  void compute(const InstrIds& roots, Variation allowed) {
    const auto is_at_hand = [&](int id) {
      if (scope_.values[id] == nullptr && is_stashed_[id] && allowed == kEverywhere) {
        scope_.values[id] = builder_.CreateAlignedLoad(builder_.type_of(spec_.body[id].dtype),
                                                       stash_address(id), llvm::Align());
      }
      return scope_.values[id] != nullptr || is_stashed_[id];
    };
    for (const int id : needed_by(spec_, roots, is_at_hand)) {
      if ((schedule_.variation[id] & ~allowed) != 0 || writes(spec_.body[id].prim)) continue;
      scope_.values[id] = emit_instr(id);
    }
  }

  Line line_of(const Instr& instr) {
    const InnerStride pattern = spec_.accesses[instr.immediate].inner;
    return {scope_.starts[instr.immediate],
            pattern == InnerStride::Other ? stride(Inner, instr.immediate) : nullptr, pattern,
            instr.dtype};
  }

  // The launcher may substitute a dense copy for a load's or a store's elements.
  Line plain_line_of(const Instr& instr) {
    Line line = line_of(instr);
    if (line.pattern == InnerStride::Broadcast && schedule_.takes_row_lanes) {
      line.is_dense = has_row_lanes();
    } else if (line.pattern == InnerStride::Other && scope_.at.mask == nullptr) {
      line.is_dense = builder_.CreateICmpEQ(line.stride, builder_.getInt64(item_bytes(line.dtype)));
    }
    return line;
  }

  Value* emit_instr(int id) {
    const Instr& instr = spec_.body[id];
    if (is_reduction(instr.prim)) {
      Accumulator column = column_accumulator(id);
      return column.narrow(column.lanes());
    }
    codegen::Operands operands{};
    for (size_t at = 0; at < operands.size() && instr.operands[at] >= 0; ++at) {
      operands[at] = scope_.values[instr.operands[at]];
    }
    switch (instr.prim) {
      case Prim::Load:
        return builder_.load(plain_line_of(instr), scope_.at);
      case Prim::Gather:
        return emit_gather(builder_, moved_line_of(instr, 0), scope_.at, operands[1]);
      case Prim::Index:
        return emit_index(instr);
      case Prim::Param:
        return builder_.splat(word(3, instr.immediate * sizeof(int64_t),
                                   builder_.type_of(instr.dtype)->getElementType()));
      case Prim::ScanSum:
      case Prim::ScanProd:
        return emit_scan(id, operands[0]);
      case Prim::Check:
        return emit_check(operands[0]);
      default:
        const int first = instr.operands[0];
        return emit_primitive(builder_, instr, first < 0 ? instr.dtype : spec_.body[first].dtype,
                              operands);
    }
  }

  // The operands from `first` on say where it is.
  MovedLine moved_line_of(const Instr& instr, size_t first) {
    const bool is_uniform = std::ranges::none_of(
        std::span(instr.operands).subspan(first),
        [&](int id) { return id >= 0 && (schedule_.variation[id] & kAlongInner) != 0; });
    return {line_of(instr), scope_.values[instr.operands[first]], is_uniform};
  }

  Value* emit_index(const Instr& instr) {
    const Line line = line_of(instr);
    Value* first = builder_.CreatePtrToInt(line.start, builder_.getInt64Ty());
    if (line.pattern != InnerStride::Broadcast) {
      Value* index = scope_.at.index;
      if (schedule_.takes_row_lanes) {
        const auto lanes = static_cast<unsigned>(float_lanes(builder_.isa()));
        index = builder_.CreateSelect(has_row_lanes(),
                                      builder_.CreateLShr(index, std::countr_zero(lanes)), index);
      }
      if (line.pattern == InnerStride::Other) index = builder_.CreateMul(index, line.stride);
      first = builder_.CreateAdd(first, index);
    }
    return builder_.CreateAdd(builder_.splat(first), lane_steps_[instr.immediate]);
  }

  RunningValue running_value(int id) {
    if (spec_.kind == LoopKind::Columns) return {builder_, spec_.body[id], stash_address(id)};
    Value*& state = row_scans_[id];
    if (state == nullptr) state = builder_.variable(builder_.type_of(spec_.body[id].dtype));
    return {builder_, spec_.body[id], state};
  }

  Value* emit_scan(int id, Value* value) {
    RunningValue running = running_value(id);
    const auto each = [&] { return running.step_each_lane(value); };
    const auto through = [&] { return running.step_through_lanes(value); };
    if (spec_.kind == LoopKind::Columns) return each();
    return schedule_.takes_row_lanes ? builder_.either(has_row_lanes(), each, through) : through();
  }

  Value* emit_check(Value* condition) {
    Value* fails = builder_.CreateNot(condition);
    if (scope_.at.mask != nullptr) fails = builder_.CreateAnd(fails, scope_.at.mask);
    builder_.CreateStore(builder_.CreateOr(failed_lanes(), fails), failed_);
    return condition;
  }

  void store(const InstrIds& effects) {
    for (const int id : effects) {
      const Instr& instr = spec_.body[id];
      if (!writes(instr.prim)) continue;
      Value* value = scope_.values[instr.operands[0]];
      if (is_scatter(instr.prim)) {
        emit_scatter(builder_, instr.prim, moved_line_of(instr, 1), scope_.at, value);
      } else {
        builder_.store(plain_line_of(instr), scope_.at, value);
      }
    }
  }

  // Scratch lines are padded to whole vectors, so the tail needs no mask here.
  Value* scratch_address(Value* scratch, int slot, DType dtype) {
    Value* address = builder_.offset(scratch, builder_.getInt64(slot), slot_bytes_);
    if (scope_.middle_index != nullptr) {
      address = builder_.offset(address, scope_.middle_index, line_bytes_);
    }
    return builder_.offset(address, scope_.at.index, builder_.getInt64(item_bytes(dtype)));
  }

  Value* stash_address(int id) {
    return scratch_address(scratch_, schedule_.slots[id], spec_.body[id].dtype);
  }

  void stash(const InstrIds& ids) {
    for (const int id : ids)
      builder_.CreateAlignedStore(scope_.values[id], stash_address(id), llvm::Align());
  }

  Accumulator column_accumulator(int id) { return column_accumulator(id, scratch_); }

  Accumulator column_accumulator(int id, Value* scratch) {
    const DType wide = accumulator_dtype(spec_.body[id]);
    return {builder_, spec_.body[id], scratch_address(scratch, schedule_.slots[id], wide),
            scratch_address(scratch, schedule_.slots[id] + 1, wide)};
  }

  Value* reduced_value(int id) { return scope_.values[spec_.body[id].operands[0]]; }

  void emit_row() {
    for (const Pass& pass : schedule_.passes) emit_row_pass(pass);
    compute(schedule_.row_effects, kPerRow);
    store(schedule_.row_effects);
  }

  // A row's second pass hits the cache, so the memory bandwidth is free to prefetch the next row.
  void fetch_ahead(Value* distances) {
    if (scope_.at.mask != nullptr) return;
    for (const Instr& instr : spec_.body) {
      if (instr.prim != Prim::Load && instr.prim != Prim::Store) continue;
      const AccessPattern& access = spec_.accesses[instr.immediate];
      if (access.inner != InnerStride::Unit || !access.spans_reduced) continue;
      Value* here = builder_.offset(scope_.starts[instr.immediate], scope_.at.index,
                                    builder_.getInt64(item_bytes(instr.dtype)));
      builder_.prefetch(builder_.CreatePtrAdd(here, stride(distances, instr.immediate)));
    }
  }

  void emit_row_pass(const Pass& pass) {
    const bool fetches_ahead = spec_.kind == LoopKind::Rows && &pass - schedule_.passes.data() == 1;
    Value* distances = fetches_ahead ? lane_strides_or(Outer) : nullptr;
    std::vector<Accumulator> accumulators;
    for (const int id : pass.reductions) {
      llvm::Type* type = builder_.type_of(accumulator_dtype(spec_.body[id]));
      Value* total = builder_.variable(type);
      accumulators.emplace_back(builder_, spec_.body[id], total, builder_.variable(type)).reset();
    }
    for (const int id : schedule_.scans) running_value(id).reset();
    const InstrIds roots = roots_of(spec_, pass);
    const auto sweep = [&] {
      inner_loop(roots, [&] {
        for (size_t at = 0; at < accumulators.size(); ++at) {
          accumulators[at].add(reduced_value(pass.reductions[at]), scope_.at.mask);
        }
        stash(pass.stashed);
        if (fetches_ahead) fetch_ahead(distances);
        store(pass.effects);
      });
    };
    compute(roots, kPerRow);
    if (spec_.kind == LoopKind::Pointwise) {
      sweep();
    } else {
      loop(Middle, sweep);
    }
    for (const int id : pass.stashed) is_stashed_[id] = true;

    if (spec_.kind == LoopKind::FullReduction) exchange_partials(pass, accumulators);
    for (size_t at = 0; at < accumulators.size(); ++at) {
      scope_.values[pass.reductions[at]] = accumulators[at].narrow(total_of(accumulators[at]));
    }
  }

  Value* total_of(Accumulator& row) {
    if (!schedule_.takes_row_lanes) return row.across_lanes();
    return builder_.either(
        has_row_lanes(), [&] { return row.lanes(); }, [&] { return row.across_lanes(); });
  }

  void exchange_partials(const Pass& pass, std::vector<Accumulator>& accumulators) {
    llvm::Type* word_type = builder_.getInt64Ty();
    Value* out = tile_pointer(offsetof(Tile, partial_out));
    builder_.when(builder_.CreateIsNotNull(out), [&] {
      for (size_t at = 0; at < accumulators.size(); ++at) {
        builder_.CreateStore(builder_.first_lane(accumulators[at].across_lanes()),
                             builder_.CreateConstGEP1_64(word_type, out, at));
      }
      leave();
    });
    Value* partials = tile_pointer(offsetof(Tile, partials));
    Value* first_lane = builder_.CreateIsNull(builder_.lane_numbers(builder_.getInt32Ty()));
    builder_.loop(tile_number(offsetof(Tile, partial_count)), [&](Value* chunk) {
      Value* words = builder_.offset(partials, chunk,
                                     builder_.getInt64(accumulators.size() * sizeof(int64_t)));
      for (size_t at = 0; at < accumulators.size(); ++at) {
        const DType wide = accumulator_dtype(spec_.body[pass.reductions[at]]);
        Value* partial = builder_.CreateLoad(builder_.type_of(wide)->getElementType(),
                                             builder_.CreateConstGEP1_64(word_type, words, at));
        accumulators[at].add_wide(builder_.splat(partial), first_lane);
      }
    });
  }

  void emit_columns() {
    Value* only = tile_number(offsetof(Tile, only_pass));
    const auto as_pass = [&](size_t index, llvm::function_ref<void()> body) {
      const Scope outside = scope_;
      builder_.when(builder_.CreateOr(builder_.CreateIsNeg(only),
                                      builder_.CreateICmpEQ(only, builder_.getInt64(index))),
                    body);
      scope_ = outside;
    };
    for (size_t index = 0; index < schedule_.passes.size(); ++index) {
      as_pass(index, [&] { emit_column_pass(schedule_.passes[index]); });
    }
    if (schedule_.row_effects.empty()) return;
    as_pass(schedule_.passes.size(),
            [&] { inner_loop(schedule_.row_effects, [&] { store(schedule_.row_effects); }); });
  }

  // Streams through whole lines, with one accumulator for each column in scratch memory.
  void emit_column_pass(const Pass& pass) {
    if (!pass.reductions.empty() || !pass.stashed.empty() || !schedule_.scans.empty()) {
      inner_loop(pass.stashed, [&] {
        for (const int id : pass.reductions) column_accumulator(id).reset();
        for (const int id : schedule_.scans) running_value(id).reset();
        stash(pass.stashed);
      });
    }
    for (const int id : pass.stashed) is_stashed_[id] = true;
    const auto finish = [&] {
      for (const int id : pass.reductions) column_accumulator(id).add(reduced_value(id), nullptr);
      store(pass.effects);
    };
    loop(Outer, [&] { loop(Middle, [&] { inner_loop(roots_of(spec_, pass), finish); }); });
    if (pass.reductions.empty()) return;

    Value* shift = tile_number(offsetof(Tile, fold_shift));
    Value* count = builder_.CreateShl(tile_number(offsetof(Tile, partial_count)), shift);
    builder_.loop(count, [&](Value* iteration) {
      Value* call = builder_.CreateLShr(iteration, shift);
      Value* fold = builder_.CreateSub(iteration, builder_.CreateShl(call, shift));
      Value* slots = builder_.CreateMul(builder_.CreateAdd(call, builder_.getInt64(1)),
                                        builder_.getInt64(schedule_.slot_count));
      Value* other = builder_.offset(scratch_, slots, slot_bytes_);
      Value* first = builder_.CreateMul(fold, extents_[Inner]);
      // Scratch lines are padded, so whole vectors will do.
      const auto add_partials = [&](Value* index) {
        scope_.at.index = index;
        for (const int id : pass.reductions) {
          const int64_t bytes = item_bytes(accumulator_dtype(spec_.body[id]));
          Value* line = builder_.offset(other, first, builder_.getInt64(bytes));
          column_accumulator(id).add_wide(column_accumulator(id, line).lanes(), nullptr);
        }
      };
      builder_.loop(extents_[Inner], add_partials, float_lanes(builder_.isa()));
      scope_.at = {};
    });
  }

  const KernelSpec& spec_;
  Schedule schedule_;
  VectorBuilder builder_;
  llvm::Function& function_;
  std::array<Value*, 3> extents_{};
  Value* scratch_ = nullptr;
  Value* slot_bytes_ = nullptr;
  Value* line_bytes_ = nullptr;
  llvm::AllocaInst* failed_ = nullptr;
  llvm::SmallDenseMap<int64_t, Value*> lane_steps_;  // of each index, by its access
  llvm::SmallDenseMap<int, Value*> row_scans_;       // the variable of each
  std::vector<bool> is_stashed_;                     // by a pass that has been emitted
  Scope scope_;
};

}  // namespace

std::string generate_object(const KernelSpec& spec, Isa isa, bool print_ir) {
  llvm::LLVMContext context;
  llvm::Module module(kKernelSymbol, context);
  llvm::Type* pointer = llvm::PointerType::getUnqual(context);
  auto* type = llvm::FunctionType::get(llvm::Type::getInt32Ty(context),
                                       {pointer, pointer, pointer, pointer}, false);
  auto* function =
      llvm::Function::Create(type, llvm::Function::ExternalLinkage, kKernelSymbol, module);
  for (llvm::Argument& argument : function->args()) argument.addAttr(llvm::Attribute::NoAlias);
  KernelEmitter(spec, isa, *function).emit();

  if (print_ir) llvm::errs() << *function;
  // LLVM's code generator would abort the process on invalid IR.
  std::string problem;
  llvm::raw_string_ostream problems(problem);
  TORCH_INTERNAL_ASSERT(!llvm::verifyFunction(*function, &problems), problem, describe(spec));
  return compile_to_object(module, isa);
}

}  // namespace kiln::cpu
