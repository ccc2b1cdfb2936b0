// The loop over time of a recurrent layer, in both of its directions, and its gradient.
//
// Threads take directions and rows of the batch, which are independent until the end. If those are
// too few, threads also share the state's columns, and wait for each other after each step. Sizes
// alone decide the order of a sum, so every split gives the same bits.
#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>
#include <vector>

#include "compiler/cell.h"
#include "cpu/handwritten/blocked_matmul.h"
#include "cpu/memory_pool.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

using namespace recurrence;

// With so few rows in the whole sequence, packing the weights costs more than it saves.
constexpr int64_t kMaxUnpackedRows = 24;
// The rows whose gates are held at once.
constexpr int64_t kCellGroupRows = 8 * kStripRows;
constexpr int64_t kMaxGatesOfPanel = parts_of(Cell::Lstm).gates * 4 * kMaxLanes;
// Weights of more floats than this do not stay in the second-level cache from step to step.
constexpr int64_t kCachedWeights = 64 << 10;
// Threads that have only just finished a step need no waking, so less work is worth sharing.
constexpr int64_t kStepProducts = kParallelProducts / 4;

// What one thread works on.
struct Share {
  int64_t direction;
  Range rows;
  Range columns;
};

// The rows of a share that are active in a time step.
struct Active {
  Range rows;
  int64_t first_in_sequence;
};

// What the forward and the backward pass have in common.
class Recurrence {
 protected:
  // The state has a slot for the hidden vector and for an LSTM's cell, and then `spare_slots`.
  Recurrence(const HandwrittenCall& call, bool is_backward, int64_t spare_slots)
      : call_(call),
        loops_(call.loops),
        cell_loops_(call.loops.cells[call.params[0]]),
        parts_(parts_of(static_cast<Cell>(call.params[0]))),
        directions_(call.handwritten.arrays[kGivenStates].sizes[0]),
        batch_(call.handwritten.arrays[kGivenStates].sizes[1]),
        width_(call.handwritten.arrays[kGivenStates].sizes[2]),
        rows_(call.handwritten.arrays[kOutput].sizes[0]),
        states_(call.handwritten.arrays[kGivenStates + 1] ? 2 : 1),
        slots_(states_ + spare_slots),
        is_backward_(is_backward),
        starts_(find_starts()),
        memory_(MemoryPool::instance().allocate((packed_floats() + state_floats()) *
                                                int64_t{sizeof(float)})) {}

  int64_t steps() const { return std::ssize(starts_) - 1; }

  // Calls phase(share, index) for each index up to steps() + 1. A share's phase may read what all
  // shares of its rows wrote in the earlier ones.
  void run_phases(c10::function_ref<void(const Share&, int64_t)> phase) const {
    const bool in_parallel =
        call_.is_worth_threads(directions_ * std::max(rows_, kReadCost) * weight_floats());
    pack_weights(in_parallel);
    const std::vector<Share> shares = find_shares(in_parallel ? thread_count() : 1);
    const int64_t phases = steps() + 2;
    const int64_t unbroken = shares.front().columns.count == width_ ? phases : 1;
    for (int64_t first = 0; first < phases; first += unbroken) {
      for_tasks(std::ssize(shares), in_parallel, [&](int64_t task) {
        for (int64_t index = first; index < first + unbroken; ++index) phase(shares[task], index);
      });
    }
  }

  Active active(const Share& share, int64_t step) const {
    const int64_t time = (share.direction == 1) == is_backward_ ? step : steps() - 1 - step;
    const int64_t count = starts_[time + 1] - starts_[time] - share.rows.first;
    return {{share.rows.first, std::clamp<int64_t>(count, 0, share.rows.count)},
            starts_[time] + share.rows.first};
  }

  CellRows slot(int64_t direction, int64_t slot, int64_t row, int64_t column) const {
    const int64_t stride = skewed_row_floats(width_);
    return {
        packed() + packed_floats() + ((direction * slots_ + slot) * batch_ + row) * stride + column,
        stride};
  }

  CellState state(int64_t direction, Range rows, Range columns) const {
    return {rows.count, columns.count, width_, slot(direction, 0, rows.first, columns.first),
            slot(direction, states_ - 1, rows.first, columns.first)};
  }

  // Of an array of matrices, or of one matrix. The data of an absent array stay null.
  CellRows rows_of(size_t array, int64_t matrix, int64_t row, int64_t column) const {
    const Array& view = call_.handwritten.arrays[array];
    if (!view) return {};
    const int64_t stride = view.sizes.back();
    return {call_.data(array) + (matrix * view.sizes.end()[-2] + row) * stride + column, stride};
  }

  void copy(const CellRows& from, const CellRows& to, int64_t rows, int64_t columns) const {
    loops_.copy({from.data, from.stride, 1}, {to.data, to.stride, rows, columns});
  }

  void load_slot(const Share& share, int64_t state, int64_t to) const {
    const auto& [direction, rows, columns] = share;
    copy(rows_of(kGivenStates + state, direction, rows.first, columns.first),
         slot(direction, to, rows.first, columns.first), rows.count, columns.count);
  }

  void store_states(const Share& share) const {
    const auto& [direction, rows, columns] = share;
    for (int64_t state = 0; state < states_; ++state) {
      copy(slot(direction, state, rows.first, columns.first),
           rows_of(kFinalStates + state, direction, rows.first, columns.first), rows.count,
           columns.count);
    }
  }

  // Calls visit(rows, columns) for blocks of one panel's width.
  void for_blocks(Range rows, Range columns, const auto& visit) const {
    const Parts groups = Parts::up_to(rows.count, kStripRows, kCellGroupRows);
    for (int64_t group = 0; group < groups.count; ++group) {
      const Range own = groups[group];
      for (int64_t at = 0; at < columns.count; at += loops_.panel) {
        visit(Range{rows.first + own.first, own.count},
              Range{columns.first + at, std::min(loops_.panel, columns.count - at)});
      }
    }
  }

  // Multiplies by a panel of one gate's weights. The backward pass adds to `out`.
  void multiply(const CellRows& left, int64_t direction, int64_t gate, int64_t column,
                const Block& out, Neighbours neighbours) const {
    Census::note_size(out.rows * out.columns * width_);
    const Matrix rows{left.data, left.stride, 1};
    if (packed_floats() == 0) {
      const TypedMatrix right = typed(weights(direction, gate, column));
      if (is_backward_)
        loops_.weigh_rows(rows, right, width_, out, /*accumulates=*/true);
      else
        loops_.dots(rows, transposed(right), width_, out);
      return;
    }
    const int64_t k_step = even_k_step(width_);
    if (weight_floats() > kCachedWeights) neighbours.strips = divide_up(out.rows, kStripRows);
    for (int64_t first = 0; first < width_; first += k_step) {
      const int64_t k = std::min(k_step, width_ - first);
      neighbours.next_right = k * loops_.panel;
      loops_.multiply(strips_of(starting_at(rows, 0, first)),
                      {panel(direction, gate, column) + first * loops_.panel, loops_.panel, 0}, k,
                      out, is_backward_ || first > 0, neighbours);
    }
  }

  const HandwrittenCall& call_;
  const VectorLoops& loops_;
  const CellLoops& cell_loops_;
  CellParts parts_;
  int64_t directions_;
  int64_t batch_;
  int64_t width_;
  int64_t rows_;
  int64_t states_;

 private:
  // The first row of each time step, and the end of the last.
  std::vector<int64_t> find_starts() const {
    const Array& given = call_.handwritten.arrays[kBatchSizes];
    std::vector<int64_t> starts(1 + (given ? given.sizes[0] : rows_ / batch_));
    for (size_t time = 0; time + 1 < starts.size(); ++time) {
      const int64_t size = given ? call_.data<int64_t>(kBatchSizes)[time] : batch_;
      TORCH_CHECK(size >= 0 && size <= batch_, "kiln: a step has ", size, " of ", batch_, " rows");
      starts[time + 1] = starts[time] + size;
    }
    TORCH_CHECK(starts.back() == rows_, "kiln: the steps have ", starts.back(), " of ", rows_,
                " rows");
    return starts;
  }

  int64_t panels() const { return divide_up(width_, loops_.panel); }
  int64_t weight_floats() const { return parts_.gates * width_ * width_; }
  int64_t state_floats() const { return directions_ * slots_ * batch_ * skewed_row_floats(width_); }
  int64_t packed_floats() const {
    if (rows_ <= kMaxUnpackedRows) return 0;
    return directions_ * panels() * parts_.gates * width_ * loops_.panel;
  }
  float* packed() const { return static_cast<float*>(memory_.get()); }

  // As a right operand, from this column on.
  Matrix weights(int64_t direction, int64_t gate, int64_t column) const {
    const Matrix square{call_.data(kWeights + direction) + gate * width_ * width_, width_, 1};
    return starting_at(is_backward_ ? square : transposed(square), 0, column);
  }

  // Panels are stored in the order of their use.
  float* panel(int64_t direction, int64_t gate, int64_t column) const {
    const int64_t index = (direction * panels() + column / loops_.panel) * parts_.gates + gate;
    return packed() + index * width_ * loops_.panel;
  }

  void pack_weights(bool in_parallel) const {
    if (packed_floats() == 0) return;
    for_tasks(directions_ * panels(), in_parallel, [&](int64_t task) {
      const int64_t direction = task / panels();
      const int64_t column = task % panels() * loops_.panel;
      for (int64_t gate = 0; gate < parts_.gates; ++gate) {
        loops_.pack_panels(weights(direction, gate, column), width_,
                           std::min(loops_.panel, width_ - column), panel(direction, gate, column));
      }
    });
  }

  // The first batch entry of one of `count` parts, which have nearly equal numbers of rows in the
  // sequence.
  int64_t first_member(int64_t part, int64_t count) const {
    const auto is_early = [&](int64_t member) {
      int64_t rows = 0;
      for (int64_t time = 0; time < steps(); ++time)
        rows += std::min(member, starts_[time + 1] - starts_[time]);
      return rows * count < rows_ * part;
    };
    if (part == count) return batch_;
    const auto members = std::views::iota(int64_t{0}, batch_);
    return static_cast<int64_t>(std::ranges::partition_point(members, is_early) - members.begin());
  }

  std::vector<Share> find_shares(int64_t threads) const {
    const int64_t wanted = divide_up(threads, directions_);
    const int64_t step_products = std::max(batch_, kStripRows) * weight_floats();
    const int64_t most_columns =
        std::clamp<int64_t>(step_products / (kStepProducts * loops_.lanes), 1, panels());
    // A thread with few rows is bound by loading its weights, so it is faster with fewer columns
    // instead.
    const int64_t least_rows = weight_floats() > kCachedWeights ? 2 * kStripRows : 2;
    const int64_t plenty = std::clamp<int64_t>(batch_ / least_rows, 1, wanted);
    const Parts columns{width_, loops_.panel, std::min(most_columns, divide_up(wanted, plenty))};
    const int64_t row_parts = std::min(batch_, wanted / columns.count);

    std::vector<Share> shares;
    for (int64_t direction = 0; direction < directions_; ++direction) {
      for (int64_t part = 0; part < row_parts; ++part) {
        const int64_t first = first_member(part, row_parts);
        const Range rows{first, first_member(part + 1, row_parts) - first};
        for (int64_t at = 0; rows.count > 0 && at < columns.count; ++at)
          shares.push_back({direction, rows, columns[at]});
      }
    }
    return shares;
  }

  int64_t slots_;
  bool is_backward_;
  std::vector<int64_t> starts_;
  c10::DataPtr memory_;  // the packed weights, and then the state
};

// A step multiplies one copy of the hidden vectors, while it writes the other for the next.
class ForwardRecurrence : Recurrence {
 public:
  explicit ForwardRecurrence(const HandwrittenCall& call)
      : Recurrence(call, /*is_backward=*/false, /*spare_slots=*/2) {}

  void run() const {
    run_phases([&](const Share& share, int64_t phase) {
      if (phase == 0) {
        for (int64_t state = 0; state < states_; ++state) load_slot(share, state, state);
        for (const int64_t step : {0, 1}) load_slot(share, 0, operand_slot(step));
      } else if (phase <= steps()) {
        advance(share, phase - 1);
      } else {
        store_states(share);
      }
    });
  }

 private:
  int64_t operand_slot(int64_t step) const { return states_ + step % 2; }

  void advance(const Share& share, int64_t step) const {
    alignas(64) std::array<float, kCellGroupRows * kMaxGatesOfPanel> sums;  // NOLINT(*-member-init)
    const CellRows projections{sums.data(), parts_.gates * loops_.panel};
    const int64_t direction = share.direction;
    const float* bias = call_.data(kBiases + direction);
    const Active now = active(share, step);
    for_blocks(now.rows, share.columns, [&](Range rows, Range columns) {
      const int64_t row = now.first_in_sequence + rows.first - now.rows.first;
      const CellAdvance cells{projections, bias == nullptr ? nullptr : bias + columns.first,
                              rows_of(kInputs + direction, 0, row, columns.first),
                              rows_of(kOutput, 0, row, direction * width_ + columns.first),
                              rows_of(kSaved, direction, row, columns.first)};
      for (int64_t gate = 0; gate < parts_.gates; ++gate) {
        Neighbours neighbours{.loaded = {cells.inputs.data + gate * width_, cells.inputs.stride}};
        if (cells.saved.data != nullptr)
          neighbours.stored = {cells.saved.data + gate * width_, cells.saved.stride};
        multiply(
            slot(direction, operand_slot(step), rows.first, 0), direction, gate, columns.first,
            {projections.data + gate * loops_.panel, projections.stride, rows.count, columns.count},
            neighbours);
      }
      const CellState own = state(direction, rows, columns);
      cell_loops_.advance(own, cells);
      copy(own.hidden, slot(direction, operand_slot(step + 1), rows.first, columns.first),
           rows.count, columns.count);
    });
  }
};

class BackwardRecurrence : Recurrence {
 public:
  explicit BackwardRecurrence(const HandwrittenCall& call)
      : Recurrence(call, /*is_backward=*/true, /*spare_slots=*/0) {}

  void run() const {
    run_phases([&](const Share& share, int64_t phase) {
      for (int64_t state = 0; phase == 0 && state < states_; ++state)
        load_slot(share, state, state);
      if (phase > 0 && phase <= steps()) pass_through_weights(share, phase - 1);
      if (phase < steps()) retreat(share, phase);
      if (phase > steps()) store_states(share);
    });
  }

 private:
  void retreat(const Share& share, int64_t step) const {
    const int64_t direction = share.direction;
    const int64_t column = share.columns.first;
    const auto [rows, row] = active(share, step);
    cell_loops_.retreat(
        state(direction, rows, share.columns),
        {rows_of(kOutput, 0, row, direction * width_ + column),
         rows_of(kSaved, direction, row, column), rows_of(kGradients, direction, row, column)});
  }

  void pass_through_weights(const Share& share, int64_t step) const {
    const Active now = active(share, step);
    for_blocks(now.rows, share.columns, [&](Range rows, Range columns) {
      const int64_t row = now.first_in_sequence + rows.first - now.rows.first;
      const CellRows sums = slot(share.direction, 0, rows.first, columns.first);
      for (int64_t gate = 0; gate < parts_.gates; ++gate) {
        const int64_t part = parts_.gradients - parts_.gates + gate;
        multiply(rows_of(kGradients, share.direction, row, part * width_), share.direction, gate,
                 columns.first, {sums.data, sums.stride, rows.count, columns.count}, {});
      }
    });
  }
};

}  // namespace

bool recur(const HandwrittenCall& call) {
  ForwardRecurrence(call).run();
  return true;
}

bool find_recurrence_gradients(const HandwrittenCall& call) {
  BackwardRecurrence(call).run();
  return true;
}

}  // namespace kiln::cpu
