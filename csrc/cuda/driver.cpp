#include "cuda/driver.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include "support/made_once.h"

namespace kiln::cuda {

void* find_in_driver(const char* name) {
  void* library = made_once([] {
    void* opened = dlopen("libcuda.so.1", RTLD_NOW);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
    TORCH_CHECK(opened != nullptr, "kiln: the CUDA target needs NVIDIA's driver: ", dlerror());
    return opened;
  });
  void* entry = dlsym(library, name);
  TORCH_CHECK(entry != nullptr,
              "kiln: the CUDA target needs a driver for CUDA 12.3 or later, and "
              "this one has no ",
              name);
  return entry;
}

void check(Result result, const char* name) {
  if (result == 0) return;
  const char* text = nullptr;
  Function<Result, const char**>("cuGetErrorString").try_call(result, &text);
  const std::string message = c10::str("kiln: ", name, " failed with CUDA error ", result, ": ",
                                       text != nullptr ? text : "");
  constexpr Result kOutOfMemory = 2;
  TORCH_CHECK_WITH(OutOfMemoryError, result != kOutOfMemory, message);
  TORCH_CHECK(false, message);
}

const Driver& driver() {
  return made_once([] { return Driver(); });
}

}  // namespace kiln::cuda
