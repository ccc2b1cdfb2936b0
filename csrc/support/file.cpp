#include "support/file.h"

#include <c10/util/StringUtil.h>
#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace kiln {

void throw_file_error(const char* action, const std::filesystem::path& path) {
  const int error = errno;
  throw std::system_error(error, std::generic_category(), c10::str("cannot ", action, " ", path));
}

File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC)) {
  check(descriptor_ >= 0, "open");
}

File::File(const File& folder, const char* name, int flags)
    : path_(folder.path_ / name),
      descriptor_(openat(folder.descriptor_, name, flags | O_CLOEXEC, 0666)) {
  check(descriptor_ >= 0, "open");
}

std::optional<File> File::open_if_exists(const std::filesystem::path& path, int flags) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC);
  if (descriptor >= 0) return File(descriptor, path);
  if (errno != ENOENT) throw_file_error("open", path);
  return std::nullopt;
}

File File::create_unique(const std::filesystem::path& pattern) {
  std::string name = pattern;
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) throw_file_error("create", pattern);
  return {descriptor, name};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

void File::check(bool has_worked, const char* action) const {
  if (!has_worked) throw_file_error(action, path_);
}

struct stat File::status() const {
  struct stat result{};
  check(fstat(descriptor_, &result) == 0, "stat");
  return result;
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data(), bytes.size(), offset));
    check(done >= 0, "read");
    if (done == 0) throw std::runtime_error(c10::str(path_, " is damaged: it ends early"));
    offset += done;
    bytes = bytes.subspan(done);
  }
}

void File::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done =
        TEMP_FAILURE_RETRY(pwrite(descriptor_, bytes.data(), bytes.size(), offset));
    check(done > 0, "write");
    offset += done;
    bytes = bytes.subspan(done);
  }
}

void File::reserve(int64_t bytes) const {
  const std::string action = c10::str("reserve ", bytes, " bytes for");
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, 0, bytes);
  errno = error;
  check(error == 0, action.c_str());
}

void File::expect_size(int64_t bytes) const {
  const int64_t size = status().st_size;
  if (size == bytes) return;
  throw std::runtime_error(
      c10::str(path_, " is damaged: it has ", size, " bytes and should have ", bytes));
}

void File::sync() const { check(fsync(descriptor_) == 0, "sync"); }

void File::rename(const char* from, const char* to) const {
  check(renameat(descriptor_, from, descriptor_, to) == 0, "rename a file in");
}

}  // namespace kiln
