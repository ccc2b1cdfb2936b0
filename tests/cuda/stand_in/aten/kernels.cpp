// Replaces the CUDA kernels of ATen's operators with their CPU kernels, run on the mirror of the
// emulated GPU's memory. An operator that has no CUDA kernel gets none.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "../memory.h"
#include "../streams.h"
#include "attention.h"
#include "cuda/graphs.h"
#include "graph/tensor_lists.h"

static_assert(sizeof(at::cuda::CUDAGraph) <= kiln::cuda::kTorchGraphBytes);

namespace stand_in {
namespace {

using at::Tensor;
using torch::jit::Stack;

// Their CUDA kernels launch nothing, so they run as they are.
constexpr auto kReal = std::to_array<std::string_view>(
    {"aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense",
     "aten::_reshape_alias", "aten::as_strided", "aten::empty", "aten::empty_strided",
     "aten::is_set_to", "aten::record_stream", "aten::resize_", "aten::set_", "aten::unfold",
     "aten::view", "aten::view_as_complex", "aten::view_as_real"});
// They have one kernel for all devices, which launches.
constexpr auto kShared = std::to_array<std::string_view>(
    {"aten::_convolution", "aten::convolution", "aten::copy_", "aten::mode"});

Stream& current_stream() {
  return stream_of(
      c10::impl::VirtualGuardImpl(c10::kCUDA).getStream({c10::kCUDA, 0}).native_handle());
}

// CPU tensors over the mirror. Like a launch, they know only addresses, and keep nothing alive.
class Mirrors {
 public:
  explicit Mirrors(bool are_zeros) : are_zeros_(are_zeros) {}

  Tensor of(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    Tensor& known = tensors_[tensor.unsafeGetTensorImpl()];
    if (known.defined()) return known;
    known = at::detail::make_tensor<c10::TensorImpl>(
        storage_of(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    known.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    known._set_conj(tensor.is_conj());
    known._set_neg(tensor.is_neg());
    return known;
  }

  Stack of(const Stack& args) {
    Stack mirrored;
    for (const c10::IValue& arg : args) {
      if (arg.isDevice()) {
        mirrored.emplace_back(c10::Device(c10::kCPU));
      } else if (arg.isGenerator() && arg.toGenerator().defined()) {
        TORCH_CHECK(arg.toGenerator().device().is_cuda(),
                    "Expected a 'cuda' device type for generator");
        mirrored.emplace_back(at::detail::createCPUGenerator(arg.toGenerator().current_seed()));
      } else {
        mirrored.push_back(
            kiln::map_tensors(arg, [&](const Tensor& tensor) { return of(tensor); }));
      }
    }
    return mirrored;
  }

 private:
  c10::Storage storage_of(const c10::Storage& given) {
    c10::Storage& known = storages_[given.unsafeGetStorageImpl()];
    if (known) return known;
    const size_t bytes = given.nbytes();
    if (are_zeros_ || bytes == 0)
      return known = at::zeros({static_cast<int64_t>(bytes)}, at::kByte).storage();
    return known = c10::Storage(
               c10::Storage::use_byte_size_t(), bytes,
               {mirror_of(reinterpret_cast<uintptr_t>(given.data()), bytes), c10::kCPU},
               c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  }

  bool are_zeros_;
  std::map<const void*, Tensor> tensors_;
  std::map<const void*, c10::Storage> storages_;
};

void check_devices(const c10::FunctionSchema& schema, const Stack& args) {
  for (size_t at = 0; at < args.size(); ++at) {
    kiln::for_each_tensor(args[at], [&](const Tensor& tensor) {
      if (tensor.is_cuda()) return;
      const bool is_transfer = schema.name() == "aten::copy_" || args[at].isOptionalTensorList();
      TORCH_CHECK(is_transfer || tensor.dim() == 0,
                  "Expected all tensors to be on the same device, but ", schema.name(), " got ",
                  schema.arguments()[at].name(), " on the CPU");
      if (is_transfer) current_stream().wait();
    });
  }
}

// Where the CPU's kernel finds a bad index, CUDA's asserts.
void compute(const c10::OperatorHandle& op, Stack& stack) {
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  if (op.schema().name() == "aten::_int_mm") {
    const Tensor& right = stack[1].toTensor();
    TORCH_CHECK(stack[0].toTensor().size(0) > 16 &&
                    stack[0].toTensor().scalar_type() == at::kChar && right.size(0) % 8 == 0 &&
                    right.size(1) % 8 == 0,
                "CUDA takes only int8, more than 16 rows, and multiples of 8");
  }
  try {
    if (!run_attention(op.schema().name(), stack)) op.callBoxed(stack);
  } catch (const c10::Error& error) {
    const auto says = [&](const char* text) { return error.msg().find(text) != std::string::npos; };
    if ((says("out of range") || says("out of bounds")) && (says("ndex") || says("Target")) &&
        !says("Dimension"))
      fault("a device-side assert in " + op.schema().name() + ": " + error.msg());
    throw;
  }
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> tensors;
  for (const c10::IValue& value : values)
    kiln::for_each_tensor(value, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

// Gives the results their places on the device. An argument may have been resized.
Stack place_results(const Stack& args, const Stack& mirrored, Stack results) {
  const std::vector<Tensor> given = tensors_in(args);
  const std::vector<Tensor> seen = tensors_in(mirrored);
  for (c10::IValue& result : results) {
    result = kiln::map_tensors(result, [&](const Tensor& tensor) {
      const auto same =
          std::ranges::find_if(seen, [&](const Tensor& each) { return each.is_same(tensor); });
      if (same == seen.end())
        return at::empty_strided(tensor.sizes(), tensor.strides(),
                                 tensor.options().device(c10::kCUDA));
      const Tensor& argument = given[same - seen.begin()];
      if (argument.sizes() == tensor.sizes()) return argument;
      const size_t elements = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
      argument.resize_(static_cast<int64_t>(elements))
          .as_strided_(tensor.sizes(), tensor.strides());
      return argument;
    });
  }
  return results;
}

void deliver(const Stack& results, const std::vector<Tensor>& places) {
  const std::vector<Tensor> computed = tensors_in(results);
  for (size_t at = 0; at < places.size(); ++at) {
    if (computed[at].const_data_ptr() == places[at].const_data_ptr()) continue;
    Tensor place = places[at];
    Tensor source = computed[at];
    for (int64_t dim = 0; dim < place.dim() && place.numel() > 0; ++dim) {
      if (place.stride(dim) != 0) continue;
      place = place.narrow(dim, 0, 1);
      source = source.narrow(dim, 0, 1);
    }
    place.copy_(source);
  }
}

// The results' sizes are known only by running it, so it runs at once, behind the stream's work. In
// a capture it runs on zeros for those, and again at each launch of the graph.
void run_on_mirror(const c10::OperatorHandle& op, Stack* stack) {
  const auto held = lock();
  const Stack args = torch::jit::pop(*stack, op.schema().arguments().size());
  Stream& stream = current_stream();
  check_devices(op.schema(), args);
  if (!stream.capture) stream.drain();
  TORCH_CHECK(!has_faulted(), "CUDA error: unspecified launch failure");
  ++counter(op.schema().name());

  const Stack mirrored = Mirrors(/*are_zeros=*/stream.capture != nullptr).of(args);
  Stack results = mirrored;
  compute(op, results);
  const Stack placed = place_results(args, mirrored, results);
  const c10::InferenceMode untracked;
  std::vector<Tensor> places = tensors_in(placed);
  for (Tensor& place : places) place = Mirrors(/*are_zeros=*/false).of(place);
  if (stream.capture) {
    stream.enqueue([op, places, inputs = Mirrors(/*are_zeros=*/false).of(args)] {
      const c10::InferenceMode untracked;
      Stack again = inputs;
      compute(op, again);
      deliver(again, places);
    });
  } else {
    if (!stream.pending.empty()) stream.drain();
    deliver(results, places);
  }
  stack->insert(stack->end(), placed.begin(), placed.end());
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace
}  // namespace stand_in

extern "C" void stand_in_replace_kernels() {
  using namespace stand_in;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard about_overriding(&silence);
  auto* library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || std::ranges::count(kReal, name.name) > 0) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
        std::ranges::count(kShared, name.name) > 0)
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<run_on_mirror>());
  }
}
