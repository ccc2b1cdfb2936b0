// Preloaded, it refuses one request for a tensor's or a kernel's memory, or all from that one on.
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>

static atomic_long granted_before_failure;
static atomic_long refusals_left;

// Returns how many requests were still to be granted, which is negative once one has been refused.
long fail_after(long granted, long refusals) {
  refusals_left = refusals;
  return atomic_exchange(&granted_before_failure, granted);
}

static int refuses(void) {
  return refusals_left > 0 && granted_before_failure-- <= 0 && refusals_left-- > 0;
}

int posix_memalign(void** memory, size_t alignment, size_t bytes) {
  *memory = refuses() ? NULL : memalign(alignment, bytes);
  return *memory == NULL ? ENOMEM : 0;
}

void* aligned_alloc(size_t alignment, size_t bytes) {
  return refuses() ? NULL : memalign(alignment, bytes);
}
