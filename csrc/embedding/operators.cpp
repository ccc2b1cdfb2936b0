#include "embedding/operators.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include <random>
#include <unordered_map>

#include "embedding/integers.h"
#include "embedding/tables.h"

namespace kiln::embedding {
namespace {

using at::Tensor;

// A handle holds a number and not an address, since a compiler may copy it.
struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, std::weak_ptr<Tables>> tables;
  // A handle that another process saved in a graph must not name tables of this one.
  int64_t last = int64_t{std::random_device()()} << 30;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

std::shared_ptr<Tables> tables_of(const Tensor& handle) {
  const auto number = handle.item<int64_t>();
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().tables.find(number);
  std::shared_ptr<Tables> tables =
      found == registry().tables.end() ? nullptr : found->second.lock();
  TORCH_CHECK(tables, "embeddings: the tables that this graph was made for no longer exist");
  return tables;
}

// Contiguous, with the values that the tensor shows.
Tensor plain(const Tensor& tensor) { return tensor.resolve_neg().contiguous(); }

// The arguments that describe a batch.
struct Call {
  Call(const Tensor& handle, const Tensor& given_ids, const Tensor& given_offsets,
       const std::optional<Tensor>& given_weights = std::nullopt)
      : tables(tables_of(handle)),
        ids(checked_integers(given_ids, "indices")),
        offsets(checked_integers(given_offsets, "offsets")) {
    const Config& config = tables->config();
    const int64_t samples = sample_count(offsets.numel(), std::ssize(config.feature_tables));
    result_shape = {config.pooling == Pooling::None ? ids.numel() : samples, tables->width()};
    if (!given_weights) return;
    TORCH_CHECK_VALUE(config.pooling == Pooling::Sum,
                      "embeddings: per_sample_weights need pooling=\"sum\"");
    TORCH_CHECK_TYPE(given_weights->is_floating_point(),
                     "embeddings: per_sample_weights must be floating point, not ",
                     given_weights->scalar_type());
    TORCH_CHECK_VALUE(given_weights->sizes() == ids.sizes(),
                      "embeddings: per_sample_weights must have the shape of indices, ",
                      ids.sizes(), ", not ", given_weights->sizes());
    weights = plain(given_weights->to(at::kFloat));
  }

  Input input() const {
    return {as_integers(ids), as_integers(offsets),
            weights.defined() ? weights.const_data_ptr<float>() : nullptr};
  }

  std::shared_ptr<Tables> tables;
  Tensor ids;
  Tensor offsets;
  Tensor weights;
  std::array<int64_t, 2> result_shape{};
};

// The sizes tell a compiler the results' shapes, which it cannot ask the tables for.
std::tuple<Tensor, Tensor> lookup(const Tensor& handle, const Tensor& /*anchor*/,
                                  const Tensor& /*lr*/, const Tensor& ids, const Tensor& offsets,
                                  const std::optional<Tensor>& weights, int64_t /*features*/,
                                  int64_t /*width*/, bool /*is_pooled*/, int64_t kept_dim) {
  const Call call(handle, ids, offsets, weights);
  TORCH_INTERNAL_ASSERT(kept_dim == 0 || kept_dim == call.tables->max_dim());
  const Tensor out = at::empty(call.result_shape, at::kFloat);
  const Tensor rows = at::empty({ids.numel(), kept_dim}, at::kFloat);
  call.tables->look_up(call.input(), out.data_ptr<float>(),
                       kept_dim > 0 ? rows.data_ptr<float>() : nullptr);
  return {out, rows};
}

Tensor sample_weight_gradient(const Tensor& handle, const Tensor& gradient, const Tensor& ids,
                              const Tensor& offsets, const Tensor& rows) {
  const Call call(handle, ids, offsets);
  TORCH_INTERNAL_ASSERT(call.tables->config().pooling == Pooling::Sum &&
                        gradient.sizes().equals(call.result_shape) &&
                        rows.sizes().equals({ids.numel(), call.tables->max_dim()}));
  const Tensor out = at::empty({ids.numel()}, at::kFloat);
  call.tables->sample_weight_gradient(call.input(), plain(gradient).const_data_ptr<float>(),
                                      plain(rows).const_data_ptr<float>(), out.data_ptr<float>());
  return out;
}

void update(const Tensor& handle, const Tensor& gradient, const Tensor& lr, const Tensor& ids,
            const Tensor& offsets, const std::optional<Tensor>& weights) {
  const Call call(handle, ids, offsets, weights);
  TORCH_INTERNAL_ASSERT(gradient.sizes().equals(call.result_shape));
  const Tensor values = gradient.resolve_neg();
  call.tables->update(call.input(),
                      {values.const_data_ptr<float>(), values.stride(0), values.stride(1)},
                      lr.item<double>());
}

void step(const Tensor& handle, const Tensor& lr) { tables_of(handle)->step(lr.item<double>()); }

void drop_gradients(const Tensor& handle) { tables_of(handle)->drop_gradients(); }

void prefetch(const Tensor& handle, const Tensor& ids, const Tensor& offsets) {
  const Call call(handle, ids, offsets);
  call.tables->prefetch(call.input());
}

void flush(const Tensor& handle) { tables_of(handle)->flush(); }

}  // namespace

Tensor make_handle(std::shared_ptr<Tables> tables) {
  const auto number = std::make_shared<int64_t>();
  {
    const std::scoped_lock lock(registry().mutex);
    std::erase_if(registry().tables, [](const auto& entry) { return entry.second.expired(); });
    *number = ++registry().last;
    registry().tables[*number] = tables;
  }
  return at::from_blob(number.get(), {1}, [number, owned = std::move(tables)](void*) {}, at::kLong);
}

void register_operators() {
  static auto* const library =
      new torch::Library(torch::Library::DEF, "kiln_embedding", std::nullopt, __FILE__, __LINE__);
  // With a kernel for the CPU alone, the kiln device cuts its trace and calls that one.
  const auto define = [](const char* schema, auto* kernel) {
    library->def(schema, torch::dispatch(c10::DispatchKey::CPU, kernel),
                 {at::Tag::pt2_compliant_tag});
  };
  define(
      "lookup(Tensor handle, Tensor anchor, Tensor lr, Tensor indices, Tensor offsets, "
      "Tensor? weights, int features, int width, bool is_pooled, int kept_dim) -> (Tensor, Tensor)",
      lookup);
  define(
      "sample_weight_gradient(Tensor handle, Tensor gradient, Tensor indices, Tensor offsets, "
      "Tensor rows) -> Tensor",
      sample_weight_gradient);
  define(
      "update(Tensor handle, Tensor gradient, Tensor lr, Tensor indices, Tensor offsets, "
      "Tensor? weights) -> ()",
      update);
  define("step(Tensor handle, Tensor lr) -> ()", step);
  define("drop_gradients(Tensor handle) -> ()", drop_gradients);
  define("prefetch(Tensor handle, Tensor indices, Tensor offsets) -> ()", prefetch);
  define("flush(Tensor handle) -> ()", flush);
}

}  // namespace kiln::embedding
