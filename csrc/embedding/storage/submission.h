// Many reads or writes in one system call, through Linux's io_submit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace kiln::embedding {

struct Piece {
  int64_t offset;
  std::span<std::byte> bytes;
};

enum class Request : uint8_t {
  Read,
  // Reads what is in the page cache, and asks the disk for the rest without waiting.
  ReadCached,
  Write
};

// Returns the pieces that are not done, for whatever reason.
std::vector<Piece> submit(int descriptor, Request request, std::span<const Piece> pieces);

}  // namespace kiln::embedding
