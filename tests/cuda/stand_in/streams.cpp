#include "streams.h"

#include <cstdio>
#include <cstdlib>
#include <list>
#include <stdexcept>

namespace stand_in {
namespace {

// As a real queue of launches, this one is bounded.
constexpr size_t kMaxPending = 4096;

struct Device {
  std::recursive_mutex mutex;
  std::list<Stream> streams{1};
  std::map<std::string, int64_t> counters;
  bool has_faulted = false;
};

Device& device() {
  static auto* const made = new Device;
  return *made;
}

}  // namespace

void Stream::enqueue(Work work) {
  if (capture) {
    last_node = capture->nodes.emplace_back(std::make_shared<Work>(std::move(work))).get();
    return;
  }
  pending.push_back(std::move(work));
  if (pending.size() > kMaxPending) run_until(finished + 1);
}

void Stream::run_until(uint64_t count) {
  while (finished < count) {
    const Work work = std::move(pending.front());
    pending.pop_front();
    ++finished;
    try {
      if (!has_faulted()) work();
    } catch (const std::exception& error) {
      fault(error.what());
    }
  }
}

void Stream::wait() {
  if (capture) {
    is_invalidated = true;
    throw std::runtime_error("the host waits for a stream that is being captured");
  }
  ++counter("waits");
  drain();
}

Stream& stream_of(void* handle) {
  constexpr uintptr_t kLastDefaultHandle = 2;
  const bool is_default = reinterpret_cast<uintptr_t>(handle) <= kLastDefaultHandle;
  return is_default ? device().streams.front() : *static_cast<Stream*>(handle);
}

void* create_stream() { return &device().streams.emplace_back(); }

void wait_for_all() {
  ++counter("waits");
  for (Stream& stream : device().streams) stream.drain();
}

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(device().mutex); }

void fault(const std::string& reason) {
  std::fprintf(stderr, "the emulated GPU has faulted: %s\n", reason.c_str());
  device().has_faulted = true;
}

bool has_faulted() { return device().has_faulted; }

bool is_dry_run() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets it meanwhile
  static const bool is_set = std::getenv("STAND_IN_DRY_RUN") != nullptr;
  return is_set;
}

int64_t& counter(const std::string& name) { return device().counters[name]; }

}  // namespace stand_in

extern "C" int64_t stand_in_counter(const char* name) {
  const auto held = stand_in::lock();
  if (std::string_view(name) == "pending") return std::ssize(stand_in::stream_of(nullptr).pending);
  return stand_in::counter(name);
}
