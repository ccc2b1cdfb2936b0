#include "cuda/thread_builder.h"

#include <llvm/IR/IntrinsicsNVPTX.h>

#include "codegen/primitives.h"
#include "cuda/kernel_abi.h"

namespace kiln::cuda {
namespace {

using llvm::Value;

constexpr unsigned kGlobalSpace = 1;
constexpr codegen::Features kFeatures{.lanes = 1, .has_fma = true, .has_half_conversion = true};

// A vector moves in whole words, as few at a time as the widest instruction takes.
struct Packing {
  Packing(llvm::LLVMContext& context, int64_t item, int64_t lanes)
      : word_bytes(std::max<int64_t>(item, 4)),
        chunk_bytes(std::min(item * lanes, kMaxVectorBytes)),
        word(llvm::IntegerType::get(context, 8 * word_bytes)),
        chunk(llvm::FixedVectorType::get(word, chunk_bytes / word_bytes)) {}

  int64_t word_bytes;
  int64_t chunk_bytes;
  llvm::Type* word;
  llvm::Type* chunk;
};

}  // namespace

ThreadBuilder::ThreadBuilder(llvm::Function& function)
    : Builder(function, kFeatures), argument_(function.getArg(0)) {}

Value* ThreadBuilder::word(Value* index) {
  return CreateLoad(getInt64Ty(), CreateInBoundsGEP(getInt64Ty(), argument_, index));
}

std::pair<Value*, Value*> ThreadBuilder::divide(Value* dividend, Value* first) {
  const auto part = [&](size_t byte_offset) {
    return word(CreateAdd(first, getInt64(byte_offset / sizeof(int64_t))));
  };
  Value* high = CreateIntrinsic(llvm::Intrinsic::nvvm_mulhi_ull, {},
                                {CreateShl(dividend, 1), part(offsetof(Divisor, multiplier))});
  Value* quotient = CreateLShr(high, part(offsetof(Divisor, shift)));
  return {quotient, CreateSub(dividend, CreateMul(quotient, part(offsetof(Divisor, size))))};
}

Value* ThreadBuilder::special_register(llvm::Intrinsic::ID id) {
  return CreateZExt(CreateIntrinsic(id, {}, {}), getInt64Ty());
}

Value* ThreadBuilder::thread_index() {
  return special_register(llvm::Intrinsic::nvvm_read_ptx_sreg_tid_x);
}

Value* ThreadBuilder::block_index() {
  return special_register(llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_x);
}

Value* ThreadBuilder::split_index() {
  return special_register(llvm::Intrinsic::nvvm_read_ptx_sreg_ctaid_y);
}

void ThreadBuilder::barrier() { CreateIntrinsic(llvm::Intrinsic::nvvm_barrier0, {}, {}); }

Value* ThreadBuilder::bits_of(Value* value) {
  return CreateBitCast(first_lane(value), getIntNTy(value->getType()->getScalarSizeInBits()));
}

Value* ThreadBuilder::from_bits(Value* bits, llvm::Type* type) {
  return splat(CreateBitCast(CreateTrunc(bits, getIntNTy(type->getScalarSizeInBits())),
                             type->getScalarType()));
}

Value* ThreadBuilder::exchange(Value* value, Value* distance) {
  const auto shuffle = [&](Value* bits) {
    Value* moved =
        CreateIntrinsic(llvm::Intrinsic::nvvm_shfl_sync_bfly_i32, {},
                        {getInt32(-1), CreateTrunc(bits, getInt32Ty()),
                         CreateTrunc(distance, getInt32Ty()), getInt32(kWarpThreads - 1)});
    return CreateZExt(moved, bits->getType());
  };
  Value* bits = bits_of(value);
  Value* moved = shuffle(bits);
  if (bits->getType() == getInt64Ty())
    moved = CreateOr(moved, CreateShl(shuffle(CreateLShr(bits, 32)), 32));
  return from_bits(moved, value->getType());
}

Value* ThreadBuilder::pointer(Value* address) {
  return CreateIntToPtr(address, getPtrTy(kGlobalSpace));
}

Value* ThreadBuilder::load(DType dtype, Value* address) {
  return splat(CreateLoad(stored_type(dtype)->getElementType(), pointer(address)));
}

void ThreadBuilder::store(Value* value, Value* address) {
  CreateStore(first_lane(value), pointer(address));
}

Values ThreadBuilder::load_vector(DType dtype, int64_t lanes, Value* address) {
  const int64_t item = item_bytes(dtype);
  const Packing packing(getContext(), item, lanes);
  Values values;
  Value* chunk = nullptr;
  for (int64_t byte = 0; byte < item * lanes; byte += item) {
    if (byte % packing.chunk_bytes == 0) {
      chunk = CreateAlignedLoad(packing.chunk, pointer(CreateAdd(address, getInt64(byte))),
                                llvm::Align(packing.chunk_bytes));
    }
    Value* word = CreateExtractElement(chunk, byte % packing.chunk_bytes / packing.word_bytes);
    values.push_back(
        from_bits(CreateLShr(word, 8 * (byte % packing.word_bytes)), stored_type(dtype)));
  }
  return values;
}

void ThreadBuilder::store_vector(const Values& values, Value* address) {
  const int64_t item = values.front()->getType()->getScalarSizeInBits() / 8;
  const Packing packing(getContext(), item, std::ssize(values));
  for (int64_t first = 0; first < item * std::ssize(values); first += packing.chunk_bytes) {
    Value* chunk = llvm::PoisonValue::get(packing.chunk);
    for (int64_t at = 0; at < packing.chunk_bytes; at += packing.word_bytes) {
      Value* word = CreateZExt(bits_of(values[(first + at) / item]), packing.word);
      for (int64_t byte = item; byte < packing.word_bytes; byte += item) {
        Value* part = CreateZExt(bits_of(values[(first + at + byte) / item]), packing.word);
        word = CreateOr(word, CreateShl(part, 8 * byte));
      }
      chunk = CreateInsertElement(chunk, word, at / packing.word_bytes);
    }
    CreateAlignedStore(chunk, pointer(CreateAdd(address, getInt64(first))),
                       llvm::Align(packing.chunk_bytes));
  }
}

// Where there is no instruction, it retries a compare-and-swap of the word around the element.
void ThreadBuilder::update_atomically(Prim prim, DType dtype, Value* value, Value* address) {
  constexpr auto kRelaxed = llvm::AtomicOrdering::Monotonic;
  const int64_t item = item_bytes(dtype);
  if (prim == Prim::ScatterAdd && item >= 4) {
    const auto add =
        c10::isFloatingType(dtype) ? llvm::AtomicRMWInst::FAdd : llvm::AtomicRMWInst::Add;
    CreateAtomicRMW(add, pointer(address), first_lane(value), llvm::Align(item), kRelaxed);
    return;
  }
  const int64_t bytes = std::max<int64_t>(item, 4);
  llvm::Type* type = getIntNTy(8 * bytes);
  Value* place = pointer(CreateAnd(address, -bytes));
  Value* shift = CreateTrunc(CreateShl(CreateAnd(address, bytes - 1), 3), type);
  Value* first_seen = CreateLoad(type, place);

  llvm::BasicBlock* before = GetInsertBlock();
  auto* retry = llvm::BasicBlock::Create(getContext(), "", before->getParent());
  auto* done = llvm::BasicBlock::Create(getContext(), "", before->getParent());
  CreateBr(retry);
  SetInsertPoint(retry);
  llvm::PHINode* seen = CreatePHI(type, 2);
  Value* old = from_bits(CreateLShr(seen, shift), value->getType());
  Value* change =
      CreateXor(bits_of(old), bits_of(emit_combination(*this, prim, dtype, old, value)));
  Value* wanted = CreateXor(seen, CreateShl(CreateZExt(change, type), shift));
  Value* result = CreateAtomicCmpXchg(place, seen, wanted, llvm::Align(bytes), kRelaxed, kRelaxed);
  seen->addIncoming(first_seen, before);
  seen->addIncoming(CreateExtractValue(result, 0), retry);
  CreateCondBr(CreateExtractValue(result, 1), done, retry);
  SetInsertPoint(done);
}

}  // namespace kiln::cuda
