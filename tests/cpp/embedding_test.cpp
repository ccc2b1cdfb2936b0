// Runs the kernels and the cache's background thread under the sanitizers.
#include <gtest/gtest.h>
#include <unistd.h>

#include <deque>
#include <random>

#include "embedding/tables.h"

namespace kiln::embedding {
namespace {

constexpr int64_t kRows = 300;
constexpr int64_t kSamples = 16;

Config adam_tables(Precision precision) {
  Config config{.feature_tables = {0, 1, 0},
                .pooling = Pooling::Mean,
                .precision = precision,
                .rule = {Optimizer::Adam, 1e-8, 0.1, 0.9, 0.99},
                .bad_ids = BadIds::Drop};
  for (const int64_t dim : {127, 1}) {
    const int64_t words = precision == Precision::Float32 ? dim : (dim + 1) / 2;
    config.tables.push_back({kRows, dim, 4 * words, 8 * dim});
  }
  return config;
}

struct RandomBatch {
  explicit RandomBatch(std::mt19937& random) {
    while (std::ssize(offsets) <= 3 * kSamples) {
      for (auto left = random() % 4; left > 0; --left)
        ids.push_back(std::uniform_int_distribution<int64_t>(-1, kRows)(random));
      offsets.push_back(std::ssize(ids));
    }
  }

  Input input() const { return {ids, offsets, nullptr}; }

  std::vector<int64_t> ids;
  std::vector<int64_t> offsets{0};
};

std::vector<float> train(Tables& tables) {
  for (int64_t table = 0; table < std::ssize(tables.config().tables); ++table) {
    const int64_t bytes = kRows * tables.config().tables[table].record_bytes();
    tables.write(table, 0, std::vector<std::byte>(bytes));
  }
  std::mt19937 random(0);
  std::vector<float> result(kSamples * tables.width());
  std::vector<float> gradient(result.size());
  std::deque<RandomBatch> batches;
  for (int step = 0; step < 200; ++step) {
    tables.prefetch(batches.emplace_back(random).input());
    if (batches.size() < 3) continue;
    tables.look_up(batches.front().input(), result.data(), nullptr);
    std::ranges::transform(result, gradient.begin(), [](float value) { return value - 1; });
    tables.update(batches.front().input(), {gradient.data(), tables.width(), 1}, 0.01);
    batches.pop_front();
    if (step % 64 == 0) tables.flush();
  }
  return result;
}

TEST(Embedding, ACacheOfAnySizeGivesTheBitsOfMemory) {
  const auto folder =
      std::filesystem::path(testing::TempDir()) / ("kiln_embedding_" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  for (const Precision precision : {Precision::Float32, Precision::Float16, Precision::BFloat16}) {
    Tables in_memory(adam_tables(precision), std::nullopt);
    const std::vector<float> expected = train(in_memory);
    EXPECT_GT(std::ranges::max(expected), 0.1);
    for (const int64_t cache_rows : {0, 100, 400}) {
      Tables cached(adam_tables(precision), FolderOptions{folder, true, cache_rows, true});
      EXPECT_EQ(train(cached), expected);
      EXPECT_GT(cached.stats().evictions, 0);
    }
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace kiln::embedding
