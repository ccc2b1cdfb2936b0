#include "record/transfer.h"

#include <array>
#include <utility>

#include "runtime/context.h"
#include "runtime/listener.h"
#include "runtime/native.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

at::Tensor over_memory(const TensorView& view, Use use) {
  return native_tensor(native_storage(view.buffer->lend(use != Use::Read), view.buffer->bytes()),
                       view);
}

}  // namespace

at::Tensor borrow(const at::Tensor& tensor, Use use, const Cause& cause) {
  const TensorView view = view_of(tensor);
  Context& context = Context::instance();
  context.materialize(context.lock(), std::array{Claim{view.buffer, use}}, cause);
  const NativeScope scope;
  return over_memory(view, use);
}

at::Tensor adopt(const at::Tensor& native) {
  const bool keeps_strides = has_distinct_elements(native.sizes(), native.strides());
  at::Tensor tensor = new_tensor(keeps_strides ? Shape::of(native) : Shape::dense_like(native));
  const TensorView view = view_of(tensor);
  const int64_t bytes = view.buffer->bytes();
  if (c10::DataPtr memory = take_memory(native, view, bytes)) {
    view.buffer->fill(Context::instance().target().adopt(std::move(memory), bytes));
  } else {
    upload_into_unused(tensor, native);
  }
  return tensor;
}

bool upload_into_unused(const at::Tensor& destination, const at::Tensor& source) {
  const TensorView view = view_of(destination);
  Context& context = Context::instance();
  {
    const Context::Lock lock = context.lock();
    const auto is_unused = [&] {
      return view.buffer->state() == Buffer::State::Empty && view.buffer->pending.empty();
    };
    if (is_unused()) context.cut_if_too_large(lock, /*is_boundary=*/true);
    if (!is_unused()) return false;
    view.buffer->fill(context.target().allocate(view.buffer->bytes()));
  }
  const Stopwatch stopwatch(*made_once([] { return &timing("TransferToDeviceTime"); }));
  const NativeScope scope;
  over_memory(view, Use::Write).copy_(source);
  return true;
}

at::Tensor upload(const at::Tensor& source) {
  at::Tensor tensor = new_tensor(Shape::dense_like(source));
  upload_into_unused(tensor, source);
  if (Listener* listener = Listener::current())
    listener->on_upload(*view_of(tensor).buffer, source);
  return tensor;
}

}  // namespace kiln
