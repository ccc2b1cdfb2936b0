// Many reads or writes in one system call, through Linux's io_submit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "support/file.h"

namespace kiln::embedding {

struct Piece {
  int64_t offset;
  std::span<std::byte> bytes;
};

// The disk may serve the pieces concurrently. Errors are those of File's read() and write().
void read_pieces(const File& file, std::span<const Piece> pieces);
void write_pieces(const File& file, std::span<const Piece> pieces);

}  // namespace kiln::embedding
