// Tables that are entirely in RAM.
#include <algorithm>

#include "cpu/threads.h"
#include "embedding/storage/pages.h"
#include "embedding/storage/store.h"

namespace kiln::embedding {
namespace {

int64_t whole_lines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

int64_t total_bytes(const Config& config) {
  int64_t bytes = 0;
  for (const TableShape& table : config.tables)
    bytes +=
        whole_lines(table.rows * table.weight_bytes) + whole_lines(table.rows * table.state_bytes);
  return bytes;
}

class MemoryStore final : public Store {
 public:
  explicit MemoryStore(const Config& config)
      : config_(config),
        pages_(total_bytes(config), "the tables. Give them a folder, with storage=") {
    std::byte* next = pages_.start();
    for (const TableShape& shape : config.tables) {
      std::byte* states = next + whole_lines(shape.rows * shape.weight_bytes);
      tables_.push_back({shape, next, states});
      next = states + whole_lines(shape.rows * shape.state_bytes);
    }
  }

  void look_up(const Batch& batch, std::span<const std::byte*> addresses,
               c10::function_ref<void()> work) override {
    const auto locate = [&](int64_t feature) {
      const Table table = tables_[config_.feature_tables[feature]];
      const std::span<const int64_t> bags = batch.bags(feature);
      for (int64_t at = bags.front(); at < bags.back(); ++at)
        addresses[at] = batch.ids[at] == kDropped ? nullptr : table.weights_of(batch.ids[at]);
    };
    cpu::for_tasks_on_threads(std::ssize(config_.feature_tables),
                              cpu::threads_for(std::ssize(addresses)), locate);
    work();
  }

  void update(std::span<Groups> tables, c10::function_ref<void()> work) override {
    int64_t count = 0;
    for (const Groups& groups : tables) count += std::ssize(groups.ids);
    cpu::for_tasks_on_threads(std::ssize(tables), cpu::threads_for(count), [&](int64_t index) {
      const Table table = tables_[index];
      Groups& groups = tables[index];
      groups.rows.resize(groups.ids.size());
      std::ranges::transform(groups.ids, groups.rows.begin(), [&](int64_t id) {
        return Row{table.weights_of(id), reinterpret_cast<float*>(table.state_of(id))};
      });
    });
    work();
  }

  void read(int64_t index, int64_t first, std::span<std::byte> records) override {
    const Table& table = tables_[index];
    for (auto next = records.begin(); next != records.end(); ++first) {
      next = std::copy_n(table.weights_of(first), table.shape.weight_bytes, next);
      next = std::copy_n(table.state_of(first), table.shape.state_bytes, next);
    }
  }

  void write(int64_t index, int64_t first, std::span<const std::byte> records) override {
    const Table& table = tables_[index];
    const TableShape& shape = table.shape;
    for (auto next = records.begin(); next != records.end();
         next += shape.record_bytes(), ++first) {
      std::copy_n(next, shape.weight_bytes, table.weights_of(first));
      std::copy_n(next + shape.weight_bytes, shape.state_bytes, table.state_of(first));
    }
  }

  TableMemory memory_of(int64_t index) const override {
    const Table& table = tables_.at(index);
    return {{table.weights, table.weights_of(table.shape.rows)},
            {table.states, table.state_of(table.shape.rows)}};
  }

 private:
  // The optimizer state is stored separately, so that a lookup reads only weights.
  struct Table {
    TableShape shape;
    std::byte* weights;
    std::byte* states;

    std::byte* weights_of(int64_t id) const { return weights + id * shape.weight_bytes; }
    std::byte* state_of(int64_t id) const { return states + id * shape.state_bytes; }
  };

  const Config& config_;
  Pages pages_;
  std::vector<Table> tables_;
};

}  // namespace

std::unique_ptr<Store> make_memory_store(const Config& config) {
  return std::make_unique<MemoryStore>(config);
}

}  // namespace kiln::embedding
