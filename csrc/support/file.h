#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

namespace kiln {

// Throws a std::system_error for errno, with the message "cannot <action> <path>".
[[noreturn]] void throw_file_error(const char* action, const std::filesystem::path& path);

// An open file or folder. Each call either completes or throws a std::runtime_error that names the
// path.
class File {
 public:
  File(std::filesystem::path path, int flags);
  // Opens `name` in that folder, even if the folder has been moved.
  File(const File& folder, const char* name, int flags);
  static std::optional<File> open_if_exists(const std::filesystem::path& path, int flags);
  // Creates a private file. The pattern ends in XXXXXX, as for mkstemp.
  static File create_unique(const std::filesystem::path& pattern);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  struct stat status() const;

  void read(int64_t offset, std::span<std::byte> bytes) const;
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  void reserve(int64_t bytes) const;
  void expect_size(int64_t bytes) const;
  void sync() const;
  // Renames a file within this folder.
  void rename(const char* from, const char* to) const;

 private:
  File(int descriptor, std::filesystem::path path)
      : path_(std::move(path)), descriptor_(descriptor) {}
  void check(bool has_worked, const char* action) const;

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace kiln
