#include "compiler/fusion.h"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

// Moving a group later keeps its inputs alive, so it may cross only this many ATen calls or
// hand-written kernels. Two let a layer's input gradient cross its weight gradient, and
// `silu(gate(x))` cross `up(x)`.
constexpr int32_t kMaxCallsCrossed = 2;

}  // namespace

Fuser::Fuser(const Graph& graph, Merger& merger)
    : graph_(graph), merger_(merger), users_(graph.buffers.size()) {
  entries_.reserve(graph.nodes.size() * 5 / 4);
}

void Fuser::add_if_open(int32_t position, Positions& found) {
  if (position < 0) return;
  int32_t root = position;
  while (entries_[root].merged_into >= 0) root = entries_[root].merged_into;
  if (root != position) entries_[position].merged_into = root;
  if (entries_[root].is_open && std::ranges::find(found, root) == found.end()) {
    found.push_back(root);
  }
}

// Notes a use by the work that is about to be added, and collects the open groups that must run
// before it.
void Fuser::use(int32_t buffer, bool writes, Positions& dependencies) {
  const auto position = static_cast<int32_t>(entries_.size());
  Users& users = users_[buffer];
  if (users.writer != position) add_if_open(users.writer, dependencies);
  if (!writes) {
    users.readers.push_back(position);
    return;
  }
  for (const int32_t reader : users.readers) {
    if (reader != position) add_if_open(reader, dependencies);
  }
  users.readers.clear();
  users.writer = position;

  // A failure must be known before any later write to a tensor that existed before the trace.
  if (graph_.buffers[buffer].is_input) close_fallible();
}

void Fuser::close_fallible() {
  Positions pending;
  for (const int32_t fallible : fallible_) add_if_open(fallible, pending);
  for (const int32_t open : pending) entries_[open].is_open = false;
  fallible_.clear();
}

bool Fuser::is_near(const Entry& entry) const {
  // A reduction's inputs are larger than its results, so delaying it never saves memory.
  const bool reduces = entry.work.group && entry.work.group->reduced != 0;
  return calls_ - entry.calls_before <= (reduces ? 0 : kMaxCallsCrossed);
}

void Fuser::add_piece(Group piece) {
  const auto position = static_cast<int32_t>(entries_.size());
  if (piece.follows_checks) close_fallible();
  Positions dependencies;
  for (const Access& access : piece.accesses) {
    if (access.buffer >= 0) use(access.buffer, writes(access.prim), dependencies);
  }
  for (const ArrayDraft& array : piece.arrays()) {
    if (array) use(array.buffer, array.is_written, dependencies);
  }
  if (piece.stands_alone()) {
    add_closed({.group = std::move(piece)}, dependencies);
    return;
  }
  if (piece.handwritten) ++calls_;
  if (piece.can_fail) fallible_.push_back(position);

  Refusal refusal = Refusal::None;
  for (const int32_t dependency : dependencies) {
    Entry& entry = entries_[dependency];
    const bool was_open = std::exchange(entry.is_open, false);
    std::optional<Group>& early = entry.work.group;
    if (!was_open || !early) continue;
    const Refusal verdict = is_near(entry) ? merger_.merge(*early, piece) : Refusal::TooFar;
    if (verdict != Refusal::None) {
      refusal = verdict;
      continue;
    }
    if (refusal == Refusal::None) refusal = entry.work.refusal;
    piece = std::move(*early);
    early.reset();
    entry.merged_into = position;
  }
  const bool is_open = piece.scatter() == nullptr;
  entries_.push_back({.work = {.group = std::move(piece), .refusal = refusal},
                      .is_open = is_open,
                      .calls_before = calls_});
}

void Fuser::add_call(int32_t node, Refusal refusal) {
  Positions dependencies;
  for (const Operand& operand : graph_.operands_of(graph_.nodes[node])) {
    if (operand.defined()) use(operand.buffer, operand.writes(), dependencies);
  }
  add_closed({.call = node, .refusal = refusal}, dependencies);
}

void Fuser::add_closed(Work work, const Positions& dependencies) {
  for (const int32_t dependency : dependencies) entries_[dependency].is_open = false;
  entries_.push_back({.work = std::move(work)});
  ++calls_;
}

std::vector<Work> Fuser::finish() {
  std::vector<Work> work;
  work.reserve(std::ranges::count(entries_, -1, &Entry::merged_into));
  for (Entry& entry : entries_) {
    if (entry.merged_into < 0) work.push_back(std::move(entry.work));
  }
  return work;
}

}  // namespace kiln
