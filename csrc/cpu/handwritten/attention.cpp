// Attention, a block of queries at a time. Only that block's scores are stored, and they stay in
// the cache.
#include "cpu/handwritten/attention.h"

#include <algorithm>
#include <utility>

#include "cpu/handwritten/blocked_matmul.h"
#include "cpu/handwritten/recoded.h"
#include "cpu/threads.h"

namespace kiln::cpu {
namespace attention {
namespace {

constexpr int64_t kForwardRows = 4 * kStripRows;
// The keys' and values' gradients are read and written once for each block.
constexpr int64_t kBackwardRows = 8 * kStripRows;

// [batch, head, row, column]
struct Heads {
  float* data = nullptr;
  std::array<int64_t, 4> strides{};

  float* at(int64_t batch, int64_t head, int64_t row) const {
    return data + batch * strides[0] + head * strides[1] + row * strides[2];
  }
  Matrix matrix(int64_t batch, int64_t head, int64_t row = 0) const {
    return {at(batch, head, row), strides[2], strides[3]};
  }
};

// A block of one head's queries.
struct Queries {
  int64_t batch;
  int64_t head;
  Range rows;
  int64_t keys;  // later keys are masked for all of these queries
};

class Attention {
 public:
  explicit Attention(const HandwrittenCall& call) : call_(call), loops_(call.loops) {
    const std::vector<Array>& arrays = call.handwritten.arrays;
    batches_ = arrays[Query].sizes[0];
    heads_ = arrays[Query].sizes[1];
    length_ = arrays[Query].sizes[2];
    width_ = arrays[Query].sizes[3];
    keys_ = arrays[Key].sizes[2];
    group_ = heads_ / arrays[Key].sizes[1];
    for (size_t index = 0; index < arrays.size(); ++index) {
      if (!arrays[index]) continue;
      views_[index].data = call.data(index);
      std::ranges::copy(arrays[index].strides, views_[index].strides.begin());
    }
    kept_ = static_cast<float>(1 - std::bit_cast<double>(call.params[0]));
    scale_ = scale_of(call);
    line_ = skewed_row_floats(keys_);
    padded_width_ = round_up(width_, loops_.panel);
    in_parallel_ = call.is_worth_threads(batches_ * heads_ * std::max(length_, kReadCost / group_) *
                                         keys_ * 2 * width_);
  }

  void forward() const {
    const int64_t blocks = divide_up(length_, kForwardRows);
    const int64_t wanted = in_parallel_ ? divide_up(4 * thread_count(), batches_ * heads_) : 1;
    // Each task packs the keys, so it takes four blocks unless that leaves threads idle.
    const int64_t most = std::max(divide_up(blocks, 4), divide_up(wanted, 2));
    const int64_t rows = divide_up(blocks, std::min(wanted, most)) * kForwardRows;
    const int64_t parts = divide_up(length_, rows);
    for_tasks(batches_ * heads_ * parts, in_parallel_, [&](int64_t task) {
      // Later queries see more keys, so they go first.
      const int64_t first = (parts - 1 - task % parts) * rows;
      attend(unmasked(task / parts / heads_, task / parts % heads_,
                      {first, std::min(rows, length_ - first)}));
    });
  }

  void backward() const {
    const int64_t key_heads = heads_ / group_;
    for_tasks(batches_ * key_heads, in_parallel_,
              [&](int64_t task) { differentiate(task / key_heads, task % key_heads); });
  }

 private:
  int64_t keys_seen(const Queries& queries, int64_t row) const {
    return call_.handwritten.is_causal ? std::min(queries.keys, row + 1) : queries.keys;
  }
  int64_t keys_seen(const Queries& queries) const {
    return keys_seen(queries, queries.rows.first + queries.rows.count - 1);
  }

  // The part of a static cache that is not yet filled is never read.
  Queries unmasked(int64_t batch, int64_t head, Range rows) const {
    const Heads& mask = views_[Mask];
    if (mask.data == nullptr || mask.strides[3] != 1) return {batch, head, rows, keys_};
    int64_t seen = 1;
    for (int64_t row = rows.first + rows.count; row-- > rows.first && seen < keys_;)
      seen += loops_.unmasked_length(typed({mask.at(batch, head, row) + seen, 0, 1}), keys_ - seen);
    return {batch, head, rows, seen};
  }

  void multiply(const Matrix& left, Panels right, int64_t k, const Block& out,
                bool accumulates = false) const {
    for (int64_t first = 0; first < k; first += kMaxKStep) {
      loops_.multiply(strips_of(starting_at(left, 0, first)), right, std::min(kMaxKStep, k - first),
                      out, accumulates || first > 0, {});
      right.data += kMaxKStep * right.k_stride;
    }
  }

  // Scales and masks one query's scores, and returns the largest. `spare` has room for a row.
  float adjust(const Queries& queries, int64_t row, float* scores, float* spare) const {
    const int64_t count = keys_seen(queries, row);
    const float* bias = nullptr;
    if (const Heads& mask = views_[Mask]; mask.data != nullptr) {
      bias = mask.at(queries.batch, queries.head, row);
      if (mask.strides[3] != 1) {
        loops_.copy({bias, 0, mask.strides[3]}, {spare, 0, 1, count});
        bias = spare;
      }
    }
    const float largest = loops_.adjust(scores, count, scale_, bias);
    // The block's matmuls also cover the keys that only later queries see.
    const int64_t end = round_up(keys_seen(queries), loops_.lanes);
    std::fill(scores + round_up(count, loops_.lanes), scores + end, 0.0F);
    return largest;
  }

  // Writes one query's dropout multipliers to `spare` and returns it, or null without dropout.
  const float* draw(const Queries& queries, int64_t row, float* spare) const {
    if (views_[Seed].data == nullptr) return nullptr;
    const int64_t index = ((queries.batch * heads_ + queries.head) * length_ + row) * keys_;
    loops_.draw(spare, keys_seen(queries, row), index, *call_.data<uint64_t>(Seed), kept_);
    return spare;
  }

  void write(const Block& block, ArrayIndex index, int64_t batch, int64_t head, int64_t row) const {
    const Heads& to = views_[index];
    float* first = to.at(batch, head, row);
    if (to.strides[3] == 1 || block.columns == 1) {
      loops_.copy(matrix_of(block), {first, to.strides[2], block.rows, block.columns});
    } else {
      loops_.copy(transposed(matrix_of(block)), {first, to.strides[3], block.columns, block.rows});
    }
  }

  void attend(const Queries& task) const {
    const auto [batch, head, rows, unmasked_keys] = task;
    const Matrix keys = views_[Key].matrix(batch, head / group_);
    const Matrix values = views_[Value].matrix(batch, head / group_);
    const int64_t seen = keys_seen(task);
    Census::note_size(rows.count * seen * 2 * width_);
    const ScratchArrays<5> scratch({width_ * round_up(seen, loops_.panel), seen * padded_width_,
                                    std::min(rows.count, kForwardRows) * line_,
                                    kForwardRows * padded_width_, line_});
    const auto [key_memory, value_memory, score_memory, sum_memory, spare] = scratch.arrays();
    const Panels packed_keys = loops_.pack_panels(transposed(keys), width_, seen, key_memory);
    const Panels packed_values = loops_.pack_panels(values, seen, width_, value_memory);

    for (int64_t first = rows.first; first < rows.first + rows.count; first += kForwardRows) {
      const Queries block =
          unmasked(batch, head, {first, std::min(kForwardRows, rows.first + rows.count - first)});
      const Block scores{score_memory, line_, block.rows.count, keys_seen(block)};
      multiply(views_[Query].matrix(batch, head, first), packed_keys, width_, scores);
      const std::array<float, kForwardRows> totals = weigh(block, scores, spare);
      const Block sums{sum_memory, padded_width_, block.rows.count, width_};
      multiply(matrix_of(scores), packed_values, scores.columns, sums);
      for (int64_t row = 0; row < sums.rows; ++row)
        loops_.scale(sums.data + row * sums.row_stride, width_, 1 / totals[row]);
      write(sums, Output, batch, head, first);
    }
  }

  // Turns scores into weights, and returns what each row of them has yet to be divided by. A query
  // whose keys are all masked gives zeros, as in eager.
  std::array<float, kForwardRows> weigh(const Queries& block, const Block& scores,
                                        float* spare) const {
    std::array<float, kForwardRows> shifts{};
    std::array<float, kForwardRows> totals{};
    for (int64_t at = 0; at < scores.rows; ++at) {
      shifts[at] = shift_for(adjust(block, block.rows.first + at, scores.data + at * line_, spare));
    }
    for (int64_t at = 0; at < scores.rows; ++at) {
      const int64_t row = block.rows.first + at;
      totals[at] = loops_.exponentiate(scores.data + at * line_, keys_seen(block, row), shifts[at],
                                       draw(block, row, spare));
    }
    for (int64_t at = 0; at < scores.rows; ++at) {
      if (totals[at] == 0) totals[at] = 1;
      *views_[LogSum].at(block.batch, block.head, block.rows.first + at) =
          shifts[at] + std::log(totals[at]);
    }
    return totals;
  }

  // All heads that share these keys add to their gradient, in order.
  void differentiate(int64_t batch, int64_t key_head) const {
    const int64_t across = width_ * round_up(keys_, loops_.panel);
    const int64_t down = keys_ * padded_width_;
    const int64_t block_rows = kBackwardRows * padded_width_;
    const ScratchArrays<10> scratch({across, across, down, down, down, kBackwardRows * line_,
                                     kBackwardRows * line_, block_rows, block_rows, line_});
    const auto [transposed_key_memory, transposed_value_memory, key_memory, key_grad_memory,
                value_grad_memory, weight_memory, grad_memory, packed, query_grad_memory, spare] =
        scratch.arrays();
    const Matrix keys = views_[Key].matrix(batch, key_head);
    const Panels transposed_keys =
        loops_.pack_panels(transposed(keys), width_, keys_, transposed_key_memory);
    const Panels transposed_values = loops_.pack_panels(
        transposed(views_[Value].matrix(batch, key_head)), width_, keys_, transposed_value_memory);
    const Panels packed_keys = loops_.pack_panels(keys, keys_, width_, key_memory);
    std::fill_n(key_grad_memory, down, 0.0F);
    std::fill_n(value_grad_memory, down, 0.0F);

    for (int64_t head = key_head * group_; head < (key_head + 1) * group_; ++head) {
      for (int64_t first = 0; first < length_; first += kBackwardRows) {
        const Queries block{batch, head, {first, std::min(kBackwardRows, length_ - first)}, keys_};
        const int64_t rows = block.rows.count;
        const int64_t seen = keys_seen(block);
        const Matrix queries = views_[Query].matrix(batch, head, first);
        const Matrix output_grads = views_[OutputGrad].matrix(batch, head, first);
        const Block weights{weight_memory, line_, rows, seen};
        const Block grads{grad_memory, line_, rows, seen};
        multiply(queries, transposed_keys, width_, weights);
        multiply(output_grads, transposed_values, width_, grads);
        differentiate_scores(block, weights, grads, spare);

        multiply(transposed(matrix_of(weights)),
                 loops_.pack_panels(output_grads, rows, width_, packed), rows,
                 {value_grad_memory, padded_width_, seen, width_}, /*accumulates=*/true);
        multiply(transposed(matrix_of(grads)), loops_.pack_panels(queries, rows, width_, packed),
                 rows, {key_grad_memory, padded_width_, seen, width_}, /*accumulates=*/true);
        const Block query_grads{query_grad_memory, padded_width_, rows, width_};
        multiply(matrix_of(grads), packed_keys, seen, query_grads);
        write(query_grads, QueryGrad, batch, head, first);
      }
    }
    write({key_grad_memory, padded_width_, keys_, width_}, KeyGrad, batch, key_head, 0);
    write({value_grad_memory, padded_width_, keys_, width_}, ValueGrad, batch, key_head, 0);
  }

  // The gradient of a query's weights, averaged by those weights.
  float mean_grad(const Queries& block, int64_t row) const {
    const Matrix output = views_[Output].matrix(block.batch, block.head, row);
    const Matrix grad = views_[OutputGrad].matrix(block.batch, block.head, row);
    float sum = 0;
    if (output.column_stride == 1 && grad.column_stride == 1) {
      loops_.dots(output, typed(grad), width_, {&sum, 0, 1, 1});
      return sum;
    }
    for (int64_t at = 0; at < width_; ++at)
      sum += output.data[at * output.column_stride] * grad.data[at * grad.column_stride];
    return sum;
  }

  // ATen's operator recomputes the weights from the logsumexp, so its lowering must too. The
  // operator with dropout replaces eager's softmax, and normalizes again, because with a mask value
  // such as -1e9 the logsumexp has no digits left for the sum.
  void restore_weights(const Queries& block, int64_t row, float* scores, float* spare) const {
    const int64_t count = keys_seen(block, row);
    const float largest = adjust(block, row, scores, spare);
    if (views_[Seed].data == nullptr) {
      loops_.exponentiate(scores, count, *views_[LogSum].at(block.batch, block.head, row), nullptr);
      return;
    }
    const float total = loops_.exponentiate(scores, count, shift_for(largest), nullptr);
    if (total != 0) loops_.scale(scores, count, 1 / total);
  }

  // From the scores and the weights' gradients, to the weights and the scores' gradients.
  void differentiate_scores(const Queries& block, const Block& scores, const Block& grads,
                            float* spare) const {
    for (int64_t at = 0; at < scores.rows; ++at) {
      const int64_t row = block.rows.first + at;
      const int64_t count = keys_seen(block, row);
      float* weights = scores.data + at * line_;
      float* row_grads = grads.data + at * line_;
      restore_weights(block, row, weights, spare);
      loops_.differentiate(weights, row_grads, count, mean_grad(block, row), scale_,
                           draw(block, row, spare));
      std::fill(row_grads + count, row_grads + grads.columns, 0.0F);
    }
  }

  const HandwrittenCall& call_;
  const VectorLoops& loops_;
  std::array<Heads, ValueGrad + 1> views_;
  int64_t batches_;
  int64_t heads_;
  int64_t group_;  // of heads that share their keys and values
  int64_t length_;
  int64_t keys_;
  int64_t width_;
  int64_t padded_width_;
  int64_t line_;  // the floats from one query's scores to the next's
  float scale_;
  float kept_;
  bool in_parallel_;
};

// Each element is used by many multiplications, so widening all of them first costs little.
void run_on_floats(const HandwrittenCall& call, void (Attention::*pass)() const) {
  if (call.has_only_floats()) {
    (Attention(call).*pass)();
    return;
  }
  const std::vector<Array>& arrays = call.handwritten.arrays;
  Recoded recoded(call, Word::Float);
  for (size_t array = 0; array < arrays.size(); ++array) {
    if (array != Seed) recoded.convert(array);
  }
  (Attention(recoded.call()).*pass)();
  for (size_t array = 0; array < arrays.size(); ++array) {
    if (arrays[array].address.is_written) recoded.write_back(array);
  }
}

}  // namespace
}  // namespace attention

bool attend(const HandwrittenCall& call) {
  if (attention::is_decoding(call)) {
    attention::decode(call);
  } else {
    attention::run_on_floats(call, &attention::Attention::forward);
  }
  return true;
}

bool find_attention_gradients(const HandwrittenCall& call) {
  attention::run_on_floats(call, &attention::Attention::backward);
  return true;
}

}  // namespace kiln::cpu
