#include "support/build_id.h"

#include <c10/util/Exception.h>
#include <c10/util/llvmMathExtras.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <span>

namespace kiln {

// It is read from memory, because an upgrade may have replaced the file.
std::string build_id() {
  Dl_info binary{};
  TORCH_INTERNAL_ASSERT(dladdr(reinterpret_cast<void*>(build_id), &binary) != 0);
  const auto* image = static_cast<const char*>(binary.dli_fbase);
  const auto& header = *static_cast<const ElfW(Ehdr)*>(binary.dli_fbase);
  const std::span segments(reinterpret_cast<const ElfW(Phdr)*>(image + header.e_phoff),
                           header.e_phnum);
  const uint64_t link_base =
      std::ranges::find(segments, uint32_t{PT_LOAD}, &ElfW(Phdr)::p_type)->p_vaddr;
  for (const ElfW(Phdr) & segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    const auto padded = [&](uint64_t bytes) { return c10::llvm::alignTo(bytes, segment.p_align); };
    // Patching a wheel's libraries moves the notes, so their address differs from their offset.
    const uint64_t start = segment.p_vaddr - link_base;
    for (uint64_t at = start; at < start + segment.p_filesz;) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(image + at);
      const uint64_t text = at + padded(sizeof(note) + note.n_namesz);
      if (note.n_type == NT_GNU_BUILD_ID) return {image + text, note.n_descsz};
      at = text + padded(note.n_descsz);
    }
  }
  TORCH_INTERNAL_ASSERT(false, "kiln was linked without --build-id");
}

}  // namespace kiln
