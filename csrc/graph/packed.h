// Packed copies of buffers, in the layouts that matmuls read. A write to a buffer drops its copies.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#include "graph/layout.h"

namespace kiln {

class Buffer;

namespace packed {

using Copy = std::shared_ptr<const c10::DataPtr>;

// Returns the copy with this `layout`, which must be unique among the buffer's copies. The copy is
// made after a few requests with no write between them. Until then, or if there is no room, returns
// null.
Copy find(Buffer& buffer, IntArrayRef layout, int64_t bytes,
          c10::function_ref<c10::DataPtr()> make);

// After a write, or when the buffer is freed.
void drop(Buffer& buffer);
// Returns whether there were any.
bool drop_all();

int64_t total_bytes();
void set_limit(int64_t bytes);

inline constexpr int64_t kDefaultLimit = int64_t{1} << 30;

}  // namespace packed
}  // namespace kiln
