// Copies of buffers in the layouts that products read, kept while the buffers stay as they are.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/FunctionRef.h>

#include <memory>

#include "graph/layout.h"

namespace kiln {

class Buffer;

namespace packed {

using Copy = std::shared_ptr<const c10::DataPtr>;

// The copy with this `layout`, which must tell it from all others of the buffer. It is made once it
// has been asked for a few times with no write between. Until then, or if there is no room, this
// gives null.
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
