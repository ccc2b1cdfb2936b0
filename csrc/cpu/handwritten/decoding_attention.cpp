// Attention for a few queries. It reads each key and value once, in place and in its own dtype, for
// all the heads that share it.
#include <algorithm>
#include <array>

#include "cpu/handwritten/attention.h"
#include "cpu/memory_pool.h"
#include "cpu/threads.h"

namespace kiln::cpu::attention {
namespace {

constexpr int64_t kMaxQueries = 4;
// The keys are split into runs by their number alone, so the sums do not depend on the threads.
constexpr int64_t kRunKeys = 64;
constexpr int64_t kMaxKeyRuns = 64;

class Decoding {
 public:
  explicit Decoding(const HandwrittenCall& call)
      : call_(call),
        loops_(call.loops),
        arrays_(call.handwritten.arrays),
        key_heads_(arrays_[Key].sizes[1]),
        group_(arrays_[Query].sizes[1] / key_heads_),
        length_(arrays_[Query].sizes[2]),
        width_(arrays_[Query].sizes[3]),
        rows_(group_ * length_),
        line_(round_up(width_ + 2, kMaxLanes)),
        keys_(unmasked_keys()),
        run_(std::max(kRunKeys, round_up(divide_up(keys_, kMaxKeyRuns), kMaxLanes))),
        runs_(divide_up(keys_, run_)) {}

  void run() const {
    const int64_t heads = arrays_[Query].sizes[0] * key_heads_;
    // The weights have evicted the keys from the caches, so reading the keys takes several times as
    // long.
    const bool in_parallel =
        call_.is_worth_threads(heads * std::max(rows_, 4 * kReadCost) * keys_ * 2 * width_);
    const c10::DataPtr memory =
        MemoryPool::instance().allocate(heads * runs_ * rows_ * line_ * int64_t{sizeof(float)});
    auto* const parts = static_cast<float*>(memory.get());
    for_tasks(heads * runs_, in_parallel, [&](int64_t task) {
      sum_run(task / runs_, task % runs_ * run_, parts + task * rows_ * line_);
    });
    for_ranges(heads * rows_, call_.is_worth_threads(heads * runs_ * rows_ * line_ * kReadCost),
               [&](int64_t row, int64_t end) {
                 for (; row < end; ++row) {
                   const int64_t head = row / rows_;
                   join_runs(head, row % rows_,
                             parts + (head * runs_ * rows_ + row % rows_) * line_);
                 }
               });
  }

 private:
  // `head` is a flat index over the batch and the key heads, and `row` is one over the queries of
  // the heads that share those keys.
  int64_t offset_of(ArrayIndex index, int64_t head, int64_t row) const {
    const Dims& strides = arrays_[index].strides;
    return head / key_heads_ * strides[0] +
           (head % key_heads_ * group_ + row / length_) * strides[1] + row % length_ * strides[2];
  }
  TypedMatrix row_of(ArrayIndex index, int64_t head, int64_t row) const {
    return moved(call_.matrix(index, 2, 3), offset_of(index, head, row));
  }
  TypedMatrix cached(ArrayIndex index, int64_t head, int64_t key) const {
    const Dims& strides = arrays_[index].strides;
    return moved(call_.matrix(index, 2, 3), head / key_heads_ * strides[0] +
                                                head % key_heads_ * strides[1] + key * strides[2]);
  }

  // The part of a static cache that is not yet filled is never read.
  int64_t unmasked_keys() const {
    const int64_t keys = arrays_[Key].sizes[2];
    const Array& mask = arrays_[Mask];
    if (!mask || mask.strides[3] != 1) return keys;
    const auto distinct = [&](size_t dim) { return mask.strides[dim] == 0 ? 1 : mask.sizes[dim]; };
    int64_t seen = 1;
    for (int64_t batch = 0; batch < distinct(0); ++batch) {
      for (int64_t head = 0; head < distinct(1); ++head) {
        for (int64_t row = 0; row < distinct(2); ++row) {
          const int64_t offset =
              batch * mask.strides[0] + head * mask.strides[1] + row * mask.strides[2];
          seen +=
              loops_.unmasked_length(moved(call_.matrix(Mask, 2, 3), offset + seen), keys - seen);
        }
      }
    }
    return seen;
  }

  // Leaves a line for each row: its weighted values, its largest score, and the sum of its weights.
  void sum_run(int64_t head, int64_t first_key, float* part) const {
    const int64_t count = std::min(run_, keys_ - first_key);
    Census::note_size(rows_ * count * 2 * width_);
    const ScratchArrays<4> scratch({rows_ * line_, rows_ * run_, run_, 2 * rows_});
    const auto [queries, score_memory, bias, summaries] = scratch.arrays();
    for (int64_t row = 0; row < rows_; ++row) {
      loops_.encode_along(row_of(Query, head, row), width_, Word::Float,
                          {queries + row * line_, 0, 1, width_});
    }
    const TypedMatrix values = cached(Value, head, first_key);
    for (int64_t key = 0; key < std::min(count, kRunKeys); ++key) {
      for (int64_t at = 0; at < width_ * bytes_of(values.element); at += sizeof(Scratch::CacheLine))
        __builtin_prefetch(starting_at(values, key, 0).data + at, 0, 2);
    }
    const Block scores{score_memory, run_, rows_, count};
    loops_.dots({queries, line_, 1}, cached(Key, head, first_key), width_, scores);
    for (int64_t row = 0; row < rows_; ++row) {
      if (arrays_[Mask]) {
        loops_.encode_along(starting_at(row_of(Mask, head, row), 0, first_key), count, Word::Float,
                            {bias, 0, 1, count});
      }
      float* weights = scores.data + row * run_;
      const float largest =
          loops_.adjust(weights, count, scale_of(call_), arrays_[Mask] ? bias : nullptr);
      summaries[2 * row] = largest;
      summaries[2 * row + 1] = loops_.exponentiate(weights, count, shift_for(largest), nullptr);
    }
    loops_.weigh_rows(matrix_of(scores), values, count, {part, line_, rows_, width_},
                      /*accumulates=*/false);
    for (int64_t row = 0; row < rows_; ++row)
      std::copy_n(summaries + 2 * row, 2, part + row * line_ + width_);
  }

  // A query whose keys are all masked gives zeros, as in eager.
  void join_runs(int64_t head, int64_t row, const float* parts) const {
    const int64_t next = rows_ * line_;
    alignas(64) std::array<float, kMaxKeyRuns> factors;  // NOLINT(*-member-init)
    for (int64_t run = 0; run < runs_; ++run) factors[run] = parts[run * next + width_];
    const float shift = shift_for(loops_.adjust(factors.data(), runs_, 1, nullptr));
    loops_.exponentiate(factors.data(), runs_, shift, nullptr);
    float total = 0;
    for (int64_t run = 0; run < runs_; ++run)
      total += factors[run] * parts[run * next + width_ + 1];
    if (total == 0) total = 1;

    const ScratchArrays<1> scratch({line_});
    const Block sums{scratch.arrays()[0], 0, 1, width_};
    loops_.weigh_rows({factors.data(), 0, 1}, typed({parts, next, 1}), runs_, sums,
                      /*accumulates=*/false);
    loops_.scale(sums.data, width_, 1 / total);
    const int64_t offset = offset_of(Output, head, row);
    if (const Element element = call_.element(Output); element == Element::Float) {
      std::copy_n(sums.data, width_, call_.data(Output) + offset);
    } else {
      loops_.narrow(sums.data, width_, element,
                    call_.data<std::byte>(Output) + offset * bytes_of(element));
    }
    call_.data(LogSum)[offset_of(LogSum, head, row)] = shift + std::log(total);
  }

  const HandwrittenCall& call_;
  const VectorLoops& loops_;
  const std::vector<Array>& arrays_;
  int64_t key_heads_;
  int64_t group_;  // of heads that share their keys and values
  int64_t length_;
  int64_t width_;
  int64_t rows_;
  int64_t line_;
  int64_t keys_;
  int64_t run_;
  int64_t runs_;
};

}  // namespace

bool is_decoding(const HandwrittenCall& call) {
  const std::vector<Array>& arrays = call.handwritten.arrays;
  return arrays[Query].sizes[2] <= kMaxQueries && !arrays[Seed] && !call.handwritten.is_causal &&
         arrays[Key].strides[3] == 1 && arrays[Value].strides[3] == 1 &&
         arrays[Output].strides[3] == 1;
}

void decode(const HandwrittenCall& call) { Decoding(call).run(); }

}  // namespace kiln::cpu::attention
