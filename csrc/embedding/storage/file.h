#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include "embedding/storage/submission.h"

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

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }

  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  // The disk may fetch the pieces at the same time.
  void read(std::span<const Piece> pieces) const;
  void write(std::span<const Piece> pieces) const;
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
