// Tests that formulas hold exactly while their comparisons do, and that a reused plan is checked in
// full.
#include "compiler/plan_family.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include <array>

#include "compiler/handwritten.h"
#include "compiler/ir.h"
#include "compiler/passes.h"
#include "compiler/quantity.h"
#include "device/device.h"
#include "record/tensor.h"
#include "runtime/context.h"
#include "runtime/lru_cache.h"

namespace kiln {
namespace {

bool holds_at(const Formulas& formulas, int64_t first, int64_t second) {
  return formulas.evaluate(std::array{first, second}).has_value();
}

TEST(Formulas, HoldWhileEachComparisonDoes) {
  Formulas formulas;
  const Quantity rows = formulas.input(6);
  const Quantity columns = formulas.input(3);
  ASSERT_TRUE(columns > 0 && rows % columns == 0 && rows != columns);
  EXPECT_TRUE(holds_at(formulas, 40, 8));
  EXPECT_FALSE(holds_at(formulas, 41, 8));
  EXPECT_FALSE(holds_at(formulas, 8, 8));
  EXPECT_FALSE(holds_at(formulas, 8, 0));
}

TEST(Formulas, AreTiedToAValueThatWasRead) {
  Formulas formulas;
  const Quantity rows = formulas.input(6);
  EXPECT_EQ((rows * 2 - formulas.input(3)).fixed(), 9);
  EXPECT_TRUE(holds_at(formulas, 7, 5));
  EXPECT_FALSE(holds_at(formulas, 7, 3));
}

TEST(Formulas, AreKeptOnceEach) {
  Formulas formulas;
  const Quantity rows = formulas.input(6);
  const Quantity bytes = rows * 4;
  const size_t count = formulas.size();
  EXPECT_TRUE(4 * (rows + 0) / 1 == bytes);
  EXPECT_EQ(formulas.size(), count);
}

TEST(SizePattern, TakesNumbersOfAnyMagnitude) {
  const auto graph = [](Key shapes) { return Graph{.shapes = std::move(shapes)}; };
  constexpr int64_t kWide = (int64_t{1} << 32U) + 5;
  SizePattern pattern(graph({5, kWide, -1, INT64_MIN}));
  EXPECT_TRUE(pattern.matches(graph({5, 5, 0, 9})));
  EXPECT_FALSE(pattern.matches(graph({kWide, kWide, -1, INT64_MIN})));
  EXPECT_FALSE(pattern.matches(graph({5, kWide, -1})));

  pattern.widen(graph({2, 2, 7}));
  pattern.widen(graph({3, 3, 7}));
  EXPECT_EQ(pattern.variables().size(), 1);
  EXPECT_TRUE(pattern.matches(graph({kWide, kWide, 7})));
  EXPECT_FALSE(pattern.matches(graph({4, 5, 7})));
}

TEST(LruCache, CountsAValuesExtraWords) {
  LruCache<int> cache(10, 100);
  cache.insert(Key{1}, 1, 40);
  cache.insert(Key{2}, 2, 40);
  ASSERT_NE(cache.find(Key{1}), nullptr);
  cache.insert(Key{3}, 3, 40);
  EXPECT_EQ(cache.find(Key{2}), nullptr);
  EXPECT_EQ(cache.size(), 2);
}

class Family : public testing::Test {
 protected:
  void SetUp() override {
    register_device();
    record(3);
    PlanFamily family(trace_.graph);
    record(5);
    Context& context = Context::instance();
    {
      const Context::Lock lock = context.lock();
      options_.traits = context.kernels(lock).traits();
      family.make(trace_, kept_, options_, [&](const KernelSpec& spec, const Step& /*step*/) {
        return context.kernels(lock).find(spec).kernel;
      });
    }
    record(7);
    plan_ = family.reuse(trace_, options_).value_or(Plan());
    family_ = std::make_unique<PlanFamily>(std::move(family));
    ASSERT_EQ(plan_.steps.size(), 2);
  }

  void TearDown() override { trace_.clear(); }

  // A kernel, and a matmul of its result.
  void record(int64_t rows) {
    trace_.clear();
    const at::Tensor x = at::ones({rows, 8}).to(kiln_device());
    const Context::Diversion diversion(trace_);
    const at::Tensor result = (x * 2).mm(x.t());
    kept_.resize(trace_.graph.buffers.size());
    kept_.back() = true;
  }

  void verify() const { family_->verify_reuse(trace_, kept_, options_, plan_); }

  Trace trace_;
  std::vector<bool> kept_;
  PlanOptions options_{};
  std::unique_ptr<PlanFamily> family_;
  Plan plan_;
};

TEST_F(Family, LeavesAnEarlierPlanAsItWas) {
  record(9);
  EXPECT_EQ(family_->reuse(trace_, options_).value_or(plan_).steps[1].handwritten->columns, 9);
  record(7);
  EXPECT_NO_THROW(verify());
}

TEST_F(Family, FindsAStaleLoop) {
  plan_.steps[0].geometry.sizes.back() = 40;
  EXPECT_THROW(verify(), c10::Error);
}

TEST_F(Family, FindsAStaleHandwrittenKernel) {
  Handwritten handwritten = *plan_.steps[1].handwritten;
  handwritten.arrays[0].sizes[1] = 5;
  plan_.steps[1].handwritten = std::make_shared<const Handwritten>(handwritten);
  EXPECT_THROW(verify(), c10::Error);
}

TEST_F(Family, FindsAnotherKernel) {
  plan_.steps[0].kernel = plan_.steps[1].kernel;
  EXPECT_THROW(verify(), c10::Error);
}

TEST_F(Family, FusesWithinTheTargetsTraits) {
  trace_.clear();
  const at::Tensor x = at::ones({8}).to(kiln_device());
  {
    const Context::Diversion diversion(trace_);
    const at::Tensor result = x * 2 + 1;
  }
  kept_ = {false, false, true};
  const auto step_count = [&] {
    const auto no_kernel = [&](const KernelSpec&, const Step&) { return plan_.steps[0].kernel; };
    return make_plan(trace_, kept_, options_, no_kernel).steps.size();
  };
  EXPECT_EQ(step_count(), 1);
  options_.traits.max_accesses = 3;
  EXPECT_EQ(step_count(), 2);
}

}  // namespace
}  // namespace kiln
