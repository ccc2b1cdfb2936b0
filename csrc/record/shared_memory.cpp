#include "record/shared_memory.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <memory>
#include <utility>

#include "runtime/guards.h"
#include "runtime/native.h"
#include "support/made_once.h"
#include "support/metrics.h"

namespace kiln {
namespace {

// A loan for writing, so the buffer has no version and no packed copy.
using HostLoan = std::shared_ptr<const c10::DataPtr>;

// The context's lock protects it. A loan ends on any thread and without that lock, so its entry is
// only swept later.
class HostLoans {
 public:
  static HostLoans& instance() {
    return *made_once([] { return new HostLoans; });
  }

  HostLoan take(Buffer& buffer) {
    const auto lend = [&] { return std::make_shared<const c10::DataPtr>(buffer.lend(true)); };
    if (buffer.bytes() == 0) return lend();
    if (loans_.size() >= sweep_at_) {
      std::erase_if(loans_, [](const auto& entry) { return entry.second.loan.expired(); });
      sweep_at_ = 2 * loans_.size() + 1;
    }
    const auto start = reinterpret_cast<uintptr_t>(buffer.data());
    Entry& entry = loans_[start];
    if (HostLoan loan = entry.loan.lock()) return loan;
    HostLoan loan = lend();
    entry = {loan, start + buffer.bytes()};
    // Stale entries for earlier owners of this memory would hide it from covers().
    loans_.erase(loans_.upper_bound(start), loans_.lower_bound(entry.end));
    return loan;
  }

  bool covers(uintptr_t address) const {
    const auto next = loans_.upper_bound(address);
    if (next == loans_.begin()) return false;
    const Entry& entry = std::prev(next)->second;
    return address < entry.end && !entry.loan.expired();
  }

 private:
  struct Entry {
    std::weak_ptr<const c10::DataPtr> loan;
    uintptr_t end = 0;
  };

  std::map<uintptr_t, Entry> loans_;  // by their first byte
  size_t sweep_at_ = 0;
};

// The context of a CPU storage over a buffer. Holding the kiln storage keeps autograd from taking
// it for one that nobody else can see.
struct HostView {
  HostLoan loan;
  c10::Storage storage;
};

// The context of a kiln storage over the host's memory.
struct DeviceView {
  c10::DataPtr name;
  HostLoan loan;
};

template <typename Owner>
void delete_owner(void* owner) {
  delete static_cast<Owner*>(owner);
}

void check_is_in_host_memory() {
  const c10::Device native = Context::instance().target().native_device();
  TORCH_CHECK_TYPE(native.is_cpu(), "kiln: the device's tensors are on ", native,
                   ", so the host cannot share their memory. Use Tensor.cpu() to copy one first");
}

}  // namespace

at::Tensor share_with_host(const at::Tensor& tensor) {
  check_is_in_host_memory();
  const Cause& cause =
      made_once([] { return Cause{Cause::Kind::Read, "numpy", &counter("numpy")}; });
  const TensorView view = view_of(tensor);
  Context& context = Context::instance();
  auto owner = std::make_unique<HostView>(nullptr, tensor.storage());
  {
    const Context::Lock lock = context.lock();
    // Pending reads have to run too, before the host can write.
    context.materialize(lock, std::array{Claim{view.buffer, Use::ReadWrite}}, cause);
    owner->loan = HostLoans::instance().take(*view.buffer);
  }
  // As in eager. Growing would move the tensor away from the array.
  tensor.storage().unsafeGetStorageImpl()->set_resizable(false);
  c10::DataPtr memory(view.buffer->data(), owner.release(), delete_owner<HostView>,
                      context.target().native_device());
  c10::Storage storage = native_storage(std::move(memory), view.buffer->bytes());
  storage.unsafeGetStorageImpl()->set_resizable(false);
  return native_tensor(std::move(storage), view);
}

bool is_shared_with_device(uintptr_t address) {
  const Context::Lock lock = Context::instance().lock();
  return HostLoans::instance().covers(address);
}

int64_t shared_margin() { return kGuardBytes; }

void place_in_host_memory(const c10::Storage& storage, const c10::Storage& host) {
  check_is_in_host_memory();
  const int64_t bytes = static_cast<int64_t>(host.nbytes()) - 2 * shared_margin();
  TORCH_INTERNAL_ASSERT(storage.device_type() == kKiln && host.device().is_cpu() && bytes >= 0);
  auto owner = std::make_unique<DeviceView>(allocate_buffer(bytes));
  Buffer& buffer = *static_cast<Buffer*>(owner->name.get_context());
  buffer.fill({static_cast<std::byte*>(host.mutable_data()) + shared_margin(),
               new c10::Storage(host), delete_owner<c10::Storage>, host.device()});
  {
    const Context::Lock lock = Context::instance().lock();
    owner->loan = HostLoans::instance().take(buffer);
  }
  storage.set_data_ptr_noswap(
      {buffer.address(), owner.release(), delete_owner<DeviceView>, kiln_device()});
  storage.set_nbytes(bytes);
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

void cut_if_shared(const Context::Lock& lock, std::span<const Claim> claims) {
  const auto is_shared = [](const Claim& claim) {
    const Buffer& buffer = *claim.buffer;
    // Collectives and replays take the version away too, but know when they may write.
    return buffer.state() == Buffer::State::Ready && !buffer.version() && buffer.bytes() > 0 &&
           HostLoans::instance().covers(reinterpret_cast<uintptr_t>(buffer.data()));
  };
  if (std::ranges::none_of(claims, is_shared)) return;
  Context::instance().cut(
      lock,
      made_once([] { return Cause{Cause::Kind::SharedMemory, {}, &counter("SharedMemoryCut")}; }));
}

}  // namespace kiln
