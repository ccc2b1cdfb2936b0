#include "embedding/storage/mapping.h"

#include <sys/mman.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <utility>

namespace kiln::embedding {
namespace {

thread_local sigjmp_buf* volatile way_out = nullptr;
struct sigaction displaced_handler;

void on_bus_error(int signal) {
  if (way_out != nullptr) siglongjmp(*way_out, 1);
  // The other handler may pass the signal back, and the default then ends the process.
  const struct sigaction next = std::exchange(displaced_handler, {});
  sigaction(signal, &next, nullptr);
  raise(signal);
}

}  // namespace

Mapping::Mapping(int descriptor, int64_t bytes) : bytes_(bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) return;
  madvise(start, bytes, MADV_HUGEPAGE);
  start_ = static_cast<std::byte*>(start);
}

Mapping::~Mapping() {
  if (start_ != nullptr) munmap(start_, bytes_);
}

void Mapping::watch() {
  struct sigaction ours{};
  ours.sa_handler = on_bus_error;
  // The jump restores no mask of signals, which would take a system call for each attempt.
  ours.sa_flags = SA_NODEFER;
  struct sigaction before{};
  sigaction(SIGBUS, &ours, &before);
  if (before.sa_handler != on_bus_error) displaced_handler = before;
}

bool Mapping::attempt(c10::function_ref<void()> access) {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    way_out = nullptr;
    return false;
  }
  way_out = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  access();
  std::atomic_signal_fence(std::memory_order_seq_cst);
  way_out = nullptr;
  return true;
}

}  // namespace kiln::embedding
