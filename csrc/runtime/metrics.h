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
  int64_t total_ns() const { return total_ns_; }
  TimingData data() const;
  void clear();

 private:
  static constexpr int64_t kSamples = 1024;

  std::atomic<int64_t> count_{0};
  std::atomic<int64_t> total_ns_{0};
  std::array<std::atomic<int64_t>, kSamples> samples_{};
};

// Adds its own lifetime to a timing, less what `nested` gains meanwhile.
class Stopwatch {
 public:
  explicit Stopwatch(Timing& timing, const Timing* nested = nullptr)
      : timing_(timing), nested_(nested), start_(now()) {}
  ~Stopwatch() { timing_.add(now() - start_); }
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  int64_t now() const {
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now().time_since_epoch();
    return time.count() - (nested_ == nullptr ? 0 : nested_->total_ns());
  }

  Timing& timing_;
  const Timing* nested_;
  int64_t start_;
};

// These create the entry on first use, which takes a lock: keep the reference.
Counter& counter(const std::string& name);
Timing& timing(const std::string& name);

// Those that have counted something since the last clear.
std::map<std::string, int64_t> counter_values();
std::map<std::string, TimingData> timing_values();
void clear_metrics();

}  // namespace kiln
