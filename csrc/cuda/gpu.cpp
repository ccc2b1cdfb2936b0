#include "cuda/gpu.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace kiln::cuda {
namespace {

constexpr int kOldestCapability = 8;

thread_local bool is_capturing = false;

c10::impl::VirtualGuardImpl streams() { return {c10::kCUDA}; }

c10::Device find_device(c10::DeviceIndex index) {
  try {
    driver().init(0);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, error.msg(), ". The CUDA target needs an NVIDIA GPU and its driver");
  }
  TORCH_CHECK(at::hasCUDA(),
              "kiln: the CUDA target needs a CUDA build of PyTorch that can use the "
              "GPU, but torch.cuda.is_available() is False");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return index < 0 ? streams().getDevice() : c10::Device(c10::kCUDA, index);
}

CUctx_st* primary_context(c10::Device device) {
  int handle = 0;
  driver().get_device(&handle, device.index());
  int major = 0;
  driver().get_attribute(&major, kCapabilityMajor, handle);
  TORCH_CHECK(major >= kOldestCapability,
              "kiln: the CUDA target needs a GPU of compute capability ", kOldestCapability,
              ".0 or later, but ", device, " has ", major, ".x");
  CUctx_st* context = nullptr;
  driver().retain_primary_context(&context, handle);
  return context;
}

}  // namespace

Gpu::Gpu(c10::DeviceIndex index)
    : device_(find_device(index)),
      context_(primary_context(device_)),
      capture_stream_(streams().getStreamFromGlobalPool(device_)) {
  workspace_memory_ = allocate(Workspace::kPartialBytes + int64_t{sizeof(failure_)});
  workspace_.partials = reinterpret_cast<intptr_t>(workspace_memory_.get());
  workspace_.failure = workspace_.partials + Workspace::kPartialBytes;
  failure_ = -1;
  forget_failure();
}

Gpu::Scope::~Scope() {
  CUctx_st* context = nullptr;
  driver().pop_context.try_call(&context);
}

Gpu::CaptureScope::CaptureScope(const Gpu& gpu)
    : outer_(streams().exchangeStream(gpu.capture_stream_)) {
  is_capturing = true;
}

Gpu::CaptureScope::~CaptureScope() {
  is_capturing = false;
  streams().exchangeStream(outer_);
}

c10::DataPtr Gpu::allocate(int64_t bytes) {
  const Scope scope(*this);
  // The block may have been freed with work on another stream still pending.
  stream();
  return c10::GetAllocator(c10::kCUDA)->allocate(bytes);
}

CUstream_st* Gpu::stream() {
  auto* current = static_cast<CUstream_st*>(streams().getStream(device_).native_handle());
  if (is_capturing) return current;
  const std::scoped_lock lock(mutex_);
  if (busy_stream_ && *busy_stream_ != current) driver().synchronize(*busy_stream_);
  busy_stream_ = current;
  return current;
}

void Gpu::copy(void* to, const void* from, int64_t bytes, Direction direction) {
  if (bytes == 0) return;
  const Scope scope(*this);
  CUstream_st* current = stream();
  driver().copy(to, from, bytes, current);
  if (direction != Direction::OnDevice) driver().synchronize(current);
}

void Gpu::wait() {
  const std::scoped_lock lock(mutex_);
  if (!busy_stream_) return;
  const Scope scope(*this);
  driver().synchronize(*busy_stream_);
}

std::optional<int64_t> Gpu::find_failure() {
  if (may_have_failed_ && failure_ == 0) {
    const auto* word = static_cast<std::byte*>(workspace_memory_.get()) + Workspace::kPartialBytes;
    copy(&failure_, word, sizeof(failure_), Direction::ToHost);
    may_have_failed_ = failure_ != 0;
  }
  return failure_ != 0 ? std::optional(failure_) : std::nullopt;
}

void Gpu::forget_failure() {
  if (std::exchange(failure_, 0) == 0) return;
  auto* word = static_cast<std::byte*>(workspace_memory_.get()) + Workspace::kPartialBytes;
  copy(word, &failure_, sizeof(failure_), Direction::FromHost);
  may_have_failed_ = false;
}

void Gpu::retire(std::function<void()> release) {
  const std::scoped_lock lock(mutex_);
  retired_.push_back(std::move(release));
}

void Gpu::collect() {
  std::vector<std::function<void()>> retired;
  {
    const std::scoped_lock lock(mutex_);
    retired.swap(retired_);
  }
  if (retired.empty()) return;
  wait();
  const Scope scope(*this);
  for (const auto& release : retired) release();
}

}  // namespace kiln::cuda
