// Finds a kernel in memory, then on disk, and compiles it only after that.
#pragma once

#include "compiler/target.h"
#include "runtime/disk_cache.h"
#include "runtime/lru_cache.h"
#include "runtime/settings.h"

namespace kiln {

class KernelCache {
 public:
  enum class Source : uint8_t { Memory, Disk, Compiler };

  struct Found {
    std::shared_ptr<const Kernel> kernel;
    Source source = Source::Memory;
    int64_t duration_ns = 0;
  };

  KernelCache(Target& target, const Settings& settings);

  Found find(const KernelSpec& spec);
  void clear() { kernels_.clear(); }
  Traits traits() const;
  DiskCache& disk() { return disk_; }

 private:
  Found load_or_compile(const KernelSpec& spec);

  Target& target_;
  const Settings& settings_;
  LruCache<std::shared_ptr<const Kernel>> kernels_;
  DiskCache disk_;
  Key key_;
};

}  // namespace kiln
