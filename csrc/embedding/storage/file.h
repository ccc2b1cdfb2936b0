#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

namespace kiln::embedding {

// An open file or folder. A call does all that it is asked to, or throws an error that names it.
class File {
 public:
  File(std::filesystem::path path, int flags);
  // Opens `name` in that folder, wherever it has been moved.
  File(const File& folder, const char* name, int flags);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  void read(int64_t offset, std::span<std::byte> bytes) const;
  // Reads what is in the system's cache. Otherwise it asks the disk for it, and returns false.
  bool read_or_request(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void reserve(int64_t bytes) const;
  void expect_size(int64_t bytes) const;
  void sync() const;
  // Within this folder.
  void rename(const char* from, const char* to) const;

 private:
  void check(bool has_worked, const char* action) const;

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace kiln::embedding
