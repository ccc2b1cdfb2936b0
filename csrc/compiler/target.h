// What the runtime needs from a kind of hardware.
#pragma once

#include <c10/core/Allocator.h>

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "graph/graph.h"

namespace kiln {

class Accelerator;
class Buffer;
struct KernelSpec;
struct Handwritten;
struct Traits;

// The loops of one launch: any number of batch dimensions, then outer, middle and inner.
struct Geometry {
  Dims sizes;
  // For each dimension, every access's stride: in bytes, or in elements for an Index.
  c10::SmallVector<int64_t, 18> strides;

  // A matmul's epilogue has only outer and inner dimensions, at least one of each. One kind counts
  // the matmul's rows in row-major order, and the other its columns.
  size_t outer_dims = 0;
  bool has_rows_inside = false;
  size_t matmul_access = 0;

  bool operator==(const Geometry&) const = default;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  // Whether a launch may ask for memory.
  virtual bool allocates(const Geometry& geometry) const = 0;
};

// One step's work. A queue copies the spans if it needs them later.
struct Launch {
  int32_t step;
  const Kernel* kernel;            // with a matmul, its epilogue
  const Handwritten* handwritten;  // may be null
  const Geometry& geometry;
  // The first element of each access, and then of each of the hand-written kernel's arrays.
  std::span<const int64_t> addresses;
  std::span<const int64_t> params;  // their bits
  // For a matmul's first two arrays: the buffers that it may keep packed copies of, or null.
  std::array<Buffer*, 2> sources{};
  int64_t ticket = 0;  // for an accelerator
};

// Runs one job's launches in order, at once or later. After a Check has failed, no later launch
// writes anything. An accelerator's queue always reports that all is well.
class Queue {
 public:
  struct Status {
    bool is_idle = true;  // every launch has finished
    int32_t failed_step = -1;
  };

  virtual ~Queue() = default;
  // The job's temporaries.
  virtual std::byte* arena() = 0;
  virtual void enqueue(const Launch& launch) = 0;
  virtual Status poll() = 0;
  virtual Status wait() = 0;
};

struct MemoryUse {
  int64_t allocated = 0;
  int64_t peak_allocated = 0;
  int64_t reserved = 0;  // with the arena, and freed blocks that await reuse
  int64_t peak_reserved = 0;
  // Of the hardware.
  int64_t free = 0;
  int64_t total = 0;
};

enum class Direction : uint8_t { OnDevice, ToHost, FromHost };

class Target {
 public:
  virtual ~Target() = default;

  // The PyTorch device whose ATen kernels can work on this target's memory.
  virtual c10::Device native_device() const = 0;
  virtual Traits traits() const = 0;
  virtual Accelerator* accelerator() { return nullptr; }

  virtual c10::DataPtr allocate(int64_t bytes) = 0;
  // Takes ownership of memory that ATen allocated.
  virtual c10::DataPtr adopt(c10::DataPtr memory, int64_t bytes) = 0;
  // Also reserves what launches need, unless they say that they allocate. Each thread may have one.
  virtual std::unique_ptr<Queue> open_queue(int64_t arena_bytes) = 0;
  // It is done with the host's memory when it returns.
  virtual void copy(void* to, const void* from, int64_t bytes, Direction direction) = 0;
  virtual void release_unused_memory() = 0;
  virtual MemoryUse memory_use() = 0;
  virtual void reset_peak_memory() = 0;

  // Returns code that can be stored, and loaded by any target with the same identity.
  virtual std::string compile(const KernelSpec& spec) = 0;
  virtual std::shared_ptr<const Kernel> load(const KernelSpec& spec, std::string_view code) = 0;
  // Names the hardware's features and this build of the code generator.
  virtual std::string identity() const = 0;
};

}  // namespace kiln
