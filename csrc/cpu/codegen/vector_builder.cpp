#include "cpu/codegen/vector_builder.h"

namespace kiln::cpu {
namespace {

using llvm::Value;

// A view can start at any offset.
const llvm::Align kUnaligned;

}  // namespace

llvm::Constant* VectorBuilder::lane_numbers(llvm::Type* element) const {
  llvm::SmallVector<llvm::Constant*, 16> numbers;
  for (unsigned lane = 0; lane < lanes_; ++lane) {
    numbers.push_back(llvm::ConstantInt::get(element, lane));
  }
  return llvm::ConstantVector::get(numbers);
}

Value* VectorBuilder::offset(Value* pointer, Value* steps, Value* stride) {
  return CreatePtrAdd(pointer, CreateMul(steps, stride));
}

void VectorBuilder::vector_loop(Value* end, llvm::function_ref<void(const Position&)> body) {
  Value* count = CreateAnd(end, lanes_ - 1);
  Value* whole = CreateSub(end, count);
  loop(whole, [&](Value* index) { body({index}); }, lanes_);
  when(CreateIsNotNull(count), [&] {
    Value* limit = splat(CreateTrunc(count, getInt32Ty()));
    body({whole, count, CreateICmpSLT(lane_numbers(getInt32Ty()), limit)});
  });
}

void VectorBuilder::prefetch(Value* address) {
  CreateIntrinsic(llvm::Intrinsic::prefetch, {address->getType()},
                  {address, getInt32(0), getInt32(2), getInt32(1)});
}

Value* VectorBuilder::lane_address(const Line& line, const Position& at, Value* lane) {
  if (line.pattern == InnerStride::Broadcast) return line.start;
  Value* stride =
      line.pattern == InnerStride::Unit ? getInt64(item_bytes(line.dtype)) : line.stride;
  Value* first = offset(line.start, at.index, stride);
  return lane == nullptr ? first : offset(first, lane, stride);
}

// Where a masked access has no instruction, LLVM would unroll it into a branch for each lane. A
// small loop through the stack compiles much faster.
bool VectorBuilder::moves_whole_vectors(const Line& line, const Position& at) const {
  return line.pattern == InnerStride::Unit &&
         (at.mask == nullptr || has_masked_access(isa_, static_cast<int>(item_bytes(line.dtype))));
}

Value* VectorBuilder::load(const Line& line, const Position& at, Value* elements) {
  const auto dense = [&] {
    return CreateAlignedLoad(stored_type(line.dtype), lane_address(line, at, nullptr), kUnaligned);
  };
  const auto by_pattern = [&] { return load_stored(line, at, elements); };
  Value* stored =
      line.is_dense == nullptr ? by_pattern() : either(line.is_dense, dense, by_pattern);
  return line.dtype == DType::Bool ? CreateIsNotNull(stored) : stored;
}

Value* VectorBuilder::load_stored(const Line& line, const Position& at, Value* elements) {
  llvm::FixedVectorType* type = stored_type(line.dtype);
  llvm::Type* element = type->getElementType();
  Value* zeros = llvm::Constant::getNullValue(type);
  const auto load_lane = [&](Value* lane) {
    Value* address = lane_address(line, at, lane);
    if (elements != nullptr) {
      address = CreateGEP(element, address, CreateExtractElement(elements, lane));
    }
    return CreateAlignedLoad(element, address, kUnaligned);
  };

  if (elements == nullptr && line.pattern == InnerStride::Broadcast) {
    return splat(load_lane(nullptr));
  }
  if (elements == nullptr && moves_whole_vectors(line, at)) {
    Value* address = lane_address(line, at, nullptr);
    if (at.mask != nullptr) return CreateMaskedLoad(type, address, kUnaligned, at.mask, zeros);
    return CreateAlignedLoad(type, address, kUnaligned);
  }
  if (at.mask == nullptr) {
    Value* vector = zeros;
    for (unsigned lane = 0; lane < lanes_; ++lane) {
      vector = CreateInsertElement(vector, load_lane(getInt64(lane)), lane);
    }
    return vector;
  }
  Value* staging = variable(type);
  CreateStore(zeros, staging);
  loop(at.count,
       [&](Value* lane) { CreateStore(load_lane(lane), CreateGEP(element, staging, lane)); });
  return CreateLoad(type, staging);
}

void VectorBuilder::store(const Line& line, const Position& at, Value* value) {
  if (line.dtype == DType::Bool) value = CreateZExt(value, stored_type(line.dtype));
  const auto dense = [&]() -> Value* {
    CreateAlignedStore(value, lane_address(line, at, nullptr), kUnaligned);
    return nullptr;
  };
  const auto by_pattern = [&]() -> Value* {
    store_stored(line, at, value);
    return nullptr;
  };
  if (line.is_dense == nullptr) {
    by_pattern();
  } else {
    either(line.is_dense, dense, by_pattern);
  }
}

void VectorBuilder::store_stored(const Line& line, const Position& at, Value* value) {
  llvm::FixedVectorType* type = stored_type(line.dtype);
  llvm::Type* element = type->getElementType();
  const auto store_lane = [&](Value* lane, Value* scalar) {
    CreateAlignedStore(scalar, lane_address(line, at, lane), kUnaligned);
  };

  if (line.pattern == InnerStride::Broadcast) {
    store_lane(nullptr, first_lane(value));
  } else if (moves_whole_vectors(line, at) && at.mask != nullptr) {
    CreateMaskedStore(value, lane_address(line, at, nullptr), kUnaligned, at.mask);
  } else if (moves_whole_vectors(line, at)) {
    store_lane(nullptr, value);
  } else if (at.mask == nullptr) {
    for (unsigned lane = 0; lane < lanes_; ++lane) {
      store_lane(getInt64(lane), CreateExtractElement(value, lane));
    }
  } else {
    Value* staging = variable(type);
    CreateStore(value, staging);
    loop(at.count, [&](Value* lane) {
      store_lane(lane, CreateLoad(element, CreateGEP(element, staging, lane)));
    });
  }
}

}  // namespace kiln::cpu
