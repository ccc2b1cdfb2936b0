// The loop nests, as one thread runs them. cuda/kernel_abi.h describes how threads divide the work.
#include "cuda/codegen.h"

#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/Support/raw_ostream.h>

#include <utility>

#include "codegen/primitives.h"
#include "compiler/sweeps.h"
#include "cuda/group_reduction.h"
#include "cuda/kernel_abi.h"
#include "cuda/ptx.h"

namespace kiln::cuda {
namespace {

using llvm::Value;

class KernelEmitter {
 public:
  KernelEmitter(const KernelSpec& spec, llvm::Function& function)
      : spec_(spec),
        sweeps_(find_sweeps(spec)),
        layout_(spec),
        lanes_(lanes_of(spec)),
        builder_(function) {}

  void emit() {
    scope_.values.resize(spec_.body.size());
    leave_if_cancelled();
    locate();
    if (spec_.kind == LoopKind::Pointwise) {
      emit_pointwise();
    } else {
      for (size_t index = 0; index < sweeps_.passes.size(); ++index) emit_pass(index);
      emit_row_effects();
    }
    builder_.CreateRetVoid();
    builder_.promote_variables();
  }

 private:
  // What is valid at the insertion point. Leaving a branch or a loop restores the scope around it.
  struct Scope {
    std::vector<Values> values;  // with one lane, if they do not vary along the inner loop
    Values starts;               // of each access's line
    // For each lane: its position in the line, and whether it has one. A lane that has none repeats
    // the first, so that it can load and check.
    Values columns;
    Values masks;
  };

  Value* field(size_t byte_offset) { return builder_.field(byte_offset); }
  Value* stride(size_t row, size_t access) { return builder_.word(layout_.stride(row, access)); }
  Value* moved(Value* start, Value* steps, Value* stride) {
    return builder_.CreateAdd(start, builder_.CreateMul(steps, stride));
  }
  void leave_if(Value* condition) {
    builder_.when(condition, [&] { builder_.CreateRetVoid(); });
  }
  void scoped(llvm::function_ref<void()> body) {
    const Scope outside = scope_;
    body();
    scope_ = outside;
  }

  // Its own failure does not stop a launch, so that all threads of a block reach the barriers.
  void leave_if_cancelled() {
    Value* failed =
        builder_.first_lane(builder_.load(DType::Long, field(offsetof(Header, failure))));
    leave_if(builder_.CreateAnd(builder_.CreateIsNotNull(failed),
                                builder_.CreateICmpNE(failed, field(offsetof(Header, ticket)))));
  }

  Value* bits_of_thread(size_t shift, size_t bits) {
    Value* count = builder_.CreateShl(builder_.getInt64(1), field(bits));
    return builder_.CreateAnd(builder_.CreateLShr(builder_.thread_index(), field(shift)),
                              builder_.CreateSub(count, builder_.getInt64(1)));
  }

  // A thread past the last slot takes the first, and stores nothing.
  void locate() {
    Value* slot = builder_.CreateAdd(
        builder_.CreateShl(builder_.block_index(), field(offsetof(Header, slot_bits))),
        bits_of_thread(offsetof(Header, slot_shift), offsetof(Header, slot_bits)));
    has_slot_ = builder_.CreateICmpSLT(slot, field(offsetof(Header, slots)));
    if (spec_.kind == LoopKind::Pointwise) {
      leave_if(builder_.CreateNot(has_slot_));
      has_slot_ = builder_.getTrue();
    } else {
      slot = builder_.CreateSelect(has_slot_, slot, builder_.getInt64(0));
    }
    member_ = {slot, bits_of_thread(offsetof(Header, member_shift), offsetof(Header, member_bits)),
               builder_.CreateShl(builder_.getInt64(1), field(offsetof(Header, member_bits)))};
    scope_.starts = walk_free_loops(slot);
    Value* vector = scope_.starts.pop_back_val();
    if (!reduces_inner_loop(spec_.kind)) enter_vector(vector);
  }

  // Each access's address, and then the vector's number.
  Values walk_free_loops(Value* slot) {
    llvm::Type* type = builder_.getInt64Ty();
    const auto variable = [&](Value* first) {
      Value* place = builder_.variable(type);
      builder_.CreateStore(first, place);
      return place;
    };
    Value* rest = variable(slot);
    Values sums;
    for (size_t access = 0; access < layout_.accesses; ++access)
      sums.push_back(variable(builder_.word(ArgumentLayout::address(access))));
    sums.push_back(variable(builder_.getInt64(0)));

    builder_.loop(field(offsetof(Header, free_loop_count)), [&](Value* loop) {
      const auto word_at = [&](size_t first, size_t step) {
        return moved(builder_.getInt64(first), loop, builder_.getInt64(step));
      };
      const auto [quotient, position] = builder_.divide(
          builder_.CreateLoad(type, rest), word_at(offsetof(Header, free_loops) / sizeof(int64_t),
                                                   sizeof(Divisor) / sizeof(int64_t)));
      builder_.CreateStore(quotient, rest);
      for (size_t at = 0; at < sums.size(); ++at) {
        Value* step = builder_.word(word_at(layout_.stride(0, at), layout_.row_words()));
        builder_.CreateStore(moved(builder_.CreateLoad(type, sums[at]), position, step), sums[at]);
      }
    });
    for (Value*& sum : sums) sum = builder_.CreateLoad(type, sum);
    return sums;
  }

  void enter_vector(Value* vector) {
    Value* first = builder_.CreateMul(vector, field(offsetof(Header, vector_step)));
    scope_.columns = {first};
    scope_.masks = {nullptr};
    for (int64_t lane = 1; lane < lanes_; ++lane) {
      Value* column = moved(first, builder_.getInt64(lane), field(offsetof(Header, lane_step)));
      scope_.masks.push_back(builder_.CreateICmpSLT(column, field(offsetof(Header, inner))));
      scope_.columns.push_back(builder_.CreateSelect(scope_.masks.back(), column, first));
    }
  }

  // This thread's share of the reduced loops.
  void for_each_step(llvm::function_ref<void()> body) {
    Value* share = field(offsetof(Header, steps_per_split));
    Value* first = builder_.CreateMul(builder_.split_index(), share);
    Value* end = builder_.CreateBinaryIntrinsic(
        llvm::Intrinsic::smin, builder_.CreateAdd(first, share), field(offsetof(Header, steps)));
    builder_.loop(builder_.CreateAdd(first, member_.number),
                  builder_.CreateSelect(has_slot_, end, builder_.getInt64(0)), member_.group_size,
                  [&](Value* step) {
                    scoped([&] {
                      enter_step(step);
                      body();
                    });
                  });
  }

  void enter_step(Value* step) {
    const auto [major, minor] =
        builder_.divide(step, builder_.getInt64(offsetof(Header, minor) / sizeof(int64_t)));
    for (size_t access = 0; access < layout_.accesses; ++access) {
      if (spec_.kind != LoopKind::Pointwise && !spec_.accesses[access].spans_reduced) continue;
      Value*& start = scope_.starts[access];
      start = moved(start, major, stride(ArgumentLayout::kMajorRow, access));
      if (spec_.kind == LoopKind::Columns)
        start = moved(start, minor, stride(ArgumentLayout::kMinorRow, access));
    }
    if (reduces_inner_loop(spec_.kind)) enter_vector(minor);
  }

  int64_t lane_count(int id) const {
    return (sweeps_.variation[id] & kAlongInner) != 0 ? lanes_ : 1;
  }

  Value* lane_of(int id, int64_t lane) {
    const Values& values = scope_.values[id];
    return values[values.size() == 1 ? 0 : lane];
  }

  // For an Index, this is its value.
  Value* address_of(const Instr& instr, int64_t lane) {
    Value* start = scope_.starts[instr.immediate];
    const InnerStride pattern = spec_.accesses[instr.immediate].inner;
    if (pattern == InnerStride::Broadcast) return start;
    const int64_t unit = instr.prim == Prim::Index ? 1 : item_bytes(instr.dtype);
    return moved(start, scope_.columns[lane],
                 pattern == InnerStride::Unit ? builder_.getInt64(unit)
                                              : stride(ArgumentLayout::kInnerRow, instr.immediate));
  }

  Value* displaced_address(const Instr& instr, int64_t lane, Value* elements) {
    return moved(address_of(instr, lane), builder_.first_lane(elements),
                 builder_.getInt64(item_bytes(instr.dtype)));
  }

  Value* as_loaded(const Instr& instr, Value* stored) {
    return instr.dtype == DType::Bool ? builder_.CreateIsNotNull(stored) : stored;
  }

  Value* as_stored(const Instr& instr, int64_t lane) {
    Value* value = lane_of(instr.operands[0], lane);
    return instr.dtype == DType::Bool
               ? builder_.CreateZExt(value, builder_.stored_type(instr.dtype))
               : value;
  }

  void by_alignment(llvm::function_ref<void()> vectors, llvm::function_ref<void()> elements) {
    const auto without_value = [](llvm::function_ref<void()> body) {
      return [body]() -> Value* {
        body();
        return nullptr;
      };
    };
    builder_.either(builder_.CreateIsNotNull(field(offsetof(Header, is_vectorized))),
                    without_value(vectors), without_value(elements));
  }

  // All in one branch, so that they are in flight together.
  void load_dense(const InstrIds& ids) {
    if (ids.empty()) return;
    for (const int id : ids) {
      for (int64_t lane = 0; lane < lanes_; ++lane)
        scope_.values[id].push_back(builder_.variable(builder_.stored_type(spec_.body[id].dtype)));
    }
    const auto load_each = [&](const auto& load) {
      for (const int id : ids) {
        const Values loaded = load(spec_.body[id]);
        for (int64_t lane = 0; lane < lanes_; ++lane)
          builder_.CreateStore(loaded[lane], scope_.values[id][lane]);
      }
    };
    const auto vector = [&](const Instr& instr) {
      return builder_.load_vector(instr.dtype, lanes_, address_of(instr, 0));
    };
    const auto elements = [&](const Instr& instr) {
      return each_lane(lanes_, [&](int64_t lane) {
        return builder_.load(instr.dtype, address_of(instr, lane));
      });
    };
    by_alignment([&] { load_each(vector); }, [&] { load_each(elements); });
    for (const int id : ids) {
      const Instr& instr = spec_.body[id];
      for (Value*& value : scope_.values[id])
        value = as_loaded(instr, builder_.CreateLoad(builder_.stored_type(instr.dtype), value));
    }
  }

  static Values each_lane(int64_t lanes, llvm::function_ref<Value*(int64_t)> make) {
    Values values;
    for (int64_t lane = 0; lane < lanes; ++lane) values.push_back(make(lane));
    return values;
  }

  // Emits what `roots` need, as far as it varies only in the `allowed` ways. Stores are left to
  // store(), which runs after all loads.
  void compute(const InstrIds& roots, Variation allowed) {
    InstrIds dense;
    InstrIds others;
    for (const int id :
         needed_by(spec_, roots, [&](int id) { return !scope_.values[id].empty(); })) {
      if ((sweeps_.variation[id] & ~allowed) != 0 || writes(spec_.body[id].prim)) continue;
      (is_dense(spec_, spec_.body[id]) ? dense : others).push_back(id);
    }
    load_dense(dense);
    for (const int id : others) {
      scope_.values[id] =
          each_lane(lane_count(id), [&](int64_t lane) { return emit_instr(spec_.body[id], lane); });
    }
  }

  Value* emit_instr(const Instr& instr, int64_t lane) {
    codegen::Operands operands{};
    for (size_t at = 0; at < operands.size() && instr.operands[at] >= 0; ++at)
      operands[at] = lane_of(instr.operands[at], lane);
    switch (instr.prim) {
      case Prim::Load:
        return as_loaded(instr, builder_.load(instr.dtype, address_of(instr, lane)));
      case Prim::Gather:
        if (operands[1] != nullptr) {
          operands[0] = builder_.CreateSelect(operands[1], operands[0],
                                              llvm::Constant::getNullValue(operands[0]->getType()));
        }
        return as_loaded(instr,
                         builder_.load(instr.dtype, displaced_address(instr, lane, operands[0])));
      case Prim::Index:
        return builder_.splat(address_of(instr, lane));
      case Prim::Param:
        return builder_.splat(
            builder_.CreateBitCast(builder_.word(layout_.param(instr.immediate)),
                                   builder_.type_of(instr.dtype)->getElementType()));
      case Prim::Check:
        builder_.when(builder_.CreateNot(builder_.first_lane(operands[0])), [&] {
          builder_.store(builder_.splat(field(offsetof(Header, ticket))),
                         field(offsetof(Header, failure)));
        });
        return operands[0];
      default:
        const int first = instr.operands[0];
        return emit_primitive(builder_, instr, first < 0 ? instr.dtype : spec_.body[first].dtype,
                              operands);
    }
  }

  void store_lane(const Instr& instr, int64_t lane) {
    Value* address = is_scatter(instr.prim)
                         ? displaced_address(instr, lane, lane_of(instr.operands[1], lane))
                         : address_of(instr, lane);
    if (instr.prim == Prim::Store || instr.prim == Prim::Scatter) {
      builder_.store(as_stored(instr, lane), address);
    } else {
      builder_.update_atomically(instr.prim, instr.dtype, as_stored(instr, lane), address);
    }
  }

  void store_lanes(const InstrIds& ids) {
    for (const int id : ids) store_lane(spec_.body[id], 0);
    // A scatter counts each element, even if they are all the same.
    const auto has_lanes = [&](int id) {
      return lane_count(id) > 1 || is_scatter(spec_.body[id].prim);
    };
    for (int64_t lane = 1; lane < lanes_ && std::ranges::any_of(ids, has_lanes); ++lane) {
      builder_.when(scope_.masks[lane], [&] {
        for (const int id : ids) {
          if (has_lanes(id)) store_lane(spec_.body[id], lane);
        }
      });
    }
  }

  void store(const InstrIds& effects) {
    InstrIds dense;
    InstrIds others;
    for (const int id : effects) {
      if (writes(spec_.body[id].prim))
        (is_dense(spec_, spec_.body[id]) ? dense : others).push_back(id);
    }
    store_lanes(others);
    if (dense.empty()) return;
    const auto vectors = [&] {
      for (const int id : dense) {
        const Instr& instr = spec_.body[id];
        builder_.store_vector(
            each_lane(lanes_, [&](int64_t lane) { return as_stored(instr, lane); }),
            address_of(instr, 0));
      }
    };
    by_alignment(vectors, [&] { store_lanes(dense); });
  }

  // A scatter has a reduced loop, for the stores that have to stay in order.
  void emit_pointwise() {
    const auto body = [&] {
      for (const Pass& pass : sweeps_.passes) {
        compute(pass.effects, kEverywhere);
        store(pass.effects);
      }
    };
    if (std::ranges::any_of(spec_.body, is_scatter, &Instr::prim)) {
      for_each_step(body);
    } else {
      body();
    }
  }

  void sweep(const Pass& pass, std::vector<GroupReduction>& reductions) {
    const InstrIds roots = roots_of(spec_, pass);
    compute(roots, kPerRow | kAlongInner);
    for_each_step([&] {
      compute(roots, kEverywhere);
      for (size_t at = 0; at < reductions.size(); ++at) {
        const int operand = spec_.body[pass.reductions[at]].operands[0];
        reductions[at].add(each_lane(lanes_, [&](int64_t lane) { return lane_of(operand, lane); }),
                           scope_.masks);
      }
      store(pass.effects);
    });
  }

  void as_leader(llvm::function_ref<void()> body) {
    builder_.when(builder_.CreateAnd(has_slot_, builder_.CreateIsNull(member_.number)), body);
  }

  void emit_pass(size_t index) {
    const Pass& pass = sweeps_.passes[index];
    std::vector<GroupReduction> reductions;
    reductions.reserve(pass.reductions.size());
    for (const int id : pass.reductions)
      reductions.emplace_back(builder_, spec_.body[id], lane_count(id), reduction_count_++);
    Value* only = field(offsetof(Header, only_pass));
    Value* has_run = builder_.CreateICmpSGT(only, builder_.getInt64(index));
    builder_.when(has_run, [&] {
      for (GroupReduction& reduction : reductions) reduction.add_partials(member_);
    });
    builder_.when(builder_.CreateNot(has_run), [&] { scoped([&] { sweep(pass, reductions); }); });
    for (GroupReduction& reduction : reductions) reduction.combine_group();
    builder_.when(builder_.CreateICmpEQ(only, builder_.getInt64(index)), [&] {
      as_leader([&] {
        for (GroupReduction& reduction : reductions) reduction.write_partials(member_);
      });
      builder_.CreateRetVoid();
    });
    for (size_t at = 0; at < reductions.size(); ++at)
      scope_.values[pass.reductions[at]] = reductions[at].results();
  }

  void emit_row_effects() {
    if (sweeps_.row_effects.empty()) return;
    // The other members may still have to load what the leader overwrites.
    builder_.barrier();
    as_leader([&] {
      compute(sweeps_.row_effects, kEverywhere);
      store(sweeps_.row_effects);
    });
  }

  const KernelSpec& spec_;
  Sweeps sweeps_;
  ArgumentLayout layout_;
  int64_t lanes_;
  ThreadBuilder builder_;
  Value* has_slot_ = nullptr;
  Member member_{};
  int64_t reduction_count_ = 0;
  Scope scope_;
};

}  // namespace

std::string generate_ptx(const KernelSpec& spec, bool print_ir) {
  llvm::LLVMContext context;
  llvm::Module module(kKernelSymbol, context);
  llvm::Function& function = declare_kernel(module, ArgumentLayout(spec).words());
  KernelEmitter(spec, function).emit();

  if (print_ir) llvm::errs() << function;
  // LLVM's code generator would abort the process on invalid IR.
  std::string problem;
  llvm::raw_string_ostream problems(problem);
  TORCH_INTERNAL_ASSERT(!llvm::verifyFunction(function, &problems), problem, describe(spec));
  return compile_to_ptx(module);
}

}  // namespace kiln::cuda
