// What the runtime promises to targets that work later, and to code that keeps copies of buffers.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>

#include <deque>
#include <vector>

#include "compiler/traits.h"
#include "device/device.h"
#include "record/transfer.h"
#include "runtime/context.h"

namespace kiln {
namespace {

// Like a GPU's: nothing runs until somebody waits.
class DeferringQueue final : public Queue {
 public:
  DeferringQueue(std::unique_ptr<Queue> inner, size_t& longest)
      : inner_(std::move(inner)), longest_(longest) {}

  std::byte* arena() override { return inner_->arena(); }

  void enqueue(const Launch& launch) override {
    const auto& [step, kernel, handwritten, geometry, addresses, params, sources, ticket] = launch;
    waiting_.push_back(
        {launch, {addresses.begin(), addresses.end()}, {params.begin(), params.end()}});
    longest_ = std::max(longest_, waiting_.size());
  }

  Status poll() override { return waiting_.empty() ? inner_->poll() : Status{.is_idle = false}; }

  Status wait() override {
    for (; !waiting_.empty(); waiting_.pop_front()) {
      auto& [launch, addresses, params] = waiting_.front();
      launch.addresses = addresses;
      launch.params = params;
      inner_->enqueue(launch);
    }
    return inner_->wait();
  }

 private:
  struct Waiting {
    Launch launch;
    std::vector<int64_t> addresses;
    std::vector<int64_t> params;
  };

  std::unique_ptr<Queue> inner_;
  std::deque<Waiting> waiting_;
  size_t& longest_;
};

class DeferringTarget final : public Target {
 public:
  explicit DeferringTarget(size_t& longest_queue) : longest_queue_(longest_queue) {}

  std::unique_ptr<Queue> open_queue(int64_t arena_bytes) override {
    return std::make_unique<DeferringQueue>(inner_.open_queue(arena_bytes), longest_queue_);
  }

  c10::Device native_device() const override { return inner_.native_device(); }
  Traits traits() const override { return inner_.traits(); }
  c10::DataPtr allocate(int64_t bytes) override { return inner_.allocate(bytes); }
  c10::DataPtr adopt(c10::DataPtr memory, int64_t bytes) override {
    return inner_.adopt(std::move(memory), bytes);
  }
  void copy(void* to, const void* from, int64_t bytes, Direction direction) override {
    inner_.copy(to, from, bytes, direction);
  }
  void release_unused_memory() override { inner_.release_unused_memory(); }
  MemoryUse memory_use() override { return inner_.memory_use(); }
  void reset_peak_memory() override { inner_.reset_peak_memory(); }
  std::string compile(const KernelSpec& spec) override { return inner_.compile(spec); }
  std::string identity() const override { return inner_.identity(); }
  std::shared_ptr<const Kernel> load(const KernelSpec& spec, std::string_view code) override {
    return inner_.load(spec, code);
  }

 private:
  Target& inner_ = Context::instance().target();
  size_t& longest_queue_;
};

class Runtime : public testing::Test {
 protected:
  void SetUp() override { register_device(); }

  static at::Tensor ready(const at::Tensor& values) { return values.to(kiln_device()); }

  static void run_pending_later(size_t& longest_queue) {
    Context& context = Context::instance();
    const Context::Lock lock = context.quiet_lock();
    Trace& trace = context.trace(lock);
    Engine engine(std::make_unique<DeferringTarget>(longest_queue), context.settings(lock));
    engine.kernels.disk().move_to({}, /*is_read_only=*/true);
    Stream stream(context.settings(lock));
    const Cause cause;
    kiln::Run run{trace, cause};
    stream.take(trace);
    const auto clear = c10::make_scope_exit([&] { trace.clear(); });
    stream.run_taken(engine, run);
  }
};

TEST_F(Runtime, ATargetMayRunItsLaunchesLater) {
  const auto program = [](const at::Tensor& x) {
    return (x.mm(x).softmax(1) * 2).mm(x).flip(0).sum(0).logcumsumexp(0) + 1;
  };
  const at::Tensor x = at::arange(64, at::kFloat).view({8, 8}).sin();
  const at::Tensor result = program(ready(x));
  size_t longest_queue = 0;
  run_pending_later(longest_queue);
  EXPECT_GT(longest_queue, 1U);
  EXPECT_TRUE(result.cpu().allclose(program(x), 1e-4, 1e-4));
}

TEST_F(Runtime, ACheckThatFailsLaterStillCancelsTheWritesAfterIt) {
  const at::Tensor weights = ready(at::ones({4}));
  const at::Tensor picked = weights.index_select(0, ready(at::arange(3, 5, at::kLong)));
  weights.mul_(2);
  size_t longest_queue = 0;
  EXPECT_THROW(run_pending_later(longest_queue), c10::Error);
  EXPECT_GT(longest_queue, 1U);
  EXPECT_TRUE(weights.cpu().equal(at::ones({4})));
  EXPECT_EQ(view_of(picked).buffer->state(), Buffer::State::Failed);
}

TEST_F(Runtime, ABuffersVersionChangesWithItsContentsAlone) {
  const at::Tensor tensor = ready(at::ones({4}));
  const Buffer& buffer = *view_of(tensor).buffer;
  const std::optional<uint64_t> first = buffer.version();
  ASSERT_TRUE(first);
  EXPECT_EQ((tensor + 1).sum().item<float>(), 8);
  EXPECT_EQ(buffer.version(), first);

  tensor.add_(1);
  Context::instance().cut(Cause::Kind::Sync);
  const std::optional<uint64_t> second = buffer.version();
  EXPECT_GT(second, first);
  {
    const at::Tensor lent = borrow(tensor, Use::Write, {});
    EXPECT_FALSE(buffer.version());
  }
  EXPECT_GT(buffer.version(), second);
}

}  // namespace
}  // namespace kiln
