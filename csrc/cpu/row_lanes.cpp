// A group is as many rows as a vector has lanes. Each operand of a few groups is copied to scratch
// memory, transposed so that a vector holds the same element of each row, and the kernel's
// ordinary loops run over those vectors. The results are copied back.
#include "cpu/row_lanes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "cpu/strided_copy.h"
#include "cpu/threads.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln::cpu {
namespace {

// The copies of a block's groups stay in the first-level cache.
constexpr int64_t kBlockBytes = 16'384;
constexpr int64_t kMaxGroupBytes = Scratch::kReservedBytes / 2;
constexpr int64_t kMinLaneRows = 4;
// Fewer groups of a large launch would leave threads idle.
constexpr int64_t kMinSharedGroups = 8;
// In instructions.
constexpr int64_t kSetupCost = 400;
constexpr int64_t kCopySetupCost = 100;

// The elements of one row, for one access: up to three loops, outermost first.
struct RowCopy {
  std::array<int64_t, 3> sizes{1, 1, 1};
  std::array<int64_t, 3> strides{};
  int64_t item_bytes = 0;   // 0 if the access touches no memory
  int64_t lane_stride = 0;  // from one row to the next
  int64_t offset = 0;       // in scratch memory

  int64_t count() const { return sizes[0] * sizes[1] * sizes[2]; }
  // Whether whole groups already have the layout that the kernel needs.
  bool is_in_place() const { return count() == 1 && lane_stride == item_bytes; }

  void add_inner_loop(int64_t size, int64_t stride) {
    if (strides[2] != size * stride) {
      sizes = {sizes[1], sizes[2], 1};
      strides = {strides[1], strides[2], 0};
    }
    sizes[2] *= size;
    strides[2] = stride;
  }
};

// The innermost loop over rows that fills its groups well, or else the longest.
size_t choose_lane_dim(const Nest& nest) {
  size_t longest = nest.row_dims() - 1;
  for (size_t dim = longest + 1; dim-- > 0;) {
    if (nest.size(dim) >= 8 * nest.summary().lanes) return dim;
    if (nest.size(dim) > nest.size(longest)) longest = dim;
  }
  return longest;
}

class RowLanes {
 public:
  RowLanes(Nest& nest, size_t lane_dim)
      : nest_(nest), summary_(nest.summary()), lanes_(summary_.lanes), lane_dim_(lane_dim) {
    tile_.has_row_lanes = true;
    tile_.inner = nest.whole().inner * lanes_;
    if (summary_.kind != LoopKind::Pointwise) tile_.middle = nest.whole().middle;
    if (summary_.kind == LoopKind::Columns) tile_.outer = nest.whole().outer;
    kernel_bytes_ = nest.kernel().lay_out_scratch(tile_);
  }

  // The instructions saved, not counting the copies. This needs no layout, and rules out most
  // launches.
  int64_t gain_in_kernel() const {
    const Costs& costs = summary_.costs;
    const int64_t lines = tile_.outer * tile_.middle;
    const int64_t length = nest_.whole().inner;
    const int64_t plain_line = costs.line + (length % lanes_ != 0 ? costs.tail : 0) +
                               divide_up(length, lanes_) * (costs.element + costs.lane_by_lane);
    const int64_t plain_row = lines * plain_line + costs.row + costs.across_lanes;
    const int64_t group = lines * (costs.line + length * costs.element) + costs.row;
    const int64_t groups = std::max(group_count(), nest_.is_worth_threads() ? kMinSharedGroups : 1);
    return nest_.rows() * plain_row - groups * group - kSetupCost;
  }

  int64_t cost_of_copies() const {
    int64_t cost = 0;
    for (const RowCopy& copy : copies_) {
      if (copy.item_bytes == 0 || copy.lane_stride == 0) continue;
      cost += nest_.block_count(lane_dim_, block_groups_ * lanes_) * kCopySetupCost;
      if (copy.is_in_place()) continue;
      const bool is_dense =
          copy.strides[2] == copy.item_bytes || copy.lane_stride == copy.item_bytes;
      const int64_t each = is_dense ? divide_up(copy.item_bytes, 4) : 4;
      cost += group_count() * lanes_ * (copy.count() * each + 3 * copy.sizes[0] * copy.sizes[1]);
    }
    return cost;
  }

  // Returns false if a group is too large.
  bool lay_out() {
    const size_t count = nest_.access_count();
    strides_.resize(kStrideRows * count);
    int64_t group_bytes = 0;
    for (size_t access = 0; access < count; ++access) {
      const RowCopy& copy = copies_.emplace_back(lay_out_row(access));
      group_bytes += copy.count() * copy.item_bytes * lanes_;
    }
    if (group_bytes + kernel_bytes_ > kMaxGroupBytes) return false;
    // A kernel for columns has no loop to spare for the groups.
    if (summary_.kind != LoopKind::Columns) {
      block_groups_ = std::max<int64_t>(kBlockBytes / group_bytes, 1);
    }
    scratch_bytes_ = round_up(kernel_bytes_, kCacheLine);
    for (RowCopy& copy : copies_) {
      copy.offset = scratch_bytes_;
      scratch_bytes_ +=
          round_up(block_groups_ * copy.count() * copy.item_bytes * lanes_, kCacheLine);
    }
    return true;
  }

  void run() const {
    const int64_t length = block_groups_ * lanes_;
    for_ranges(nest_.block_count(lane_dim_, length), nest_.is_worth_threads(),
               [&](int64_t block, int64_t end) {
                 const Scratch scratch(scratch_bytes_);
                 Worker worker{scratch.data(), Addresses(copies_.size()), strides_};
                 for (; block < end; ++block) {
                   Addresses addresses = nest_.start();
                   const int64_t rows = nest_.advance_to_block(addresses, block, lane_dim_, length);
                   run_block(addresses, rows, worker);
                 }
               });
  }

 private:
  struct Worker {
    std::byte* scratch;
    Addresses copied;  // what each copy holds, if all rows share it
    c10::SmallVector<int64_t, 32> strides;
  };

  int64_t group_count() const { return nest_.block_count(lane_dim_, lanes_); }

  int64_t& kernel_stride(size_t row, size_t access) {
    return strides_[row * nest_.access_count() + access];
  }

  // Also sets the strides with which the kernel walks the copy.
  RowCopy lay_out_row(size_t access) {
    const AccessSummary& summary = summary_.accesses[access];
    RowCopy copy{.item_bytes = summary.is_plain() ? summary.item_bytes : 0,
                 .lane_stride = nest_.stride(lane_dim_, access)};
    int64_t bytes = copy.item_bytes * lanes_;
    for (size_t dim = nest_.inner_dim() + 1; dim-- > nest_.row_dims();) {
      const int64_t stride = nest_.stride(dim, access);
      if (stride == 0) continue;
      const int64_t in_copy = dim == nest_.inner_dim() ? copy.item_bytes : bytes;
      kernel_stride(dim - nest_.outer_dim(), access) = summary.is_plain() ? in_copy : stride;
      bytes *= nest_.size(dim);
    }
    for (size_t dim = nest_.row_dims(); dim <= nest_.inner_dim(); ++dim) {
      const int64_t stride = nest_.stride(dim, access);
      if (stride != 0) copy.add_inner_loop(nest_.size(dim), stride);
    }
    if (summary_.kind != LoopKind::Columns && copy.lane_stride != 0) {
      kernel_stride(0, access) = summary.is_plain() ? bytes : lanes_ * copy.lane_stride;
    }
    kernel_stride(kLaneStrides, access) = copy.lane_stride;
    return copy;
  }

  void run_block(const Addresses& addresses, int64_t rows, Worker& worker) const {
    auto& [scratch, copied, strides] = worker;
    const auto is_copied = [&](const RowCopy& copy) {
      return copy.item_bytes != 0 && (!copy.is_in_place() || rows % lanes_ != 0);
    };
    Addresses in_kernel = addresses;
    for (size_t access = 0; access < copies_.size(); ++access) {
      const RowCopy& copy = copies_[access];
      if (!is_copied(copy)) continue;
      in_kernel[access] = std::bit_cast<int64_t>(scratch + copy.offset);
      strides[kLaneStrides * copies_.size() + access] =
          addresses[access] + rows * copy.lane_stride - in_kernel[access];
      if (summary_.accesses[access].prim == Prim::Store) continue;
      if (copy.lane_stride != 0) {
        copy_rows(copy, addresses[access], rows, scratch, Prim::Load);
      } else if (std::exchange(copied[access], addresses[access]) != addresses[access]) {
        copy_rows(copy, addresses[access], lanes_, scratch, Prim::Load);
      }
    }
    Tile tile = tile_;
    tile.scratch = scratch;
    if (summary_.kind != LoopKind::Columns) tile.outer = divide_up(rows, lanes_);
    nest_.call(tile, in_kernel, strides.data());
    for (size_t access = 0; access < copies_.size(); ++access) {
      if (summary_.accesses[access].prim == Prim::Store && is_copied(copies_[access])) {
        copy_rows(copies_[access], addresses[access], rows, scratch, Prim::Store);
      }
    }
  }

  void copy_rows(const RowCopy& copy, int64_t address, int64_t rows, std::byte* scratch,
                 Prim direction) const {
    const int64_t vector_bytes = lanes_ * copy.item_bytes;
    StridedBlock vectors{scratch + copy.offset, copy.count() * vector_bytes, copy.item_bytes,
                         vector_bytes};
    for (int64_t outer = 0; outer < copy.sizes[0]; ++outer) {
      for (int64_t middle = 0; middle < copy.sizes[1]; ++middle) {
        const int64_t first = address + outer * copy.strides[0] + middle * copy.strides[1];
        const StridedBlock memory{std::bit_cast<std::byte*>(first), lanes_ * copy.lane_stride,
                                  copy.lane_stride, copy.strides[2]};
        copy_groups(memory, vectors, {copy.item_bytes, 1, rows, copy.sizes[2]}, direction);
        vectors.data += copy.sizes[2] * vector_bytes;
      }
    }
  }

  void copy_groups(StridedBlock memory, StridedBlock vectors, CopyShape all, Prim direction) const {
    const auto move = [&](int64_t groups, int64_t rows) {
      const bool loads = direction == Prim::Load;
      strided_copy(loads ? memory : vectors, loads ? vectors : memory,
                   {all.item_bytes, groups, rows, all.columns}, summary_.isa);
    };
    const int64_t groups = all.rows >> std::countr_zero(static_cast<uint64_t>(lanes_));
    const int64_t rest = all.rows - groups * lanes_;
    move(groups, lanes_);
    if (rest == 0) return;
    memory.data += groups * memory.batch;
    vectors.data += groups * vectors.batch;
    move(1, rest);
    if (direction == Prim::Store) return;
    // Spare lanes repeat a row, so they fail no check that it passes.
    vectors.data += rest * vectors.row;
    memory.row = 0;
    move(1, lanes_ - rest);
  }

  Nest& nest_;
  const KernelSummary& summary_;
  int64_t lanes_;
  size_t lane_dim_;
  Tile tile_;
  int64_t kernel_bytes_ = 0;
  int64_t scratch_bytes_ = 0;
  int64_t block_groups_ = 1;
  c10::SmallVector<RowCopy, 8> copies_;
  c10::SmallVector<int64_t, 32> strides_;
};

}  // namespace

bool run_with_row_lanes(Nest& nest) {
  if (!nest.summary().takes_row_lanes || nest.rows() < kMinLaneRows) return false;
  RowLanes lanes(nest, choose_lane_dim(nest));
  const int64_t gain = lanes.gain_in_kernel();
  if (gain <= 0 || !lanes.lay_out() || gain <= lanes.cost_of_copies()) return false;
  made_once([] { return &counter("RowLaneLaunch"); })->add();
  lanes.run();
  return true;
}

}  // namespace kiln::cpu
