// The hand-written kernels against ATen, for the builds that run without Python: the sanitizers'
// and AArch64's.
#include <ATen/TensorOperators.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/_weight_int8pack_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/avg_pool2d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "device/device.h"
#include "record/tensor.h"
#include "runtime/context.h"
#include "support/metrics.h"

namespace kiln {
namespace {

using Tensors = std::vector<at::Tensor>;

// Odd multiples of 1/8, which every dtype holds exactly and which include no zero.
at::Tensor eighths(at::IntArrayRef sizes, at::ScalarType dtype = at::kFloat) {
  const at::Tensor wave = at::arange(c10::multiply_integers(sizes), at::kDouble).square().sin();
  const at::Tensor odd = (wave * 4).floor() * 2 + 1;
  return (dtype == at::kChar ? odd * 18 : odd / 8).view(sizes).to(dtype);
}

struct KernelCase {
  const char* name;
  std::function<Tensors()> inputs;
  std::function<at::Tensor(const Tensors&)> run;
  // The reference is computed in float64, so this covers the rounding of the result's dtype.
  double tolerance = 1e-5;
  std::function<at::Tensor(const Tensors&)> reference = run;
};

at::Tensor matmul(const Tensors& x) { return x[0].mm(x[1].t()).relu(); }

KernelCase matmul_case(const char* name, int64_t rows, at::ScalarType dtype, double tolerance) {
  return {name, [=] { return Tensors{eighths({rows, 67}, dtype), eighths({45, 67}, dtype)}; },
          matmul, tolerance};
}

KernelCase convolution_case(const char* name, int64_t channels, int64_t groups, int64_t stride) {
  return {name,
          [=] {
            return Tensors{eighths({2, channels, 19, 18}),
                           eighths({channels, channels / groups, 3, 3})};
          },
          [=](const Tensors& x) { return at::conv2d(x[0], x[1], {}, stride, 1, 1, groups); }};
}

KernelCase attention_case(const char* name, int64_t queries) {
  return {name, [=] { return Tensors{eighths({2, 3, queries, 20}), eighths({2, 3, 41, 20})}; },
          [](const Tensors& x) { return at::scaled_dot_product_attention(x[0], x[1], x[1]); }};
}

std::vector<KernelCase> kernel_cases() {
  return {
      matmul_case("Float32", 29, at::kFloat, 1e-5),
      matmul_case("OneRow", 1, at::kFloat, 1e-5),
      matmul_case("Float64", 29, at::kDouble, 1e-12),
      matmul_case("BFloat16", 29, at::kBFloat16, 0x1p-8),
      matmul_case("Float16", 29, at::kHalf, 0x1p-11),
      {"Int8", [] { return Tensors{eighths({29, 67}, at::kChar), eighths({45, 67}, at::kChar)}; },
       [](const Tensors& x) { return at::_int_mm(x[0], x[1].t()).relu(); }, 0, matmul},
      {"Int8Weights",
       [] { return Tensors{eighths({3, 64}), eighths({45, 64}, at::kChar), eighths({45})}; },
       [](const Tensors& x) { return at::_weight_int8pack_mm(x[0], x[1], x[2]); }, 1e-5,
       [](const Tensors& x) { return x[0].mm(x[1].t()) * x[2]; }},
      convolution_case("StridedConvolution", 5, 1, 2),
      convolution_case("WideConvolution", 32, 1, 1),
      convolution_case("GroupedConvolution", 24, 3, 1),
      convolution_case("DepthwiseConvolution", 21, 21, 1),
      attention_case("Attention", 37),
      attention_case("OneQuery", 1),
      {"Pooling", [] { return Tensors{eighths({2, 5, 19, 18})}; },
       [](const Tensors& x) { return at::avg_pool2d(x[0], 5, 2); }},
  };
}

class HandwrittenKernel : public testing::TestWithParam<KernelCase> {};

TEST_P(HandwrittenKernel, AgreesWithAten) {
  const KernelCase& given = GetParam();
  register_device();
  clear_metrics();
  Tensors on_device;
  Tensors doubles;
  for (const at::Tensor& input : given.inputs()) {
    on_device.push_back(input.to(kiln_device()));
    doubles.push_back(input.to(at::kDouble));
  }
  const at::Tensor result = given.run(on_device);
  Context::instance().cut(Cause::Kind::Sync);
  EXPECT_GT(counter("KernelLaunch").value(), 0);
  // These count the calls that ATen ran.
  for (const auto& [name, count] : counter_values())
    EXPECT_FALSE(name.starts_with("unfused::") || name.starts_with("aten::")) << name;
  const at::Tensor expected = given.reference(doubles);
  EXPECT_TRUE(result.cpu().to(at::kDouble).allclose(expected, given.tolerance, given.tolerance));
}

INSTANTIATE_TEST_SUITE_P(All, HandwrittenKernel, testing::ValuesIn(kernel_cases()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace kiln
