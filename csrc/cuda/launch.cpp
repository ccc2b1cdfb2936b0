#include "cuda/launch.h"

#include <ATen/Context.h>

#include <bit>
#include <cstring>
#include <numeric>

#include "compiler/sweeps.h"

namespace kiln::cuda {
namespace {

// Enough to fill the largest GPUs. A constant keeps results the same on all of them.
constexpr int64_t kWantedBlocks = 1024;
// A thread that takes fewer steps spends its time on combining.
constexpr int64_t kStepsPerThread = 4;
constexpr int64_t kStepsPerSplitThread = 8;

int64_t power_of_two_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

int64_t bits_of(int64_t power) { return std::countr_zero(static_cast<uint64_t>(power)); }

// Exact for every dividend below 2^63.
Divisor make_divisor(int64_t size) {
  const int64_t shift = bits_of(power_of_two_above(size));
  const __uint128_t scale = __uint128_t{1} << (63 + shift);
  return {size, static_cast<uint64_t>(scale / static_cast<uint64_t>(size)) + 1, shift};
}

struct Loop {
  int64_t size = 1;
  std::optional<size_t> dim;  // of the geometry, if the accesses move along it
  int64_t vector_stride = 0;
};

class GridPlanner {
 public:
  GridPlanner(const KernelSummary& kernel, const Launch& launch, const Workspace& workspace)
      : kernel_(kernel), launch_(launch), inner_dim_(launch.geometry.sizes.size() - 1) {
    header_.failure = workspace.failure;
    header_.partials = workspace.partials;
    header_.ticket = kernel.has_checks ? launch.ticket : 0;
    order_loops();
    while (free_.size() > kMaxFreeLoops) on_host_.push_back(free_.pop_back_val());
    for (const Loop& loop : free_) header_.slots *= loop.size;
    header_.steps = major_.size * minor_.size;
    shape_blocks();
    split_steps();
    write_argument();
  }

  void run(c10::function_ref<void(Grid&)> visit) {
    int64_t count = 1;
    for (const Loop& loop : on_host_) count *= loop.size;
    for (int64_t position = 0; position < count; ++position) {
      write_addresses(position);
      if (header_.splits == 1) {
        visit_pass(-1, visit);
        continue;
      }
      for (int64_t pass = 0; pass < kernel_.passes + int{kernel_.has_row_effects}; ++pass)
        visit_pass(pass, visit);
    }
  }

 private:
  int64_t size(size_t dim) const { return launch_.geometry.sizes[dim]; }
  int64_t stride(size_t dim, size_t access) const {
    return launch_.geometry.strides[dim * kernel_.layout.accesses + access];
  }
  Loop loop_over(size_t dim) const { return {size(dim), dim}; }

  bool can_vectorize() const {
    // Atomics are best served with neighbours in neighbouring threads.
    if (kernel_.scatter || header_.inner % kernel_.lanes != 0) return false;
    for (size_t access = 0; access < kernel_.layout.accesses; ++access) {
      int64_t bits = launch_.addresses[access];
      for (size_t dim = 0; dim < inner_dim_; ++dim) bits |= stride(dim, access);
      if (bits % kernel_.alignments[access] != 0) return false;
    }
    return true;
  }

  // When PyTorch is asked for determinism, one thread does all the stores that may collide.
  std::optional<size_t> find_ordered_dim() const {
    if (!kernel_.scatter || !at::globalContext().deterministicAlgorithms()) return std::nullopt;
    for (size_t dim = 0; dim <= inner_dim_; ++dim) {
      if (size(dim) > 1 && stride(dim, *kernel_.scatter) == 0) return dim;
    }
    return std::nullopt;
  }

  Loop make_vectors(bool has_inner) {
    header_.inner = has_inner ? size(inner_dim_) : 1;
    const int64_t vectors = divide_up(header_.inner, kernel_.lanes);
    header_.is_vectorized = int64_t{can_vectorize()};
    header_.vector_step = header_.is_vectorized != 0 ? kernel_.lanes : 1;
    header_.lane_step = header_.is_vectorized != 0 ? 1 : vectors;
    return {.size = vectors, .vector_stride = 1};
  }

  void order_loops() {
    const std::optional<size_t> ordered = find_ordered_dim();
    const Loop vectors = make_vectors(ordered != inner_dim_);
    size_t free_dims = inner_dim_;
    if (reduces_inner_loop(kernel_.kind)) {
      minor_ = vectors;
      major_ = loop_over(--free_dims);
    } else if (kernel_.kind == LoopKind::Columns) {
      minor_ = loop_over(--free_dims);
      major_ = loop_over(--free_dims);
    } else if (ordered) {
      major_ = loop_over(*ordered);
    }
    for (size_t dim = free_dims; dim-- > 0;) {
      if (size(dim) > 1 && dim != ordered) free_.push_back(loop_over(dim));
    }
    if (!reduces_inner_loop(kernel_.kind)) insert_vectors(vectors);
  }

  // In a transpose, a warp takes a tile, so that it uses whole sectors on both sides.
  void insert_vectors(Loop vectors) {
    auto* transposed = std::ranges::find_if(free_, [&](const Loop& loop) {
      for (size_t access = 0; access < kernel_.layout.accesses; ++access) {
        const int64_t item = kernel_.strided_items[access];
        if (item > 0 && stride(*loop.dim, access) == item) return true;
      }
      return false;
    });
    if (transposed == free_.end() || header_.is_vectorized == 0) {
      free_.insert(free_.begin(), vectors);
      return;
    }
    std::rotate(free_.begin(), transposed, transposed + 1);
    const int64_t width = std::gcd(vectors.size, int64_t{4});
    free_.insert(free_.begin() + 1, {.size = vectors.size / width, .vector_stride = width});
    free_.insert(free_.begin(), {.size = width, .vector_stride = 1});
  }

  void shape_blocks() {
    const bool is_columns = kernel_.kind == LoopKind::Columns;
    const int64_t slots = power_of_two_above(header_.slots);
    if (kernel_.kind != LoopKind::Pointwise) {
      const int64_t most = kMaxBlockThreads / (is_columns ? std::min(slots, kWarpThreads) : 1);
      members_ = std::min(most, power_of_two_above(divide_up(header_.steps, kStepsPerThread)));
    }
    const int64_t slots_per_block =
        std::clamp(slots, divide_up(kWarpThreads, members_), kMaxBlockThreads / members_);
    header_.member_bits = bits_of(members_);
    header_.slot_bits = bits_of(slots_per_block);
    // Neighbouring threads take neighbouring vectors.
    if (is_columns) {
      header_.member_shift = header_.slot_bits;
    } else {
      header_.slot_shift = header_.member_bits;
    }
    grid_.threads = members_ * slots_per_block;
    grid_.blocks = divide_up(header_.slots, slots_per_block);
  }

  void split_steps() {
    if (kernel_.reductions > 0) {
      const int64_t lanes = kernel_.kind == LoopKind::Columns ? kernel_.lanes : 1;
      const int64_t bytes = kernel_.reductions * header_.slots * lanes * int64_t{sizeof(int64_t)};
      header_.splits = std::max<int64_t>(
          1, std::min({kWantedBlocks / grid_.blocks, Workspace::kPartialBytes / bytes,
                       header_.steps / (members_ * kStepsPerSplitThread)}));
    }
    header_.steps_per_split = round_up(divide_up(header_.steps, header_.splits), members_);
  }

  void write_row(size_t row, const Loop& loop) {
    const ArgumentLayout& layout = kernel_.layout;
    for (size_t access = 0; loop.dim && access < layout.accesses; ++access)
      grid_.argument[layout.stride(row, access)] = stride(*loop.dim, access);
    grid_.argument[layout.stride(row, layout.accesses)] = loop.vector_stride;
  }

  void write_argument() {
    const ArgumentLayout& layout = kernel_.layout;
    grid_.argument.resize(layout.words());
    header_.free_loop_count = std::ssize(free_);
    for (size_t row = 0; row < free_.size(); ++row) {
      header_.free_loops.at(row) = make_divisor(free_[row].size);
      write_row(row, free_[row]);
    }
    header_.minor = make_divisor(minor_.size);
    write_row(ArgumentLayout::kMajorRow, major_);
    write_row(ArgumentLayout::kMinorRow, minor_);
    write_row(ArgumentLayout::kInnerRow, loop_over(inner_dim_));
    std::ranges::copy(launch_.params.first(layout.params), &grid_.argument[layout.param(0)]);
  }

  void write_addresses(int64_t position) {
    for (size_t access = 0; access < kernel_.layout.accesses; ++access) {
      int64_t address = launch_.addresses[access];
      int64_t rest = position;
      for (const auto& [length, dim, vector_stride] : on_host_) {
        if (dim) address += rest % length * stride(*dim, access);
        rest /= length;
      }
      grid_.argument[ArgumentLayout::address(access)] = address;
    }
  }

  void visit_pass(int64_t pass, c10::function_ref<void(Grid&)> visit) {
    header_.only_pass = pass;
    grid_.splits = pass < kernel_.passes ? header_.splits : 1;
    std::memcpy(grid_.argument.data(), &header_, sizeof(header_));
    visit(grid_);
  }

  const KernelSummary& kernel_;
  const Launch& launch_;
  size_t inner_dim_;
  c10::SmallVector<Loop, 8> free_;     // the fastest first
  c10::SmallVector<Loop, 2> on_host_;  // those that a kernel has no room for
  Loop major_;
  Loop minor_;
  int64_t members_ = 1;
  Header header_;
  Grid grid_;
};

}  // namespace

KernelSummary::KernelSummary(const KernelSpec& spec)
    : kind(spec.kind),
      layout(spec),
      lanes(lanes_of(spec)),
      alignments(layout.accesses, 1),
      strided_items(layout.accesses, 0) {
  for (const Instr& instr : spec.body) {
    has_checks |= instr.prim == Prim::Check;
    reductions += int{is_reduction(instr.prim)};
    if (is_scatter(instr.prim)) scatter = instr.immediate;
    if (is_dense(spec, instr)) {
      alignments[instr.immediate] = std::min(kMaxVectorBytes, lanes * item_bytes(instr.dtype));
    } else if ((instr.prim == Prim::Load || instr.prim == Prim::Store) &&
               spec.accesses[instr.immediate].inner == InnerStride::Other) {
      strided_items[instr.immediate] = item_bytes(instr.dtype);
    }
  }
  const Sweeps sweeps = find_sweeps(spec);
  passes = std::ssize(sweeps.passes);
  has_row_effects = !sweeps.row_effects.empty();
}

void for_each_grid(const KernelSummary& kernel, const Launch& launch, const Workspace& workspace,
                   c10::function_ref<void(Grid&)> visit) {
  GridPlanner(kernel, launch, workspace).run(visit);
}

}  // namespace kiln::cuda
