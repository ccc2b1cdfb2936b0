#include "embedding/storage/submission.h"

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <cerrno>
#include <vector>

namespace kiln::embedding {
namespace {

enum class Request : uint8_t {
  Read,
  // Reads what is in the page cache, and starts reading the rest without waiting.
  ReadCached,
  Write
};

constexpr int64_t kPiecesPerCall = 256;
// A submission takes two system calls itself.
constexpr int64_t kLeastPieces = 4;

// Destroying a context takes the system tens of milliseconds, so the process keeps those it has.
std::array<std::atomic<aio_context_t>, 64> idle_contexts;

aio_context_t take_context() {
  for (auto& idle : idle_contexts) {
    if (const aio_context_t context = idle.exchange(0)) return context;
  }
  aio_context_t context = 0;
  return syscall(SYS_io_setup, kPiecesPerCall, &context) == 0 ? context : 0;
}

void keep_context(aio_context_t context) {
  for (auto& idle : idle_contexts) {
    aio_context_t none = 0;
    if (idle.compare_exchange_strong(none, context)) return;
  }
  syscall(SYS_io_destroy, context);
}

std::bitset<kPiecesPerCall> submit_once(int descriptor, Request request,
                                        std::span<const Piece> pieces) {
  std::bitset<kPiecesPerCall> done;
  const aio_context_t context = take_context();
  if (context == 0) return done;
  std::array<iocb, kPiecesPerCall> blocks{};
  std::array<iocb*, kPiecesPerCall> pointers{};
  for (size_t at = 0; at < pieces.size(); ++at) {
    iocb& block = *(pointers[at] = &blocks[at]);
    block.aio_data = at;
    block.aio_rw_flags = request == Request::ReadCached ? RWF_NOWAIT : 0;
    block.aio_lio_opcode = request == Request::Write ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD;
    block.aio_fildes = descriptor;
    block.aio_buf = reinterpret_cast<uintptr_t>(pieces[at].bytes.data());
    block.aio_nbytes = pieces[at].bytes.size();
    block.aio_offset = pieces[at].offset;
  }
  int64_t pending = syscall(SYS_io_submit, context, pieces.size(), pointers.data());
  // The context is one that a fork inherited.
  if (pending < 0 && errno == EINVAL) return done;
  std::array<io_event, kPiecesPerCall> events{};
  while (pending > 0) {
    const int64_t count = TEMP_FAILURE_RETRY(
        syscall(SYS_io_getevents, context, pending, pending, events.data(), nullptr));
    if (count < 0) {
      // This waits for whatever still uses the pieces.
      syscall(SYS_io_destroy, context);
      return done;
    }
    for (const io_event& event : std::span(events).first(count))
      done[event.data] = event.res == std::ssize(pieces[event.data].bytes);
    pending -= count;
  }
  keep_context(context);
  return done;
}

// Returns the pieces that were not transferred, for whatever reason.
std::vector<Piece> submit(int descriptor, Request request, std::span<const Piece> pieces) {
  if (std::ssize(pieces) < kLeastPieces) return {pieces.begin(), pieces.end()};
  std::vector<Piece> left;
  while (!pieces.empty()) {
    const auto some = pieces.first(std::min(kPiecesPerCall, std::ssize(pieces)));
    const auto done = submit_once(descriptor, request, some);
    for (size_t at = 0; at < some.size(); ++at) {
      if (!done[at]) left.push_back(some[at]);
    }
    pieces = pieces.subspan(some.size());
  }
  return left;
}

}  // namespace

// What a submission leaves undone goes through the plain calls, which report the cause of an error.
void read_pieces(const File& file, std::span<const Piece> pieces) {
  const std::vector<Piece> requested = submit(file.descriptor(), Request::ReadCached, pieces);
  for (const auto& [offset, bytes] : submit(file.descriptor(), Request::Read, requested))
    file.read(offset, bytes);
}

void write_pieces(const File& file, std::span<const Piece> pieces) {
  for (const auto& [offset, bytes] : submit(file.descriptor(), Request::Write, pieces))
    file.write(offset, bytes);
}

}  // namespace kiln::embedding
