#include "cpu/launch.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "cpu/schedule.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

// Below this many elements times instructions, a second thread costs more than it saves: it has to
// wake, and its inputs are in the first one's cache.
constexpr int64_t kParallelWork = 2'000'000;
// In instructions.
constexpr int64_t kAccessCost = 8;
constexpr int64_t kCostlyInstr = 20;
// A column reduction's accumulators stay in the first-level cache.
constexpr int64_t kMaxColumnTile = 512;
constexpr int64_t kCacheLine = 64;
// A transposed access uses one element of a cache line on each turn of the middle loop. This many
// lines stay in the cache until their other elements are used.
constexpr int64_t kTransposedTile = 64;
// A total is split by its size alone, so the sum does not depend on the number of threads.
constexpr int64_t kTotalChunk = 32'768;
constexpr int64_t kMaxChunks = 32;
// So are columns that are too few to share out, into chunks of at least this many rows.
constexpr int64_t kColumnChunk = 256;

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
    } else if (has_long_narrow_columns()) {
      run_shared_columns();
    } else if (is_transposing()) {
      run_squares();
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
    if (const int64_t bytes = kernel_.lay_out_scratch(tile); bytes > 0 && tile.scratch == nullptr) {
      tile.scratch = scratch.emplace(bytes).data();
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

  bool is_transposing() const {
    if (kernel_.kind_ != LoopKind::Pointwise || whole_.inner <= kTransposedTile) return false;
    const int64_t* middle = geometry_.strides.data() + (outer_dim_ + 1) * addresses_.size();
    const int64_t* inner = middle + addresses_.size();
    for (size_t access = 0; access < addresses_.size(); ++access) {
      if (addresses_[access] != 0 && middle[access] > 0 && middle[access] < kCacheLine &&
          inner[access] >= kCacheLine)
        return true;
    }
    return false;
  }

  // Moves to a turn of the first `dims` loops together.
  void advance_through(Addresses& addresses, size_t dims, int64_t turn) const {
    for (size_t dim = dims; turn != 0 && dim-- > 0; turn /= geometry_.sizes[dim]) {
      advance(addresses, dim, turn % geometry_.sizes[dim]);
    }
  }

  void run_squares() {
    const int64_t across = divide_up(whole_.inner, kTransposedTile);
    const int64_t down = divide_up(whole_.middle, kTransposedTile);
    const int64_t batches = elements_ / whole_.middle / whole_.inner;
    for_ranges(batches * down * across, is_worth_threads(), [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        const int64_t row = task / across % down * kTransposedTile;
        const int64_t column = task % across * kTransposedTile;
        Addresses addresses = start();
        advance_through(addresses, outer_dim_ + 1, task / across / down);
        advance(addresses, outer_dim_ + 1, row);
        advance(addresses, outer_dim_ + 2, column);
        call({.middle = std::min(kTransposedTile, whole_.middle - row),
              .inner = std::min(kTransposedTile, whole_.inner - column)},
             addresses);
      }
    });
  }

  bool is_worth_threads() const {
    return elements_ * (kernel_.work_ + kAccessCost * std::ssize(addresses_)) >= kParallelWork;
  }

  // Fits `tile` to as many rows from `row` on as one call can run, up to `most`, and counts them.
  int64_t take_rows(Tile& tile, int64_t row, int64_t most) const {
    if (kernel_.kind_ == LoopKind::Columns) return 1;
    const int64_t per_turn = kernel_.kind_ == LoopKind::Pointwise ? whole_.middle : 1;
    if (row % per_turn != 0 || most < per_turn) {
      tile.outer = 1;
      tile.middle = std::min(most, per_turn - row % per_turn);
      return tile.middle;
    }
    tile.outer = std::min(most / per_turn, whole_.outer - row / per_turn % whole_.outer);
    return tile.outer * per_turn;
  }

  // A row is one turn of all the loops, outside the inner one, that are not reduced.
  void run_tiles() {
    const size_t row_dims = outer_dim_ + free_loops(kernel_.kind_);
    const int64_t rows = element_count(IntArrayRef(geometry_.sizes).slice(0, row_dims));
    const int64_t threads = is_worth_threads() ? thread_count() : 1;
    const int64_t width = tile_width(rows, threads);
    const int64_t tiles = divide_up(whole_.inner, width);

    for_ranges(rows * tiles, threads > 1, [&](int64_t task, int64_t end) {
      while (task < end) {
        const int64_t column = task % tiles * width;
        Tile tile = whole_;
        tile.inner = std::min(width, whole_.inner - column);
        const int64_t row = task / tiles;
        task += take_rows(tile, row, tiles > 1 ? 1 : end - task);
        Addresses addresses = start();
        advance(addresses, outer_dim_ + 2, column);
        advance_through(addresses, row_dims, row);
        call(tile, addresses);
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

  bool has_long_narrow_columns() const {
    return kernel_.kind_ == LoopKind::Columns && outer_dim_ == 0 &&
           whole_.inner <= kMaxColumnTile && elements_ >= 2 * kTotalChunk &&
           whole_.outer * whole_.middle >= 2 * kColumnChunk;
  }

  void run_shared_columns() {
    const bool cuts_outer = whole_.outer > whole_.middle;
    const int64_t length = cuts_outer ? whole_.outer : whole_.middle;
    const int64_t step =
        divide_up(length, std::min(whole_.outer * whole_.middle / kColumnChunk, kMaxChunks));
    const int64_t chunks = divide_up(length, step);
    Tile totals{.outer = 0, .inner = whole_.inner, .partial_count = chunks};
    const int64_t bytes = kernel_.lay_out_scratch(totals);
    const Scratch scratch(bytes * (1 + chunks));
    totals.scratch = scratch.data();

    for (totals.only_pass = 0; totals.only_pass < kernel_.pass_count_; ++totals.only_pass) {
      for_ranges(chunks, true, [&](int64_t chunk, int64_t end) {
        for (; chunk < end; ++chunk) {
          Tile tile = whole_;
          (cuts_outer ? tile.outer : tile.middle) = std::min(step, length - chunk * step);
          tile.only_pass = totals.only_pass;
          tile.scratch = totals.scratch + (1 + chunk) * bytes;
          std::copy_n(totals.scratch, bytes, tile.scratch);
          Addresses addresses = start();
          advance(addresses, cuts_outer ? 0 : 1, chunk * step);
          call(tile, addresses);
        }
      });
      call(totals, start());
    }
    call(totals, start());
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
      work_(std::ssize(spec.body) +
            kCostlyInstr * std::ranges::count_if(spec.body, is_costly, &Instr::prim)),
      reduction_count_(std::ranges::count_if(spec.body, is_reduction, &Instr::prim)) {
  const Schedule schedule = make_schedule(spec);
  slot_count_ = schedule.slot_count;
  pass_count_ = std::ssize(schedule.passes);
}

int64_t CpuKernel::lay_out_scratch(Tile& tile) const {
  tile.line_bytes = round_up(tile.inner, kMaxLanes) * int64_t{sizeof(double)};
  tile.slot_bytes = tile.line_bytes * (kind_ == LoopKind::Columns ? 1 : tile.middle);
  return tile.slot_bytes * slot_count_;
}

bool CpuKernel::allocates(const Geometry& geometry) const {
  const IntArrayRef loops = IntArrayRef(geometry.sizes).slice(geometry.sizes.size() - 2);
  const bool has_columns = kind_ == LoopKind::Columns;
  Tile tile{.middle = loops[0], .inner = has_columns ? kMaxColumnTile : loops[1]};
  return lay_out_scratch(tile) * (has_columns ? 1 + kMaxChunks : 1) > Scratch::kReservedBytes;
}

bool CpuKernel::launch(const Geometry& geometry, std::span<const int64_t> addresses,
                       std::span<const int64_t> params) const {
  return Launch(*this, geometry, addresses, params).run();
}

}  // namespace kiln::cpu
