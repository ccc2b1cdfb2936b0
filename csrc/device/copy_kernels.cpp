#include "device/kernels.h"
#include "record/recorder.h"
#include "record/transfer.h"
#include "runtime/context.h"
#include "runtime/listener.h"
#include "runtime/native.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

using at::Tensor;

Timing& download_time() {
  return *made_once([] { return &timing("TransferFromDeviceTime"); });
}

Cause read_by(const char* name) { return {Cause::Kind::Read, name, &counter(name)}; }

void record_copy(const Tensor& destination, const Tensor& source) {
  torch::jit::Stack stack{destination, source, false};
  record(copy_signature(), stack);
}

void download(const Tensor& destination, const Tensor& source) {
  const Cause& cause = made_once([] { return read_by("aten::copy_"); });
  const Tensor native = borrow(source, Use::Read, cause);
  const Stopwatch stopwatch(download_time());
  const NativeScope scope;
  destination.copy_(native);
}

Tensor& copy(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  if (self.is_same(source) || self.is_meta()) return self;
  TORCH_CHECK(!self._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`, if you "
              "want a mutable zero tensor.");
  if (!is_kiln(self)) {
    download(self, source);
  } else if (is_kiln(source)) {
    record_copy(self, source);
  } else if (Context::Diversion::is_active() || Listener::current() != nullptr ||
             !upload_into_unused(self, source)) {
    // The write keeps its place among the pending uses, but the source may change before the cut.
    // A capture has to repeat it on each replay.
    record_copy(self, source.is_cpu() && source.dim() == 0 ? source : upload(source));
  }
  return self;
}

Tensor copy_from(const Tensor& source, const Tensor& destination, bool non_blocking) {
  Tensor self = destination;
  return copy(self, source, non_blocking);
}

at::Scalar read_unheard(const Tensor& self) {
  const Listener::Pause pause;
  const Cause& cause = made_once([] { return read_by("aten::_local_scalar_dense"); });
  const Tensor native = borrow(self, Use::Read, cause);
  const Stopwatch stopwatch(download_time());
  return number_in(native);
}

at::Scalar read_scalar(const Tensor& self) {
  const at::Scalar value = read_unheard(self);
  if (Listener* listener = Listener::current()) listener->on_read(view_of(self), value);
  return value;
}

}  // namespace

void register_copy_kernels(torch::Library& library) {
  library.impl("copy_", TORCH_FN(copy));
  library.impl("_copy_from", TORCH_FN(copy_from));
  library.impl("_local_scalar_dense", TORCH_FN(read_scalar));
}

}  // namespace kiln
