// What the host does with embedding tables outside any graph.
#include "python/embedding.h"

#include <ATen/ops/from_blob.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "embedding/operators.h"
#include "embedding/router.h"
#include "embedding/tables.h"

namespace kiln {
namespace {

namespace py = pybind11;
using embedding::Tables;

template <typename Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> in_order) {
  const auto* found = std::ranges::find(in_order, name);
  TORCH_INTERNAL_ASSERT(found != in_order.end(), name);
  return static_cast<Enum>(found - in_order.begin());
}

std::string text_of(const py::object& options, const char* name) {
  return py::str(options.attr(name));
}

// `options` is the checked Options of torch_kiln/embeddings/_options.py.
embedding::Rule rule_of(const py::object& options) {
  const auto [beta1, beta2] = options.attr("betas").cast<std::pair<double, double>>();
  return {.optimizer = named<embedding::Optimizer>(text_of(options, "optimizer"),
                                                   {"sgd", "adagrad", "rowwise_adagrad", "adam"}),
          .eps = options.attr("eps").cast<double>(),
          .weight_decay = options.attr("weight_decay").cast<double>(),
          .beta1 = beta1,
          .beta2 = beta2,
          .decouples_decay = options.attr("decoupled_weight_decay").cast<bool>(),
          .rounds_to_nearest = !options.attr("stochastic_rounding").cast<bool>()};
}

int64_t count_ranks() {
  const py::gil_scoped_acquire acquired;
  const py::module_ distributed = py::module_::import("torch.distributed");
  if (!distributed.attr("is_initialized")().cast<bool>()) return 1;
  return distributed.attr("get_world_size")().cast<int64_t>();
}

// Without the tables' shapes.
embedding::Config config_of(const py::object& options) {
  using namespace embedding;
  const auto text = [&](const char* name) { return text_of(options, name); };
  return {
      .feature_tables = options.attr("feature_table_map").cast<std::vector<int64_t>>(),
      .pooling = named<Pooling>(text("pooling"), {"sum", "mean", "none"}),
      .precision = named<Precision>(text("dtype"), {"torch.float32", "torch.float16",
                                                    "torch.bfloat16", "torch.int8", "torch.int4"}),
      .rule = rule_of(options),
      .is_deferred = options.attr("deferred").cast<bool>(),
      .bad_ids =
          named<BadIds>(text("bounds_check"), {"error", "warn", "redirect", "redirect_quietly"}),
      .count_ranks = options.attr("rank_local").cast<bool>() ? nullptr : count_ranks};
}

// `folder` is None or the Opening of torch_kiln/embeddings/_folder.py.
std::shared_ptr<Tables> open_tables(const py::object& options,
                                    const std::vector<std::array<int64_t, 4>>& shapes,
                                    const py::object& folder) {
  embedding::Config config = config_of(options);
  for (const auto& [rows, dim, weight_bytes, state_bytes] : shapes)
    config.tables.push_back({rows, dim, weight_bytes, state_bytes});
  std::optional<embedding::FolderOptions> stored;
  if (!folder.is_none()) {
    stored = {.folder = folder.attr("path").cast<std::string>(),
              .is_new = folder.attr("is_new").cast<bool>(),
              .cache_rows = options.attr("cache_rows").cast<int64_t>(),
              .is_lfu = text_of(options, "cache_policy") == "lfu",
              .has_checksums = folder.attr("has_checksums").cast<bool>(),
              .is_mapped = folder.attr("is_mapped").cast<bool>()};
  }
  const py::gil_scoped_release released;
  return std::make_shared<Tables>(std::move(config), stored);
}

std::span<std::byte> bytes_of(const at::Tensor& records) {
  TORCH_INTERNAL_ASSERT(records.is_cpu() && records.is_contiguous());
  return {static_cast<std::byte*>(records.data_ptr()), records.nbytes()};
}

embedding::Router make_router(const py::object& options,
                              const std::vector<std::array<int64_t, 2>>& blocks,
                              std::vector<std::vector<int64_t>> served) {
  embedding::Config config = config_of(options);
  for (const auto& [rows, dim] : options.attr("specs").cast<std::vector<std::array<int64_t, 2>>>())
    config.tables.push_back({rows, dim, 0, 0});
  std::vector<embedding::Placement> placements;
  placements.reserve(blocks.size());
  for (const auto& [first_rank, block_rows] : blocks)
    placements.push_back({first_rank, block_rows});
  return {std::move(config), std::move(placements), std::move(served)};
}

void bind_router(py::module_& module) {
  using namespace embedding;
  module.def("make_router", make_router);
  py::class_<Router>(module, "Router")
      .def("split", torch::wrap_pybind_function_no_gil(
                        [](const Router& self, const at::Tensor& ids, const at::Tensor& offsets) {
                          return self.split(ids, offsets);
                        }))
      .def("join", torch::wrap_pybind_function_no_gil([](const Router& self, int64_t rank,
                                                         const at::Tensor& messages,
                                                         const std::vector<int64_t>& samples) {
             return self.join(rank, messages, samples);
           }));
  py::class_<Outgoing>(module, "Outgoing")
      .def_readonly("messages", &Outgoing::messages)
      .def_readonly("id_counts", &Outgoing::id_counts)
      .def_readonly("positions", &Outgoing::positions)
      .def_readonly("lengths", &Outgoing::lengths)
      .def_readonly("dropped", &Outgoing::dropped)
      .def_readonly("complaint", &Outgoing::complaint);
  py::class_<Incoming>(module, "Incoming")
      .def_readonly("ids", &Incoming::ids)
      .def_readonly("offsets", &Incoming::offsets)
      .def_readonly("positions", &Incoming::positions);
}

}  // namespace

void bind_embedding(py::module_& module) {
  bind_router(module);
  module.def("register_embedding_operators",
             torch::wrap_pybind_function(embedding::register_operators));
  module.def("open_tables", torch::wrap_pybind_function(open_tables));

  py::class_<Tables, std::shared_ptr<Tables>> tables(module, "Tables");
  // Another thread may be in a long call, holding the tables' lock.
  const auto define = [&](const char* name, auto method) {
    tables.def(name, torch::wrap_pybind_function_no_gil(std::move(method)));
  };
  define("handle",
         [](const std::shared_ptr<Tables>& self) { return embedding::make_handle(self); });
  define("read", [](Tables& self, int64_t table, int64_t first, const at::Tensor& records) {
    self.read(table, first, bytes_of(records));
  });
  define("write", [](Tables& self, int64_t table, int64_t first, const at::Tensor& records) {
    self.write(table, first, bytes_of(records));
  });
  define("memory_of", [](const std::shared_ptr<Tables>& self, int64_t table) {
    const auto share = [&](std::span<std::byte> bytes) {
      return at::from_blob(bytes.data(), {std::ssize(bytes)}, [self](void*) {}, at::kByte);
    };
    const auto [weights, states] = self->memory_of(table);
    return std::pair(share(weights), share(states));
  });
  tables.def("set_rule", torch::wrap_pybind_function([](Tables& self, const py::object& options) {
               const embedding::Rule rule = rule_of(options);
               const py::gil_scoped_release released;
               self.set_rule(rule);
             }));
  define("progress", [](Tables& self) {
    const auto [step, seed] = self.progress();
    return std::pair(step, seed);
  });
  define("set_progress",
         [](Tables& self, int64_t step, int64_t seed) { self.set_progress({step, seed}); });
  define("stats", [](Tables& self) {
    const auto [hits, misses, evictions, prefetched] = self.stats();
    return std::tuple(hits, misses, evictions, prefetched);
  });
  define("dropped_ids", [](Tables& self) { return self.dropped_ids(); });
  define("flush", [](Tables& self) { self.flush(); });
  define("stage_flush", [](Tables& self) { self.stage_flush(); });
  define("finish_flush", [](Tables& self) { self.finish_flush(); });
  define("close", [](Tables& self) { self.close(); });
}

}  // namespace kiln
