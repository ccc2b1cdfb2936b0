#include "runtime/undo_log.h"

#include <algorithm>
#include <new>
#include <ranges>
#include <string_view>
#include <utility>

namespace kiln {
namespace {

// Writes outside an update are saved if that is cheap compared with the run: always for batch
// norm's statistics, but not for a decoder's whole cache on every token.
constexpr int64_t kAlwaysSavedBytes = int64_t{1} << 20;
constexpr int64_t kSavedShareOfRun = 4;

}  // namespace

bool is_out_of_memory(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::OutOfMemoryError&) {
    return true;
  } catch (const std::bad_alloc&) {
    return true;
  } catch (const std::exception& other) {
    // The CPU's allocator raises a plain c10::Error.
    return std::string_view(other.what()).find("can't allocate memory") != std::string_view::npos;
  }
}

void UndoLog::begin_update(size_t first_node) {
  if (!update_start_) update_start_ = first_node;
  is_updating_ = true;
}

void UndoLog::end_update(bool is_pending) {
  is_updating_ = false;
  if (!is_pending) clear();
}

// For each buffer. The writes before an update are saved all or none, since undoing only some could
// split what belongs together.
std::vector<UndoLog::Bytes> UndoLog::choose(const Frame& frame) const {
  const Graph& graph = frame.job.graph;
  const Plan& plan = frame.job.plan;
  const auto spans = [&](bool with_others) {
    std::vector<Bytes> chosen;
    for (const auto& [node, operand, precedes_allocation] : plan.input_writes) {
      const bool is_update = update_start_ && std::cmp_greater_equal(node, *update_start_);
      if (!(precedes_allocation || is_updating_) || !(is_update || with_others)) continue;
      const int32_t slot = graph.operands[operand].buffer;
      if (!frame.slots[slot].is_kept) continue;
      const TensorView view = frame.job.view_of(operand);
      chosen.resize(graph.buffers.size());
      Bytes& bytes = chosen[slot];
      bytes.first = std::min(bytes.first, view.byte_offset);
      bytes.end = std::max(bytes.end, view.byte_offset + element_span(view.sizes, view.strides) *
                                                             item_bytes(view.dtype));
    }
    return chosen;
  };
  std::vector<Bytes> needed = spans(/*with_others=*/false);
  std::vector<Bytes> all = spans(/*with_others=*/true);
  const int64_t budget = std::max(kAlwaysSavedBytes, plan.new_bytes / kSavedShareOfRun);
  return total_of(all) - total_of(needed) <= budget ? std::move(all) : std::move(needed);
}

int64_t UndoLog::total_of(const std::vector<Bytes>& spans) {
  int64_t total = 0;
  for (const Bytes& bytes : spans) total += bytes.count();
  return total;
}

void UndoLog::save(const Frame& frame) {
  std::vector<Bytes> chosen = choose(frame);
  for (size_t slot = 0; slot < chosen.size() && !saved_.empty(); ++slot) {
    const auto earlier = saved_.find(frame.slots[slot].hold.buffer().get());
    if (earlier != saved_.end() && earlier->second.covers(chosen[slot])) chosen[slot] = {};
  }
  const int64_t total = total_of(chosen);
  if (total == 0) return;
  auto* next = static_cast<std::byte*>(memory_.emplace_back(frame.target.allocate(total)).get());
  for (size_t slot = 0; slot < chosen.size(); ++slot) {
    const Bytes& bytes = chosen[slot];
    if (bytes.count() == 0) continue;
    const Slot& place = frame.slots[slot];
    const Copy& copy = copies_.emplace_back(
        Copy{place.hold.buffer(), place.address + bytes.first, next, bytes.count()});
    frame.target.copy(copy.saved, copy.original, copy.bytes, Direction::OnDevice);
    if (is_updating_) saved_[copy.buffer.get()] = bytes;
    next += copy.bytes;
  }
}

void UndoLog::advance() {
  if (is_updating_) {
    update_start_ = 0;
  } else {
    clear();
  }
}

void UndoLog::undo(Target& target) {
  for (const Copy& copy : std::views::reverse(copies_)) {
    target.copy(copy.original, copy.saved, copy.bytes, Direction::OnDevice);
    if (copy.buffer) copy.buffer->note_write();
  }
  clear();
}

void UndoLog::clear() {
  copies_.clear();
  saved_.clear();
  memory_.clear();
  update_start_.reset();
  is_updating_ = false;
}

}  // namespace kiln
