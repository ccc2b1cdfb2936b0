// A grouped matmul, whose group offsets are run-time data. Each group is an ordinary matmul.
#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/handwritten/blocked_matmul.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kNoGroup = -1;
constexpr int64_t kZeroRows = 48;
constexpr int64_t kZeroColumns = 512;
// A group runs on one thread if each thread's share of the work is at least this many times its
// size.
constexpr int64_t kGroupsOfThread = 2;

// A block of the result, and what is summed for it.
struct GroupBlock {
  int64_t group;
  Range rows;
  Range columns;
  Range k;

  int64_t work() const {
    return std::max(rows.count, kReadCost) * columns.count * std::max<int64_t>(k.count, 1);
  }
};

class GroupedMatmul {
 public:
  explicit GroupedMatmul(const HandwrittenCall& call)
      : call_(call), left_(call.handwritten.arrays[0]), right_(call.handwritten.arrays[1]) {}

  bool run() const {
    std::vector<GroupBlock> blocks = find_blocks();
    int64_t work = 0;
    for (const GroupBlock& block : blocks) work += block.work();
    const bool in_parallel = call_.is_worth_threads(work);
    const int64_t most = work / (kGroupsOfThread * thread_count());
    const auto large =
        std::ranges::partition(blocks, [&](const GroupBlock& each) { return each.work() <= most; });

    std::atomic<bool> has_failed{false};
    for_tasks(large.begin() - blocks.begin(), in_parallel, [&](int64_t task) {
      if (!multiply(blocks[task], /*may_use_threads=*/false)) has_failed = true;
    });
    for (const GroupBlock& block : large) {
      if (!multiply(block, /*may_use_threads=*/true)) has_failed = true;
    }
    return !has_failed;
  }

 private:
  static bool is_stack(const Array& array) { return array.sizes.size() == 3; }
  int64_t group_count() const { return call_.handwritten.arrays[2].sizes[0]; }
  int64_t row_count() const { return left_.sizes.end()[-2]; }

  // Eager slices, so a negative offset counts from the end, and one outside is clamped.
  Range range_of(int64_t group, int64_t size) const {
    const auto end_of = [&](int64_t index) {
      const int64_t offset = index < 0 ? 0 : call_.data<const int32_t>(2)[index];
      return std::clamp<int64_t>(offset < 0 ? offset + size : offset, 0, size);
    };
    return {end_of(group - 1), std::max<int64_t>(end_of(group) - end_of(group - 1), 0)};
  }

  // Each element of the result is in exactly one block.
  std::vector<GroupBlock> find_blocks() const {
    const GroupBlock whole{
        kNoGroup, {0, row_count()}, {0, call_.handwritten.columns}, {0, left_.sizes.back()}};
    if (is_stack(left_)) return cut_result(whole, &GroupBlock::columns);
    if (is_stack(right_)) return cut_result(whole, &GroupBlock::rows);
    std::vector<GroupBlock> blocks;
    blocks.reserve(group_count());
    for (int64_t group = 0; group < group_count(); ++group)
      blocks.push_back({group, whole.rows, whole.columns, range_of(group, whole.k.count)});
    return blocks;
  }

  // If offsets decrease, groups overlap. The last group that covers a line wins, as in eager.
  std::vector<GroupBlock> cut_result(const GroupBlock& whole, Range GroupBlock::* lines) const {
    const int64_t size = (whole.*lines).count;
    std::vector<int64_t> owners(size, kNoGroup);
    for (int64_t group = 0; group < group_count(); ++group) {
      const Range range = range_of(group, size);
      std::fill_n(owners.begin() + range.first, range.count, group);
    }
    std::vector<GroupBlock> blocks;
    for (int64_t line = 0; line < size; ++line) {
      if (line == 0 || owners[line] != owners[line - 1]) {
        blocks.push_back(whole);
        blocks.back().group = owners[line];
        blocks.back().*lines = {line, 0};
      }
      ++(blocks.back().*lines).count;
    }
    return blocks;
  }

  // A batch of one matrix. `address` moves to its first element.
  static Array part_of(const Array& array, int64_t group, Range rows, Range columns,
                       int64_t& address) {
    Array part = array;
    part.sizes = {1, rows.count, columns.count};
    if (!is_stack(array)) part.strides.insert(part.strides.begin(), 0);
    const Dims& strides = part.strides;
    address += (group * strides[0] + rows.first * strides[1] + columns.first * strides[2]) *
               item_bytes(array.dtype);
    return part;
  }

  bool multiply(const GroupBlock& block, bool may_use_threads) const {
    const bool gives_stack = !is_stack(left_) && !is_stack(right_);
    const Corner origin{gives_stack ? block.group * row_count() : block.rows.first,
                        block.columns.first};
    if (block.group == kNoGroup || block.k.count == 0) return give_zeros(block, origin);

    c10::SmallVector<int64_t, 36> addresses(call_.addresses.begin(), call_.addresses.end() - 1);
    const Handwritten handwritten{
        .dtype = call_.handwritten.dtype,
        .arrays = {part_of(left_, block.group, block.rows, block.k, addresses.end()[-2]),
                   part_of(right_, block.group, block.k, block.columns, addresses.back())},
        .columns = block.columns.count};
    const HandwrittenCall call{.handwritten = handwritten,
                               .epilogue = call_.epilogue,
                               .geometry = call_.geometry,
                               .addresses = addresses,
                               .params = call_.params,
                               .loops = call_.loops,
                               .may_use_threads = may_use_threads};
    return multiply_matrices_at(call, origin);
  }

  bool give_zeros(const GroupBlock& block, Corner origin) const {
    Epilogue epilogue(call_);
    const ScratchArrays<2> scratch(
        {kZeroColumns, epilogue.spare_floats(kZeroRows, kZeroColumns, /*is_transposed=*/false)});
    const auto [zeros, spare] = scratch.arrays();
    std::fill_n(zeros, kZeroColumns, 0.0F);
    for (int64_t row = 0; row < block.rows.count; row += kZeroRows) {
      for (int64_t column = 0; column < block.columns.count; column += kZeroColumns) {
        epilogue.finish({zeros, 0, std::min(kZeroRows, block.rows.count - row),
                         std::min(kZeroColumns, block.columns.count - column)},
                        {origin.row + row, origin.column + column}, /*is_transposed=*/false, spare);
      }
    }
    return epilogue.passed_checks();
  }

  const HandwrittenCall& call_;
  const Array& left_;
  const Array& right_;
};

}  // namespace

bool multiply_groups(const HandwrittenCall& call) { return GroupedMatmul(call).run(); }

}  // namespace kiln::cpu
