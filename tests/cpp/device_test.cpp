// The whole path from the dispatcher to machine code, without Python, for the sanitizers to watch.
#include "device/device.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/native_layer_norm.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <thread>
#include <vector>

#include "record/tensor.h"
#include "runtime/context.h"
#include "runtime/explain/journal.h"
#include "support/metrics.h"

namespace kiln {
namespace {

using at::Tensor;

Tensor ramp(int64_t rows, int64_t columns) {
  return at::arange(rows * columns, at::kFloat).view({rows, columns}).sin();
}

// Pointwise, row, column and full-reduction kernels, gathers, views, an in-place write, and ATen
// calls.
Tensor program(const Tensor& x) {
  const Tensor joined = at::cat({x * 2, x.to(at::kBFloat16).tanh().to(at::kFloat)});
  joined.select(0, 0).add_(joined.select(0, 1).clone());
  const Tensor normal = std::get<0>(at::native_layer_norm(joined, x.size(1), {}, {}, 1));
  const Tensor picked = normal.index_select(0, at::arange(x.size(0), x.options().dtype(at::kLong)));
  return picked.t().mm(x).softmax(1).sum(0) + picked.flip(0).mean() + x.t().amax(1);
}

class Device : public testing::Test {
 protected:
  void SetUp() override {
    register_device();
    move_cache("");
    clear_metrics();
  }

  static void move_cache(const std::filesystem::path& folder) {
    Context& context = Context::instance();
    const Context::Lock lock = context.quiet_lock();
    context.plans(lock).clear();
    context.kernels(lock).clear();
    context.kernels(lock).disk().move_to(folder, false);
  }

  static bool agrees(const Tensor& x) {
    return program(x.to(kiln_device())).cpu().allclose(program(x), 1e-4, 1e-4);
  }
};

TEST_F(Device, AgreesWithEagerAtEveryTail) {
  for (int64_t columns = 1; columns < 36; ++columns)
    EXPECT_TRUE(agrees(ramp(3, columns))) << columns;
  EXPECT_TRUE(agrees(ramp(150, 501)));
  EXPECT_GT(counter("KernelLaunch").value(), 0);
}

TEST_F(Device, RecoversFromABadIndex) {
  const Tensor x = ramp(4, 5).to(kiln_device());
  const Tensor failed = program(x).index_select(0, at::arange(9, x.options().dtype(at::kLong)));
  const Tensor independent = x + 1;
  x.zero_();
  EXPECT_THROW(Context::instance().cut(Cause::Kind::Sync), c10::Error);
  EXPECT_THROW(failed.cpu(), c10::Error);
  EXPECT_TRUE(x.cpu().equal(ramp(4, 5)));
  EXPECT_TRUE(independent.cpu().equal(ramp(4, 5) + 1));
}

TEST_F(Device, LoadsKernelsFromDisk) {
  const std::filesystem::path folder = testing::TempDir() + "kiln-" + std::to_string(getpid());
  for (int run = 0; run < 2; ++run) {
    move_cache(folder);
    EXPECT_TRUE(agrees(ramp(3, 20)));
  }
  EXPECT_GT(counter("PersistentCacheHit").value(), 0);
  EXPECT_EQ(counter("PersistentCacheHit").value(), counter("KernelCompile").value());
  std::filesystem::remove_all(folder);
}

TEST_F(Device, ExplainsANewGraph) {
  Context& context = Context::instance();
  const auto journal = std::make_shared<Journal>();
  context.watch(context.lock(), journal, true);
  program(ramp(3, 4).to(kiln_device())).cpu();
  program(ramp(3, 4).to(kiln_device())).neg().cpu();
  context.watch(context.lock(), journal, false);
  ASSERT_EQ(journal->graphs.size(), 2);
  EXPECT_NE(journal->graphs[1].difference.text.find("is aten::neg"), std::string::npos);
}

TEST_F(Device, ServesThreadsThatShareTensors) {
  constexpr int kThreads = 4;
  constexpr int kIterations = 50;
  const Tensor shared = ramp(5, 19).to(kiln_device());
  const Tensor total = shared.new_zeros({});
  const Tensor expected = program(ramp(5, 19));
  const auto work = [&] {
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      const Tensor result = program(shared);
      total.add_(1);
      if (iteration % 2 == 0) {
        EXPECT_TRUE(result.cpu().allclose(expected, 1e-4, 1e-4));
      }
    }
  };
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) thread = std::jthread(work);
  }
  EXPECT_EQ(total.item<float>(), kThreads * kIterations);
}

}  // namespace
}  // namespace kiln
