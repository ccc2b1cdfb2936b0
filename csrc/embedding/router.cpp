#include "embedding/router.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "embedding/integers.h"

namespace kiln::embedding {
namespace {

std::span<int64_t> allocate(at::Tensor& tensor, at::IntArrayRef sizes) {
  tensor = at::empty(sizes, at::kLong);
  return {tensor.data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

}  // namespace

Router::Router(Config config, std::vector<Placement> placements,
               std::vector<std::vector<int64_t>> served)
    : config_(std::move(config)), placements_(std::move(placements)), served_(std::move(served)) {}

template <typename Action>
void Router::for_ids(const Batch& batch, const Action& action) const {
  std::vector<int64_t> first_bags(served_.size());
  for (int64_t feature = 0; feature < std::ssize(config_.feature_tables); ++feature) {
    for (size_t rank = 0; rank < served_.size(); ++rank) {
      const auto place = std::ranges::lower_bound(served_[rank], feature);
      first_bags[rank] = (place - served_[rank].begin()) * batch.samples;
    }
    const auto [first_rank, block_rows] = placements_[config_.feature_tables[feature]];
    const std::span<const int64_t> bags = batch.bags(feature);
    for (int64_t sample = 0; sample < batch.samples; ++sample) {
      for (int64_t at = bags[sample]; at < bags[sample + 1]; ++at) {
        const int64_t id = batch.ids[at];
        if (id == kDropped) continue;
        const int64_t block = id < block_rows ? 0 : id / block_rows;
        const int64_t rank = first_rank + block;
        action(rank, first_bags[rank] + sample, at, id - block * block_rows);
      }
    }
  }
}

Outgoing Router::split(const at::Tensor& ids, const at::Tensor& offsets) const {
  Batch batch;
  batch.assign(config_, as_integers(checked_integers(ids, "indices")),
               as_integers(checked_integers(offsets, "offsets")));
  Outgoing out{.id_counts = std::vector<int64_t>(served_.size()),
               .dropped = batch.dropped,
               .complaint = batch.complaint};
  for_ids(batch, [&](int64_t rank, auto... /*unused*/) { ++out.id_counts[rank]; });

  const int64_t kept = std::reduce(out.id_counts.begin(), out.id_counts.end());
  int64_t bags = 0;
  for (const auto& features : served_) bags += std::ssize(features) * batch.samples;
  struct Cursor {
    int64_t* lengths;
    int64_t* ids;
    int64_t* positions;
  };
  std::vector<Cursor> cursors;
  int64_t* message = allocate(out.messages, {bags + kept}).data();
  int64_t* positions = allocate(out.positions, {kept}).data();
  for (size_t rank = 0; rank < served_.size(); ++rank) {
    int64_t* first_id = std::fill_n(message, std::ssize(served_[rank]) * batch.samples, 0);
    cursors.push_back({message, first_id, positions});
    message = first_id + out.id_counts[rank];
    positions += out.id_counts[rank];
  }
  for_ids(batch, [&](int64_t rank, int64_t bag, int64_t position, int64_t id) {
    Cursor& cursor = cursors[rank];
    ++cursor.lengths[bag];
    *cursor.ids++ = id;
    *cursor.positions++ = position;
  });

  const auto lengths = allocate(out.lengths, {std::ssize(config_.feature_tables), batch.samples});
  for (size_t bag = 0; bag < lengths.size(); ++bag) {
    lengths[bag] = std::count_if(batch.ids.begin() + batch.offsets[bag],
                                 batch.ids.begin() + batch.offsets[bag + 1],
                                 [](int64_t id) { return id != kDropped; });
  }
  return out;
}

Incoming Router::join(int64_t rank, const at::Tensor& messages,
                      const std::vector<int64_t>& samples) const {
  struct Message {
    std::span<const int64_t> lengths;
    std::span<const int64_t> ids;
    int64_t position;
  };
  const int64_t features = std::ssize(served_.at(rank));
  std::vector<Message> sources;
  std::span rest(messages.const_data_ptr<int64_t>(), messages.numel());
  const auto take = [&](int64_t count) {
    TORCH_CHECK(count >= 0 && count <= std::ssize(rest),
                "embeddings: the ranks' calls of their sharded tables do not match");
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  int64_t count = 0;
  for (const int64_t size : samples) {
    const auto lengths = take(features * size);
    sources.push_back({lengths, take(std::reduce(lengths.begin(), lengths.end())), count});
    count += std::ssize(sources.back().ids);
  }

  Incoming in;
  const auto ids = allocate(in.ids, {count});
  const auto positions = allocate(in.positions, {count});
  auto offset =
      allocate(in.offsets, {features * std::reduce(samples.begin(), samples.end()) + 1}).begin();
  *offset = 0;
  for (int64_t feature = 0; feature < features; ++feature) {
    for (size_t from = 0; from < sources.size(); ++from) {
      Message& source = sources[from];
      const int64_t first = *offset;
      for (const int64_t length : source.lengths.subspan(feature * samples[from], samples[from])) {
        offset[1] = offset[0] + length;
        ++offset;
      }
      const int64_t moved = *offset - first;
      std::copy_n(source.ids.begin(), moved, ids.begin() + first);
      std::iota(positions.begin() + first, positions.begin() + *offset, source.position);
      source.ids = source.ids.subspan(moved);
      source.position += moved;
    }
  }
  return in;
}

}  // namespace kiln::embedding
