// What the host does with embedding tables outside any graph.
#include "python/embedding.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "embedding/operators.h"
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

// `options` is the checked Options of torch_kiln/embeddings/_options.py, and `folder` is None or
// the Opening of _folder.py.
std::shared_ptr<Tables> open_tables(const py::object& options,
                                    const std::vector<std::array<int64_t, 4>>& shapes,
                                    const py::object& folder) {
  using namespace embedding;
  const auto text = [&](const char* name) { return std::string(py::str(options.attr(name))); };
  const auto [beta1, beta2] = options.attr("betas").cast<std::pair<double, double>>();
  Config config{
      .feature_tables = options.attr("feature_table_map").cast<std::vector<int64_t>>(),
      .pooling = named<Pooling>(text("pooling"), {"sum", "mean", "none"}),
      .precision =
          named<Precision>(text("dtype"), {"torch.float32", "torch.float16", "torch.bfloat16"}),
      .rule = {named<Optimizer>(text("optimizer"), {"sgd", "adagrad", "rowwise_adagrad", "adam"}),
               options.attr("eps").cast<double>(), options.attr("weight_decay").cast<double>(),
               beta1, beta2},
      .is_deferred = options.attr("deferred").cast<bool>(),
      .drops_bad_ids = text("bounds_check") == "warn"};
  for (const auto& [rows, dim, weight_bytes, state_bytes] : shapes)
    config.tables.push_back({rows, dim, weight_bytes, state_bytes});
  std::optional<FolderOptions> stored;
  if (!folder.is_none()) {
    stored = {.folder = folder.attr("path").cast<std::string>(),
              .is_new = folder.attr("is_new").cast<bool>(),
              .cache_rows = options.attr("cache_rows").cast<int64_t>(),
              .is_lfu = text("cache_policy") == "lfu",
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

}  // namespace

void bind_embedding(py::module_& module) {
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
  define("close", [](Tables& self) { self.close(); });
}

}  // namespace kiln
