#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>

namespace kiln::embedding {

// A file's pages in the page cache, to be read and written without system calls.
class Mapping {
 public:
  Mapping(int descriptor, int64_t bytes);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  // Null if the system cannot map the file.
  std::byte* start() const { return start_; }

  // The system reports a failed disk to a mapping with SIGBUS. This stops `access` there and
  // returns false, so `access` must hold nothing that has a destructor. Call watch() first.
  static bool attempt(c10::function_ref<void()> access);

  // Installs the signal's handler, again if another has taken its place. A signal from anywhere
  // else is passed on.
  static void watch();

 private:
  int64_t bytes_;
  std::byte* start_ = nullptr;
};

}  // namespace kiln::embedding
