#include "embedding/storage/file.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace kiln::embedding {

File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC)) {
  check(descriptor_ >= 0, "open");
}

File::File(const File& folder, const char* name, int flags)
    : path_(folder.path_ / name),
      descriptor_(openat(folder.descriptor_, name, flags | O_CLOEXEC, 0666)) {
  check(descriptor_ >= 0, "open");
}

File::~File() { close(descriptor_); }

void File::check(bool has_worked, const char* action) const {
  const int error = errno;
  TORCH_CHECK(has_worked, "embeddings: cannot ", action, " ", path_, ": ",
              std::generic_category().message(error));
}

void File::read(int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = TEMP_FAILURE_RETRY(pread(descriptor_, bytes.data(), bytes.size(), offset));
    check(done >= 0, "read");
    TORCH_CHECK(done > 0, "embeddings: ", path_, " is damaged: it ends early");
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

// What a submission leaves undone goes through the plain calls, which tell why if they fail too.
void File::read(std::span<const Piece> pieces) const {
  const std::vector<Piece> requested = submit(descriptor_, Request::ReadCached, pieces);
  for (const auto& [offset, bytes] : submit(descriptor_, Request::Read, requested))
    read(offset, bytes);
}

void File::write(std::span<const Piece> pieces) const {
  for (const auto& [offset, bytes] : submit(descriptor_, Request::Write, pieces))
    write(offset, bytes);
}

void File::reserve(int64_t bytes) const {
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, 0, bytes);
  errno = error;
  check(error == 0, c10::str("reserve ", bytes, " bytes for").c_str());
}

void File::expect_size(int64_t bytes) const {
  struct stat status{};
  check(fstat(descriptor_, &status) == 0, "measure");
  TORCH_CHECK(status.st_size == bytes, "embeddings: ", path_, " is damaged: it has ",
              status.st_size, " bytes and should have ", bytes);
}

void File::sync() const { check(fsync(descriptor_) == 0, "sync"); }

void File::rename(const char* from, const char* to) const {
  check(renameat(descriptor_, from, descriptor_, to) == 0, "rename a file in");
}

}  // namespace kiln::embedding
