#include "cpu/launch.h"

#include <algorithm>

#include "cpu/folded_columns.h"
#include "cpu/nest.h"
#include "cpu/row_lanes.h"
#include "cpu/threads.h"
#include "cpu/tiled_transpose.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln::cpu {
namespace {

// A column reduction's accumulators stay in the first-level cache.
constexpr int64_t kMaxColumnTile = 512;
// Columns that are too few to divide among threads are split into chunks of at least this many
// rows.
constexpr int64_t kColumnChunk = 256;
// In elements.
constexpr int64_t kShortCall = 1024;
constexpr int64_t kInterchangedRows = 64;

// The width of the pieces that the inner loop is split into.
int64_t tile_width(const Nest& nest, int64_t threads) {
  int64_t tiles = nest.rows() < 4 * threads ? threads : 1;
  if (nest.summary().kind == LoopKind::Columns) {
    tiles = round_up(divide_up(nest.whole().inner, kMaxColumnTile), tiles);
  } else if (nest.summary().kind != LoopKind::Pointwise) {
    tiles = 1;
  }
  return round_up(divide_up(nest.whole().inner, tiles), kMaxLanes);
}

// Shrinks `tile` to as many rows from `row` on as one call can run, up to `most`. Returns their
// number.
int64_t take_rows(Tile& tile, LoopKind kind, int64_t row, int64_t most) {
  if (kind == LoopKind::Columns) return 1;
  const int64_t per_iteration = kind == LoopKind::Pointwise ? tile.middle : 1;
  if (row % per_iteration != 0 || most < per_iteration) {
    tile.outer = 1;
    tile.middle = std::min(most, per_iteration - row % per_iteration);
    return tile.middle;
  }
  tile.outer = std::min(most / per_iteration, tile.outer - row / per_iteration % tile.outer);
  return tile.outer * per_iteration;
}

void run_tiles(Nest& nest) {
  const int64_t threads = nest.is_worth_threads() ? thread_count() : 1;
  const int64_t width = tile_width(nest, threads);
  const int64_t tiles = divide_up(nest.whole().inner, width);

  for_ranges(nest.rows() * tiles, threads > 1, [&](int64_t task, int64_t end) {
    while (task < end) {
      const int64_t column = task % tiles * width;
      const int64_t row = task / tiles;
      Tile tile = nest.whole();
      tile.inner = std::min(width, tile.inner - column);
      task += take_rows(tile, nest.summary().kind, row, tiles > 1 ? 1 : end - task);
      Addresses addresses = nest.start();
      nest.advance(addresses, nest.inner_dim(), column);
      nest.advance_to_row(addresses, row);
      nest.call(tile, addresses);
    }
  });
}

// A kernel has one loop over rows, which may be as short as a few heads. That loop is then
// interchanged with a block of the enclosing loop, to amortize the cost of a call.
bool has_short_calls(const Nest& nest) {
  const Tile& whole = nest.whole();
  return nest.summary().kind == LoopKind::Rows && nest.outer_dim() > 0 &&
         whole.outer * whole.middle * whole.inner <= kShortCall &&
         nest.size(nest.outer_dim() - 1) >= 2 * whole.outer;
}

void run_interchanged(Nest& nest) {
  made_once([] { return &counter("InterchangedLaunch"); })->add();
  const size_t dim = nest.outer_dim() - 1;
  c10::SmallVector<int64_t, 32> strides(nest.kernel_strides().begin(), nest.kernel_strides().end());
  for (size_t access = 0; access < nest.access_count(); ++access)
    strides[access] = nest.stride(dim, access);
  for_ranges(nest.block_count(dim, kInterchangedRows), nest.is_worth_threads(),
             [&](int64_t block, int64_t end) {
               Tile tile = nest.whole();
               const Scratch scratch(nest.kernel().lay_out_scratch(tile));
               tile.scratch = scratch.data();
               for (; block < end; ++block) {
                 Addresses addresses = nest.start();
                 tile.outer = nest.advance_to_block(addresses, block, dim, kInterchangedRows);
                 nest.call(tile, addresses, strides.data());
               }
             });
}

// Threads share a loop that the scatter moves along, so each element gets its values in order, from
// one thread. No two threads write the same cache line.
void run_scatter(Nest& nest, size_t access) {
  made_once([] { return &counter("ScatterLaunch"); })->add();
  size_t dim = nest.inner_dim();
  int64_t grain = nest.size(dim);
  for (size_t candidate = 0; candidate <= nest.inner_dim(); ++candidate) {
    const int64_t stride = nest.stride(candidate, access);
    if (stride == 0 ||
        nest.size(candidate) / divide_up(kCacheLine, stride) <= divide_up(nest.size(dim), grain))
      continue;
    dim = candidate;
    grain = divide_up(kCacheLine, stride);
  }
  const int64_t parts =
      std::min(divide_up(nest.size(dim), grain), nest.is_worth_threads() ? thread_count() : 1);
  const int64_t length = round_up(divide_up(nest.size(dim), parts), grain);
  for_parts(divide_up(nest.size(dim), length), [&](int64_t part) {
    Dims sizes(nest.sizes());
    sizes[dim] = std::min(length, sizes[dim] - part * length);
    const IntArrayRef batches = IntArrayRef(sizes).slice(0, nest.outer_dim());
    for (int64_t batch = 0; batch < element_count(batches); ++batch) {
      Addresses addresses = nest.start();
      nest.advance(addresses, dim, part * length);
      for (int64_t at = std::ssize(batches), rest = batch; at-- > 0; rest /= batches[at])
        nest.advance(addresses, at, rest % batches[at]);
      nest.call({sizes[nest.outer_dim()], sizes[nest.outer_dim() + 1], sizes.back()}, addresses);
    }
  });
}

void run_shared_reduction(Nest& nest) {
  const Tile& whole = nest.whole();
  const int64_t words = nest.summary().reduction_count;
  const int64_t wanted = std::min(nest.elements() / kReductionChunk, kMaxChunks);
  const bool cuts_middle = whole.middle >= wanted;
  const int64_t length = cuts_middle ? whole.middle : whole.inner;
  const int64_t step = round_up(divide_up(length, wanted), cuts_middle ? 1 : kMaxLanes);
  const int64_t chunks = divide_up(length, step);
  c10::SmallVector<int64_t, 2 * kMaxChunks> partials(chunks * words);

  for_parts(chunks, [&](int64_t chunk) {
    Tile tile = whole;
    (cuts_middle ? tile.middle : tile.inner) = std::min(step, length - chunk * step);
    tile.partial_out = partials.data() + chunk * words;
    Addresses addresses = nest.start();
    nest.advance(addresses, nest.outer_dim() + (cuts_middle ? 1 : 2), chunk * step);
    nest.call(tile, addresses);
  });
  nest.call({.middle = 0, .partials = partials.data(), .partial_count = chunks}, nest.start());
}

bool has_long_narrow_columns(const Nest& nest) {
  const Tile& whole = nest.whole();
  return nest.summary().kind == LoopKind::Columns && !nest.summary().scans &&
         nest.outer_dim() == 0 && whole.inner <= kMaxColumnTile &&
         nest.elements() >= 2 * kReductionChunk && whole.outer * whole.middle >= 2 * kColumnChunk;
}

void run_shared_columns(Nest& nest) {
  const Tile& whole = nest.whole();
  const bool cuts_outer = whole.outer > whole.middle;
  const int64_t length = cuts_outer ? whole.outer : whole.middle;
  const int64_t step =
      divide_up(length, std::min(whole.outer * whole.middle / kColumnChunk, kMaxChunks));
  const int64_t chunks = divide_up(length, step);
  Tile totals{.outer = 0, .inner = whole.inner, .partial_count = chunks};
  const int64_t bytes = nest.kernel().lay_out_scratch(totals);
  const Scratch scratch(bytes * (1 + chunks));
  totals.scratch = scratch.data();

  for (totals.only_pass = 0; totals.only_pass < nest.summary().pass_count; ++totals.only_pass) {
    for_parts(chunks, [&](int64_t chunk) {
      Tile tile = whole;
      (cuts_outer ? tile.outer : tile.middle) = std::min(step, length - chunk * step);
      tile.only_pass = totals.only_pass;
      tile.scratch = totals.scratch + (1 + chunk) * bytes;
      std::copy_n(totals.scratch, bytes, tile.scratch);
      Addresses addresses = nest.start();
      nest.advance(addresses, cuts_outer ? 0 : 1, chunk * step);
      nest.call(tile, addresses);
    });
    nest.call(totals, nest.start());
  }
  nest.call(totals, nest.start());
}

}  // namespace

CpuKernel::CpuKernel(const KernelSpec& spec, Isa isa, std::string_view object)
    : code_(object, kKernelSymbol),
      entry_(reinterpret_cast<KernelEntry>(code_.entry())),
      summary_(summarize(spec, isa)) {}

int64_t CpuKernel::lay_out_scratch(Tile& tile) const {
  tile.line_bytes = round_up(tile.inner, kMaxLanes) * int64_t{sizeof(double)};
  tile.slot_bytes = tile.line_bytes * (summary_.kind == LoopKind::Columns ? 1 : tile.middle);
  return tile.slot_bytes * summary_.slot_count;
}

bool CpuKernel::allocates(const Geometry& geometry) const {
  const IntArrayRef loops = IntArrayRef(geometry.sizes).slice(geometry.sizes.size() - 2);
  const bool has_columns = summary_.kind == LoopKind::Columns;
  Tile tile{.middle = loops[0], .inner = has_columns ? kMaxColumnTile : loops[1]};
  return lay_out_scratch(tile) * (has_columns ? 1 + kMaxChunks : 1) > Scratch::kReservedBytes;
}

bool CpuKernel::launch(const Geometry& geometry, std::span<const int64_t> addresses,
                       std::span<const int64_t> params) const {
  Nest nest(*this, geometry, addresses, params);
  const auto scatter = std::ranges::find_if(summary_.accesses, is_scatter, &AccessSummary::prim);
  if (scatter != summary_.accesses.end()) {
    run_scatter(nest, scatter - summary_.accesses.begin());
  } else if (summary_.kind == LoopKind::FullReduction && nest.elements() >= 2 * kReductionChunk) {
    run_shared_reduction(nest);
  } else if (const int64_t folds = choose_folds(nest); folds > 1) {
    run_folded_columns(nest, folds);
  } else if (has_long_narrow_columns(nest)) {
    run_shared_columns(nest);
  } else if (!run_tiled_transpose(nest) && !run_with_row_lanes(nest)) {
    (has_short_calls(nest) ? run_interchanged : run_tiles)(nest);
  }
  return nest.passed_checks();
}

}  // namespace kiln::cpu
