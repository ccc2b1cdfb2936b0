// Machine code that outlives the process, one file for each kernel.
//
// The entries lie in a subfolder that Kiln makes, and are named by the hash of their key. Each
// holds a checksum of the rest, the key's length and the key, and the code. A damaged entry is
// deleted. A folder that cannot be used costs one warning, and never a result.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace kiln {

class DiskCache {
 public:
  static constexpr int64_t kMaxBytes = int64_t{128} << 20;

  struct Usage {
    int64_t files = 0;
    int64_t bytes = 0;
  };

  // An empty path turns it off.
  void move_to(const std::filesystem::path& folder, bool is_read_only);
  bool is_on() const { return !folder_.empty(); }
  const std::filesystem::path& folder() const { return folder_; }

  std::optional<std::string> read(std::string_view key);
  void write(std::string_view key, std::string_view code);

  // These two throw std::filesystem::filesystem_error.
  Usage usage() const;
  void clear() const;

 private:
  std::filesystem::path entries() const;

  void trim() const;
  void warn(const std::string& problem);

  std::filesystem::path folder_;
  bool is_read_only_ = false;
  bool has_warned_ = false;
  int64_t bytes_until_trim_ = 0;
};

}  // namespace kiln
