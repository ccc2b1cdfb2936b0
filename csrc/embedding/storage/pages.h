#pragma once

#include <cstddef>

namespace kiln::embedding {

// Zeroed memory, on huge pages where the system allows: with small ones, nearly every row misses
// the TLB.
class Pages {
 public:
  // `purpose` ends the message of a failure.
  Pages(size_t bytes, const char* purpose);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::byte* start() const { return static_cast<std::byte*>(start_); }

 private:
  size_t bytes_;
  void* start_;
};

}  // namespace kiln::embedding
