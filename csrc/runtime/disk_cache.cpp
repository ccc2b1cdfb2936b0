#include "runtime/disk_cache.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "support/file.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

// The number changes with the layout of an entry.
constexpr std::string_view kSubfolder = "kernels-1";
constexpr std::string_view kSuffix = ".kernel";
constexpr std::string_view kUnfinishedSuffix = ".XXXXXX";
constexpr size_t kHashLength = 40;
constexpr int64_t kMaxEntryBytes = int64_t{4} << 20;
// A trim leaves this much room, and the next one comes when this process has written as much.
constexpr int64_t kTrimRoom = DiskCache::kMaxBytes / 8;

std::string hash(std::string_view bytes) { return c10::sha1(std::string(bytes)).str(); }

std::string header(std::string_view key) { return c10::str(key.size(), ':', key); }

// An entry, or what a killed writer left of one.
bool is_own_name(std::string_view name) {
  if (name.find_first_not_of("0123456789abcdef") != kHashLength) return false;
  name.remove_prefix(kHashLength);
  return name == kSuffix || (name.size() == kSuffix.size() + kUnfinishedSuffix.size() &&
                             name.starts_with(kSuffix) && name[kSuffix.size()] == '.');
}

struct StoredFile {
  fs::path path;
  int64_t bytes;
  int64_t last_used;
};

std::vector<StoredFile> own_files(const fs::path& folder) {
  std::vector<StoredFile> files;
  if (!fs::exists(folder)) return files;
  for (const fs::path& path : fs::directory_iterator(folder)) {
    struct stat status{};
    // Another process may have removed it by now.
    if (is_own_name(path.filename().native()) && lstat(path.c_str(), &status) == 0 &&
        S_ISREG(status.st_mode)) {
      files.push_back({path, status.st_size, status.st_mtime});
    }
  }
  return files;
}

int64_t total_bytes(const std::vector<StoredFile>& files) {
  int64_t bytes = 0;
  for (const StoredFile& file : files) bytes += file.bytes;
  return bytes;
}

// Entries are code that will run, so nobody else may have been able to write them.
void check_private(const fs::path& path, const struct stat& status) {
  if ((status.st_uid != geteuid() && status.st_uid != 0) ||
      (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw std::runtime_error(path.string() + " can be written by other users");
  }
}

// False if it does not exist.
bool check_folder(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) {
    if (errno == ENOENT) return false;
    throw_file_error("open", path);
  }
  check_private(path, status);
  return true;
}

// Empty for a file that is too large to be an entry.
std::optional<std::string> read_file(const fs::path& path) {
  const auto file = File::open_if_exists(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!file) return std::nullopt;
  const struct stat status = file->status();
  check_private(path, status);
  std::string contents(status.st_size <= kMaxEntryBytes ? status.st_size : 0, '\0');
  file->read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

// Readers see all of the file or none of it.
void publish(const fs::path& path, std::string_view contents) {
  const File unfinished = File::create_unique(c10::str(path.native(), kUnfinishedSuffix));
  const auto clean_up = c10::make_scope_exit([&] { unlink(unfinished.path().c_str()); });
  unfinished.write(0, std::as_bytes(std::span(contents)));
  // A trim or a clear in another process may have removed it.
  if (rename(unfinished.path().c_str(), path.c_str()) != 0 && errno != ENOENT)
    throw_file_error("create", path);
}

}  // namespace

void DiskCache::move_to(const fs::path& folder, bool is_read_only) {
  *this = {};
  folder_ = folder.empty() ? folder : fs::absolute(folder);
  is_read_only_ = is_read_only;
}

fs::path DiskCache::entries() const { return folder_ / kSubfolder; }

std::optional<std::string> DiskCache::read(std::string_view key) try {
  const fs::path path = entries() / hash(key).append(kSuffix);
  const std::optional<std::string> contents =
      check_folder(entries()) ? read_file(path) : std::nullopt;
  if (!contents) return std::nullopt;
  const std::string_view rest =
      std::string_view(*contents).substr(std::min(kHashLength, contents->size()));
  const std::string expected = header(key);
  if (!rest.starts_with(expected) || !contents->starts_with(hash(rest))) {
    if (!is_read_only_) fs::remove(path);
    return std::nullopt;
  }
  if (!is_read_only_) utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return std::string(rest.substr(expected.size()));
} catch (const std::runtime_error& error) {
  warn(error.what());
  return std::nullopt;
}

void DiskCache::write(std::string_view key, std::string_view code) try {
  if (!is_on() || is_read_only_) return;
  if (!check_folder(entries())) {
    fs::create_directories(folder_);
    if (mkdir(entries().c_str(), S_IRWXU) != 0 && errno != EEXIST)
      throw_file_error("create", entries());
  }
  if (bytes_until_trim_ <= 0) {
    trim();
    bytes_until_trim_ = kTrimRoom;
  }
  const std::string rest = header(key).append(code);
  publish(entries() / hash(key).append(kSuffix), hash(rest) + rest);
  bytes_until_trim_ -= std::ssize(rest) + int64_t{kHashLength};
} catch (const std::runtime_error& error) {
  warn(error.what());
}

void DiskCache::trim() const {
  std::vector<StoredFile> files = own_files(entries());
  std::ranges::sort(files, {}, &StoredFile::last_used);
  int64_t excess = total_bytes(files) - (kMaxBytes - kTrimRoom);
  for (const StoredFile& file : files) {
    if (excess <= 0) break;
    fs::remove(file.path);
    excess -= file.bytes;
  }
}

DiskCache::Usage DiskCache::usage() const {
  if (!is_on()) return {};
  const std::vector<StoredFile> files = own_files(entries());
  return {std::ssize(files), total_bytes(files)};
}

void DiskCache::clear() const {
  if (!is_on()) return;
  for (const StoredFile& file : own_files(entries())) fs::remove(file.path);
}

void DiskCache::warn(const std::string& problem) {
  if (std::exchange(has_warned_, true)) return;
  TORCH_WARN(
      "kiln: the disk cache cannot be used, so kernels may be compiled again in the next process: ",
      problem, ". Set KILN_CACHE_DIR to a folder of your own.");
}

}  // namespace kiln
