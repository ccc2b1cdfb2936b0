#include "cpu/launch.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// Below this many elements times instructions, waking a thread costs more than it saves.
constexpr int64_t kParallelWork = 200'000;
// A column reduction's accumulators stay in the first-level cache.
constexpr int64_t kMaxColumnTile = 512;
// A total is split by its size alone, so the sum does not depend on the number of threads.
constexpr int64_t kTotalChunk = 32'768;
constexpr int64_t kMaxChunks = 32;

using Addresses = c10::SmallVector<int64_t, 32>;

}  // namespace

class CpuKernel::Launch {
 public:
  Launch(const CpuKernel& kernel, const Geometry& geometry, std::span<const int64_t> addresses,
         std::span<const int64_t> params)
      : kernel_(kernel),
        geometry_(geometry),
        addresses_(addresses),
        params_(params),
        outer_dim_(geometry.sizes.size() - 3),
        whole_{.outer = geometry.sizes[outer_dim_],
               .middle = geometry.sizes[outer_dim_ + 1],
               .inner = geometry.sizes[outer_dim_ + 2]},
        elements_(element_count(geometry.sizes)) {}

  bool run() {
    if (kernel_.kind_ == LoopKind::Total && elements_ >= 2 * kTotalChunk) {
      run_shared_total();
    } else {
      run_tiles();
    }
    return !failed_;
  }

 private:
  Addresses start() const { return {addresses_.begin(), addresses_.end()}; }

  void advance(Addresses& addresses, size_t dim, int64_t steps) const {
    const int64_t* strides = geometry_.strides.data() + dim * addresses.size();
    for (size_t access = 0; access < addresses.size(); ++access) {
      addresses[access] += steps * strides[access];
    }
  }

  void call(Tile tile, const Addresses& addresses) {
    std::optional<Scratch> scratch;
    if (kernel_.slot_count_ > 0) {
      tile.line_bytes = round_up(tile.inner, kMaxLanes) * int64_t{sizeof(double)};
      tile.slot_bytes = tile.line_bytes * (kernel_.kind_ == LoopKind::Columns ? 1 : tile.middle);
      tile.scratch = scratch.emplace(tile.slot_bytes * kernel_.slot_count_).data();
    }
    const int64_t* strides = geometry_.strides.data() + outer_dim_ * addresses.size();
    if (kernel_.entry_(&tile, addresses.data(), strides, params_.data()) != 0) failed_ = true;
  }

  // The width of the pieces that the inner loop is cut into.
  int64_t tile_width(int64_t rows, int64_t threads) const {
    int64_t tiles = rows < 4 * threads ? threads : 1;
    if (kernel_.kind_ == LoopKind::Columns) {
      tiles = round_up(divide_up(whole_.inner, kMaxColumnTile), tiles);
    } else if (kernel_.kind_ != LoopKind::Pointwise) {
      tiles = 1;
    }
    return round_up(divide_up(whole_.inner, tiles), kMaxLanes);
  }

  // A row is one turn of all the loops, outside the inner one, that are not reduced.
  void run_tiles() {
    const bool outer_is_reduced = kernel_.kind_ == LoopKind::Columns;
    const size_t row_dims = outer_is_reduced ? outer_dim_ : outer_dim_ + 1;
    const int64_t rows = element_count(IntArrayRef(geometry_.sizes).slice(0, row_dims));
    const int64_t threads = elements_ * kernel_.instr_count_ >= kParallelWork ? thread_count() : 1;
    const int64_t width = tile_width(rows, threads);
    const int64_t tiles = divide_up(whole_.inner, width);

    for_ranges(rows * tiles, threads > 1, [&](int64_t task, int64_t end) {
      while (task < end) {
        const int64_t column = task % tiles * width;
        Tile tile = whole_;
        tile.inner = std::min(width, whole_.inner - column);
        int64_t row = task / tiles;
        if (!outer_is_reduced) {
          tile.outer = tiles > 1 ? 1 : std::min(end - task, whole_.outer - row % whole_.outer);
        }
        Addresses addresses = start();
        advance(addresses, outer_dim_ + 2, column);
        for (size_t dim = row_dims; row != 0 && dim-- > 0; row /= geometry_.sizes[dim]) {
          advance(addresses, dim, row % geometry_.sizes[dim]);
        }
        call(tile, addresses);
        task += outer_is_reduced ? 1 : tile.outer;
      }
    });
  }

  void run_shared_total() {
    const int64_t wanted = std::min(elements_ / kTotalChunk, kMaxChunks);
    const bool cuts_middle = whole_.middle >= wanted;
    const int64_t length = cuts_middle ? whole_.middle : whole_.inner;
    const int64_t step = round_up(divide_up(length, wanted), cuts_middle ? 1 : kMaxLanes);
    const int64_t chunks = divide_up(length, step);
    c10::SmallVector<int64_t, 2 * kMaxChunks> partials(chunks * kernel_.reduction_count_);

    for_ranges(chunks, true, [&](int64_t chunk, int64_t end) {
      for (; chunk < end; ++chunk) {
        Tile tile = whole_;
        (cuts_middle ? tile.middle : tile.inner) = std::min(step, length - chunk * step);
        tile.partial_out = partials.data() + chunk * kernel_.reduction_count_;
        Addresses addresses = start();
        advance(addresses, outer_dim_ + (cuts_middle ? 1 : 2), chunk * step);
        call(tile, addresses);
      }
    });
    call({.middle = 0, .partials = partials.data(), .partial_count = chunks}, start());
  }

  const CpuKernel& kernel_;
  const Geometry& geometry_;
  std::span<const int64_t> addresses_;
  std::span<const int64_t> params_;
  size_t outer_dim_;
  Tile whole_;
  int64_t elements_;
  std::atomic<bool> failed_{false};
};

CpuKernel::CpuKernel(const KernelSpec& spec, std::string_view object)
    : code_(object, kKernelSymbol),
      entry_(reinterpret_cast<KernelEntry>(code_.entry())),
      kind_(spec.kind),
      instr_count_(std::ssize(spec.body)),
      reduction_count_(std::ranges::count_if(spec.body, is_reduction, &Instr::prim)),
      slot_count_(make_schedule(spec).slot_count) {}

bool CpuKernel::launch(const Geometry& geometry, std::span<const int64_t> addresses,
                       std::span<const int64_t> params) const {
  return Launch(*this, geometry, addresses, params).run();
}

}  // namespace kiln::cpu
