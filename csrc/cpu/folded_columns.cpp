// Each pass runs on chunks of folded lines. A last call takes the lines that are left over, and
// adds up the chunks' folds. Whatever belongs to a column is repeated for each fold.
#include "cpu/folded_columns.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/threads.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kMaxFoldedLine = 256;
constexpr int64_t kMaxFoldedWidth = 64;
// Past this width a kernel of several passes fills its vectors well enough.
constexpr int64_t kMaxRepeatedWidth = 24;

// Whether the access reads the same elements in each line.
bool is_of_columns(const Nest& nest, size_t access) {
  return nest.summary().accesses[access].prim == Prim::Load &&
         nest.stride(nest.outer_dim(), access) == 0 &&
         nest.stride(nest.outer_dim() + 1, access) == 0;
}

bool can_fold(const Nest& nest, size_t access) {
  const AccessSummary& each = nest.summary().accesses[access];
  if (!each.is_in_pass) return true;
  if (is_of_columns(nest, access)) return each.inner != InnerStride::Other;
  return each.is_plain() && each.inner == InnerStride::Unit &&
         nest.stride(nest.outer_dim() + 1, access) == nest.whole().inner * each.item_bytes;
}

class FoldedColumns {
 public:
  FoldedColumns(Nest& nest, int64_t folds)
      : nest_(nest),
        summary_(nest.summary()),
        whole_(nest.whole()),
        folds_(folds),
        lines_(whole_.middle / folds),
        step_(divide_up(
            lines_, nest.rows() > 1
                        ? 1
                        : std::clamp<int64_t>(nest.elements() / kReductionChunk, 1, kMaxChunks))),
        chunks_(divide_up(lines_, step_)),
        strides_(nest.kernel_strides().begin(), nest.kernel_strides().end()),
        // The last fold is read as whole vectors too.
        shared_{.outer = whole_.outer, .inner = whole_.inner * folds + kMaxLanes},
        chunk_bytes_(nest.kernel().lay_out_scratch(shared_)) {
    for (size_t access = 0; access < nest.access_count(); ++access)
      strides_[nest.access_count() + access] *= folds;
  }

  void run_row(int64_t row) const {
    const int64_t slot_bytes = chunk_bytes_ * (1 + chunks_);
    const Scratch scratch(slot_bytes + std::ssize(summary_.accesses) * shared_.line_bytes);
    Addresses addresses = nest_.start();
    nest_.advance_to_row(addresses, row);
    const Addresses folded = with_repeated_loads(addresses, scratch.data() + slot_bytes);
    nest_.advance(addresses, nest_.outer_dim() + 1, lines_ * folds_);

    Tile totals = shared_;
    totals.middle = whole_.middle % folds_;
    totals.inner = whole_.inner;
    totals.scratch = scratch.data();
    totals.partial_count = chunks_;
    totals.fold_shift = std::countr_zero(static_cast<uint64_t>(folds_));
    for (totals.only_pass = 0; totals.only_pass < summary_.pass_count; ++totals.only_pass) {
      for_parts(chunks_, [&](int64_t chunk) { run_chunk(folded, totals, chunk); });
      nest_.call(totals, addresses, nest_.kernel_strides().data());
    }
    nest_.call(totals, addresses, nest_.kernel_strides().data());
  }

 private:
  void repeat(const std::byte* from, int64_t item_bytes, std::byte* to) const {
    const int64_t bytes = whole_.inner * item_bytes;
    for (int64_t fold = 0; fold < folds_; ++fold) std::memcpy(to + fold * bytes, from, bytes);
  }

  Addresses with_repeated_loads(Addresses addresses, std::byte* memory) const {
    for (size_t access = 0; access < addresses.size(); ++access, memory += shared_.line_bytes) {
      const AccessSummary& each = summary_.accesses[access];
      if (!each.is_in_pass || each.inner != InnerStride::Unit || !is_of_columns(nest_, access))
        continue;
      repeat(std::bit_cast<const std::byte*>(addresses[access]), each.item_bytes, memory);
      addresses[access] = std::bit_cast<int64_t>(memory);
    }
    return addresses;
  }

  void run_chunk(Addresses addresses, const Tile& totals, int64_t chunk) const {
    Tile tile = shared_;
    tile.middle = std::min(step_, lines_ - chunk * step_);
    tile.inner = whole_.inner * folds_;
    tile.only_pass = totals.only_pass;
    tile.scratch = totals.scratch + (1 + chunk) * chunk_bytes_;
    for (const TotalSlot& total : summary_.total_slots) {
      if (total.pass + 1 != tile.only_pass) continue;
      const int64_t offset = total.slot * tile.slot_bytes;
      repeat(totals.scratch + offset, total.item_bytes, tile.scratch + offset);
    }
    nest_.advance(addresses, nest_.outer_dim() + 1, chunk * step_ * folds_);
    nest_.call(tile, addresses, strides_.data());
  }

  Nest& nest_;
  const KernelSummary& summary_;
  const Tile& whole_;
  int64_t folds_;
  int64_t lines_;  // once folded
  int64_t step_;
  int64_t chunks_;
  c10::SmallVector<int64_t, 32> strides_;
  Tile shared_;
  int64_t chunk_bytes_;
};

}  // namespace

int64_t choose_folds(const Nest& nest) {
  const KernelSummary& summary = nest.summary();
  const Tile& whole = nest.whole();
  if (summary.kind != LoopKind::Columns || summary.scans ||
      whole.inner > (summary.only_reduces ? kMaxFoldedWidth : kMaxRepeatedWidth))
    return 1;
  for (size_t access = 0; access < nest.access_count(); ++access) {
    if (!can_fold(nest, access)) return 1;
  }
  const int64_t most = std::min(kMaxFoldedLine / whole.inner, kMaxLanes);
  const auto folds = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(most)));
  return whole.middle >= 8 * folds ? folds : 1;
}

void run_folded_columns(Nest& nest, int64_t folds) {
  made_once([] { return &counter("FoldedLaunch"); })->add();
  const FoldedColumns columns(nest, folds);
  for_parts(nest.rows(), [&](int64_t row) { columns.run_row(row); }, nest.is_worth_threads());
}

}  // namespace kiln::cpu
