// Sorts a batch's ids by the ranks that hold their rows, and joins what a rank receives into one
// batch. torch_kiln/embeddings/_sharding/ sends the messages.
#pragma once

#include <ATen/core/TensorBody.h>

#include "embedding/batch.h"

namespace kiln::embedding {

// Ranks hold consecutive blocks of a table's rows.
struct Placement {
  int64_t first_rank;
  int64_t block_rows;
};

// The message to a rank has the lengths of the bags of each feature that it serves, and then the
// ids in those bags, counted from its first row. All tensors are int64.
struct Outgoing {
  at::Tensor messages;
  std::vector<int64_t> id_counts;
  // Where each of the messages' ids is in the batch.
  at::Tensor positions;
  // [features, samples]: the bags' lengths without dropped ids.
  at::Tensor lengths;
  int64_t dropped = 0;
  std::string complaint;
};

// A batch whose samples are those of all ranks, in their order.
struct Incoming {
  at::Tensor ids;
  at::Tensor offsets;
  // Where each id is among the ids of all the messages.
  at::Tensor positions;
};

class Router {
 public:
  // `config` is of the whole tables. `served` has the features of each rank, ascending.
  Router(Config config, std::vector<Placement> placements,
         std::vector<std::vector<int64_t>> served);

  Outgoing split(const at::Tensor& ids, const at::Tensor& offsets) const;
  // `samples` has the batch size of each rank.
  Incoming join(int64_t rank, const at::Tensor& messages,
                const std::vector<int64_t>& samples) const;

 private:
  // Calls action(rank, bag, position, the id on that rank) for each id that is not dropped. `bag`
  // counts the bags of the message to that rank.
  template <typename Action>
  void for_ids(const Batch& batch, const Action& action) const;

  Config config_;
  std::vector<Placement> placements_;
  std::vector<std::vector<int64_t>> served_;
};

}  // namespace kiln::embedding
