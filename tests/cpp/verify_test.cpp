// The verifier passes a real plan, and names each fault that is planted in one.
#include "compiler/verify.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "compiler/passes.h"
#include "device/device.h"
#include "record/tensor.h"
#include "runtime/context.h"

namespace kiln {
namespace {

class Verify : public testing::Test {
 protected:
  // Two kernels fill a temporary, a matmul reads it into another, and ATen takes that.
  void SetUp() override {
    register_device();
    const at::Tensor x = at::ones({4, 8}).to(kiln_device());
    const Context::Diversion diversion(trace_);
    const at::Tensor joined = at::cat({x * 2, x + 1});
    const at::Tensor result = joined.mm(joined).logcumsumexp(0) * 3;
    kept_.resize(trace_.graph.buffers.size());
    kept_.back() = true;
    Context& context = Context::instance();
    const Context::Lock lock = context.quiet_lock();
    plan_ = make_plan(trace_, kept_, {context.kernels(lock).traits()},
                      [&](const KernelSpec& spec, const Step& /*step*/) {
                        return context.kernels(lock).find(spec).kernel;
                      });
    ASSERT_EQ(plan_.steps.size(), 5);
  }

  void TearDown() override { trace_.clear(); }

  std::string fault() const {
    try {
      verify_plan(trace_.graph, trace_.bindings.byte_offsets, kept_, plan_);
    } catch (const c10::Error& error) {
      return error.msg();
    }
    return {};
  }
  bool finds(const char* text) const { return fault().find(text) != std::string::npos; }

  Address& store_of(size_t step) {
    return *std::ranges::find_if(plan_.steps[step].addresses, &Address::is_written);
  }
  Placement& place_of_store(size_t step) { return plan_.placements[store_of(step).buffer]; }

  Trace trace_;
  std::vector<bool> kept_;
  Plan plan_;
};

TEST_F(Verify, PassesThePlan) { EXPECT_EQ(fault(), ""); }

TEST_F(Verify, FindsAReadOfWhatIsHalfWritten) {
  std::swap(plan_.steps[1], plan_.steps[2]);
  for (Placement& placement : plan_.placements) placement.first_step = 0;
  EXPECT_TRUE(finds("is read before it is written")) << fault();
}

TEST_F(Verify, FindsAResultThatIsNeverWritten) {
  plan_.steps.pop_back();
  EXPECT_TRUE(finds("is kept, but never written")) << fault();
}

TEST_F(Verify, FindsLiveBuffersThatOverlap) {
  place_of_store(2).arena_offset = place_of_store(0).arena_offset;
  EXPECT_TRUE(finds("overlaps another live buffer")) << fault();
}

TEST_F(Verify, FindsABufferPastTheArena) {
  --plan_.arena_bytes;
  EXPECT_TRUE(finds("is outside the arena")) << fault();
}

TEST_F(Verify, FindsAUseAfterTheLast) {
  --place_of_store(0).last_step;
  EXPECT_TRUE(finds("is used outside its lifetime")) << fault();
}

TEST_F(Verify, FindsAStorePastItsBuffer) {
  store_of(1).extra_bytes += 4;
  EXPECT_TRUE(finds("is accessed outside its bytes")) << fault();
}

TEST_F(Verify, FindsAnOffsetThatMovesAnAccessOutside) {
  trace_.bindings.byte_offsets[0] -= 4;
  EXPECT_TRUE(finds("is accessed outside its bytes")) << fault();
}

}  // namespace
}  // namespace kiln
