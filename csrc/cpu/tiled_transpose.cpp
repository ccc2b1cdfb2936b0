// Each tile of a transposed operand is copied to scratch memory, where the kernel reads it densely.
#include "cpu/tiled_transpose.h"

#include <algorithm>
#include <bit>
#include <optional>

#include "cpu/strided_copy.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// Runs of this length are worth fetching from memory, and a square tile of them fits the
// second-level cache.
constexpr int64_t kTransposeTileSide = 128;
constexpr int64_t kMinTransposeElements = 256;

// The loop along which a strided access stays within a cache line.
std::optional<size_t> find_dense_dim(const Nest& nest) {
  for (size_t access = 0; access < nest.access_count(); ++access) {
    const AccessSummary& summary = nest.summary().accesses[access];
    if (summary.inner != InnerStride::Other || summary.prim == Prim::Index) continue;
    const bool skips_lines = nest.stride(nest.inner_dim(), access) >= kCacheLine;
    for (size_t dim = nest.row_dims(); dim-- > 0;) {
      const int64_t stride = nest.stride(dim, access);
      if (stride == summary.item_bytes || (skips_lines && stride > 0 && stride < kCacheLine)) {
        return dim;
      }
    }
  }
  return std::nullopt;
}

class TiledTranspose {
 public:
  TiledTranspose(Nest& nest, size_t dim)
      : nest_(nest),
        dim_(dim),
        height_(std::min(kTransposeTileSide, nest.size(dim))),
        width_(std::min(kTransposeTileSide, nest.whole().inner)),
        // Lines that are a power of two apart would compete for a few sets of the cache.
        line_(round_up(width_, kMaxLanes) + kMaxLanes),
        strides_(3 * nest.access_count()) {
    const size_t count = nest.access_count();
    for (size_t access = 0; access < count; ++access) {
      const AccessSummary& summary = nest.summary().accesses[access];
      const bool is_copied = summary.is_plain() && summary.inner == InnerStride::Other &&
                             nest.stride(dim, access) == summary.item_bytes;
      strides_[count + access] = is_copied ? line_ * summary.item_bytes : nest.stride(dim, access);
      strides_[2 * count + access] =
          is_copied ? summary.item_bytes : nest.stride(nest.inner_dim(), access);
      if (!is_copied) continue;
      copies_.push_back({access, scratch_bytes_});
      scratch_bytes_ += round_up(height_ * line_ * summary.item_bytes, kCacheLine);
    }
  }

  void run() const {
    const int64_t length = nest_.whole().inner;
    const int64_t across = divide_up(length, width_);
    for_ranges(nest_.block_count(dim_, height_) * across, nest_.is_worth_threads(),
               [&](int64_t task, int64_t end) {
                 const Scratch scratch(scratch_bytes_);
                 for (; task < end; ++task) {
                   const int64_t column = task % across * width_;
                   Addresses addresses = nest_.start();
                   nest_.advance(addresses, nest_.inner_dim(), column);
                   const Tile tile{
                       .middle = nest_.advance_to_block(addresses, task / across, dim_, height_),
                       .inner = std::min(width_, length - column)};
                   run_tile(tile, addresses, scratch.data());
                 }
               });
  }

 private:
  struct Copy {
    size_t access;
    int64_t offset;  // in scratch memory
  };

  void run_tile(const Tile& tile, const Addresses& addresses, std::byte* scratch) const {
    const auto copy_all = [&](Prim direction) {
      for (const auto& [access, offset] : copies_) {
        if (nest_.summary().accesses[access].prim != direction) continue;
        const int64_t bytes = nest_.summary().accesses[access].item_bytes;
        const StridedBlock memory{std::bit_cast<std::byte*>(addresses[access]), 0, bytes,
                                  nest_.stride(nest_.inner_dim(), access)};
        const StridedBlock dense{scratch + offset, 0, line_ * bytes, bytes};
        const bool loads = direction == Prim::Load;
        strided_copy(loads ? memory : dense, loads ? dense : memory,
                     {bytes, 1, tile.middle, tile.inner}, nest_.summary().isa);
      }
    };
    Addresses in_kernel = addresses;
    for (const auto& [access, offset] : copies_) {
      in_kernel[access] = std::bit_cast<int64_t>(scratch + offset);
    }
    copy_all(Prim::Load);
    nest_.call(tile, in_kernel, strides_.data());
    copy_all(Prim::Store);
  }

  Nest& nest_;
  size_t dim_;
  int64_t height_;
  int64_t width_;
  int64_t line_;  // elements from one row of a copy to the next
  c10::SmallVector<int64_t, 24> strides_;
  c10::SmallVector<Copy, 4> copies_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace

bool run_tiled_transpose(Nest& nest) {
  if (nest.summary().kind != LoopKind::Pointwise) return false;
  const std::optional<size_t> dim = find_dense_dim(nest);
  if (!dim || nest.whole().inner < 2 * nest.summary().lanes ||
      nest.size(*dim) * nest.whole().inner < kMinTransposeElements) {
    return false;
  }
  TiledTranspose(nest, *dim).run();
  return true;
}

}  // namespace kiln::cpu
