// Counters and timings, by name. They can be updated and read from any thread without a lock.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kiln {

class Counter {
 public:
  void add(int64_t count = 1) { value_.fetch_add(count, std::memory_order_relaxed); }
  int64_t value() const { return value_.load(std::memory_order_relaxed); }
  void clear() { value_ = 0; }

 private:
  std::atomic<int64_t> value_{0};
};

struct TimingData {
  int64_t count = 0;
  int64_t total_ns = 0;
  std::vector<int64_t> recent_ns;  // oldest first
};

class Timing {
 public:
  void add(int64_t nanoseconds);

  TimingData data() const;
  void clear();

 private:
  static constexpr int64_t kSamples = 1024;

  std::atomic<int64_t> count_{0};
  std::atomic<int64_t> total_ns_{0};
  std::array<std::atomic<int64_t>, kSamples> samples_{};
};

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Adds its own lifetime to a timing.
class Stopwatch {
 public:
  explicit Stopwatch(Timing& timing) : timing_(timing) {}
  ~Stopwatch() { timing_.add(now_ns() - start_); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  Timing& timing_;
  int64_t start_ = now_ns();
};

// These create the entry on first use, which takes a lock: keep the reference.
Counter& counter(const std::string& name);
Timing& timing(const std::string& name);

// The entries that have counted something since the last clear.
std::map<std::string, int64_t> counter_values();
std::map<std::string, TimingData> timing_values();
void clear_metrics();

}  // namespace kiln
