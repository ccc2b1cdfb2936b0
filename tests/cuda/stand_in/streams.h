// Streams, which put their work off until something waits for it, and graphs.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

using Work = std::function<void()>;

struct Graph {
  std::vector<std::shared_ptr<Work>> nodes;
  uint64_t id = 0;
};

// An executable graph: each node's current work, in order.
struct Executable {
  std::vector<Work> steps;
  std::map<const void*, size_t> positions;  // by the graph's node
};

struct Stream {
  std::deque<Work> pending;
  uint64_t finished = 0;
  std::unique_ptr<Graph> capture;
  bool is_invalidated = false;
  void* last_node = nullptr;

  void enqueue(Work work);
  // Runs the work until so much has finished in all, without the host's knowing.
  void run_until(uint64_t count);
  void drain() { run_until(finished + pending.size()); }
  // As the host would. It throws during a capture.
  void wait();
};

// For a handle, which is null or small for the default stream.
Stream& stream_of(void* handle);
void* create_stream();
void wait_for_all();

// Everything here, and the memory, needs it.
std::unique_lock<std::recursive_mutex> lock();

// A fault on the device ends the context, so every later call fails.
void fault(const std::string& reason);
bool has_faulted();

// Kernels are loaded but not run.
bool is_dry_run();
int64_t& counter(const std::string& name);

}  // namespace stand_in
