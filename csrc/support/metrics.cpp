#include "support/metrics.h"

#include <pthread.h>
#include <algorithm>
#include <mutex>

namespace kiln {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, Counter> counters;
  std::map<std::string, Timing> timings;
};

// Never destroyed: work can run while the process exits.
Registry& registry() {
  static auto* const instance = [] {
    const auto unlock = [] { registry().mutex.unlock(); };
    pthread_atfork([] { registry().mutex.lock(); }, unlock, unlock);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

void Timing::add(int64_t nanoseconds) {
  samples_[count_++ % kSamples] = nanoseconds;
  total_ns_ += nanoseconds;
}

TimingData Timing::data() const {
  TimingData data{.count = count_, .total_ns = total_ns_};
  for (int64_t sample = std::max<int64_t>(data.count - kSamples, 0); sample < data.count;
       ++sample) {
    data.recent_ns.push_back(samples_[sample % kSamples]);
  }
  return data;
}

void Timing::clear() {
  count_ = 0;
  total_ns_ = 0;
}

Counter& counter(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().counters[name];
}

Timing& timing(const std::string& name) {
  const std::scoped_lock lock(registry().mutex);
  return registry().timings[name];
}

std::map<std::string, int64_t> counter_values() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, int64_t> values;
  for (const auto& [name, counter] : registry().counters) {
    if (counter.value() > 0) values[name] = counter.value();
  }
  return values;
}

std::map<std::string, TimingData> timing_values() {
  const std::scoped_lock lock(registry().mutex);
  std::map<std::string, TimingData> values;
  for (const auto& [name, timing] : registry().timings) {
    if (TimingData data = timing.data(); data.count > 0) values[name] = std::move(data);
  }
  return values;
}

void clear_metrics() {
  const std::scoped_lock lock(registry().mutex);
  for (auto& [name, counter] : registry().counters) counter.clear();
  for (auto& [name, timing] : registry().timings) timing.clear();
}

}  // namespace kiln
