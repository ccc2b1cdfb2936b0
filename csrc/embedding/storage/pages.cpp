#include "embedding/storage/pages.h"

#include <c10/util/Exception.h>
#include <sys/mman.h>

namespace kiln::embedding {

Pages::Pages(size_t bytes, const char* purpose)
    : bytes_(bytes),
      start_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
  TORCH_CHECK_WITH(OutOfMemoryError, start_ != MAP_FAILED, "embeddings: cannot allocate ", bytes,
                   " bytes for ", purpose);
  madvise(start_, bytes, MADV_HUGEPAGE);
}

Pages::~Pages() { munmap(start_, bytes_); }

}  // namespace kiln::embedding
