#include "runtime/kernel_cache.h"

#include <iostream>

#include "compiler/ir.h"
#include "compiler/traits.h"
#include "support/metrics.h"

namespace kiln {
namespace {

constexpr size_t kMaxKernels = 4096;
constexpr size_t kMaxKernelKeyWords = size_t{2} << 20;

}  // namespace

KernelCache::KernelCache(Target& target, const Settings& settings)
    : target_(target), settings_(settings), kernels_(kMaxKernels, kMaxKernelKeyWords) {
  disk_.move_to(settings.cache_folder, /*is_read_only=*/false);
}

KernelCache::Found KernelCache::find(const KernelSpec& spec) {
  write_key(spec, key_);
  if (const auto* kernel = kernels_.find(key_)) return {*kernel};
  if (settings_.dump_kernels) std::cerr << describe(spec);
  const int64_t start = now_ns();
  Found found = load_or_compile(spec);
  found.duration_ns = now_ns() - start;
  kernels_.insert(key_, found.kernel);
  return found;
}

KernelCache::Found KernelCache::load_or_compile(const KernelSpec& spec) {
  static Counter& hits = counter("PersistentCacheHit");
  static Counter& misses = counter("PersistentCacheMiss");
  static Counter& compiles = counter("KernelCompile");
  static Timing& compile_time = timing("CompileTime");
  const std::string key = target_.identity().append(bytes_of(key_));
  // LLVM's IR exists only while it compiles.
  if (disk_.is_on() && !settings_.dump_llvm) {
    const std::optional<std::string> stored = disk_.read(key);
    (stored ? hits : misses).add();
    if (stored) return {target_.load(spec, *stored), Source::Disk};
  }
  const Stopwatch stopwatch(compile_time);
  compiles.add();
  const std::string code = target_.compile(spec);
  disk_.write(key, code);
  return {target_.load(spec, code), Source::Compiler};
}

Traits KernelCache::traits() const { return target_.traits(); }

}  // namespace kiln
