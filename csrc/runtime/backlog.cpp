#include "runtime/backlog.h"

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "graph/operator.h"

namespace kiln {
namespace {

// A program that never reads waits for the device after this many jobs.
constexpr size_t kMaxUncheckedJobs = 1024;

// Eager raises IndexError for these, and RuntimeError for the other checks.
constexpr auto kRaisesIndexError = std::to_array<std::string_view>({
    "_index_put_impl_",
    "embedding",
    "index",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_select",
    "nll_loss_backward",
    "nll_loss_forward",
});

std::string describe_check(const Outline& graph, int32_t index) {
  const Node& node = graph.graph.nodes[index];
  std::string text = node.op->name;
  if (const int message = node.op->find("assert_msg"); message >= 0)
    text +=
        c10::str(" (", graph.values[graph.graph.args_of(node)[message].index].toStringView(), ")");
  if (const SourceLine line = line_of(graph.lines, index); !line.empty())
    text += c10::str(" at ", line);
  return text;
}

}  // namespace

void Backlog::trim() {
  if (!accelerator_.may_have_failed()) jobs_.clear();
  if (jobs_.size() < kMaxUncheckedJobs) return;
  const int64_t failed = accelerator_.find_failure().value_or(0);
  std::erase_if(jobs_, [&](const Entry& job) {
    return failed < job.first_ticket || failed >= job.first_ticket + std::ssize(job.plan->steps);
  });
}

Backlog::Turn Backlog::take_turn(const Stream& stream, const PlanChoice& job) {
  Turn turn{std::unique_lock(mutex_)};
  trim();
  turn.first_ticket = next_ticket_;
  turn.last_ticket = next_ticket_ + std::ssize(job.plan->steps);
  next_ticket_ = turn.last_ticket + 1;
  jobs_.push_back({turn.first_ticket, job.plan, job.graph});
  last_tickets_[&stream] = turn.last_ticket;
  return turn;
}

std::optional<int64_t> Backlog::wait() {
  const std::optional<int64_t> failed = accelerator_.find_failure();
  accelerator_.wait();
  return failed;
}

// The device says only which kernel failed, and that may hold several operators' checks.
std::exception_ptr Backlog::error_of(int64_t ticket) const {
  const Entry& job = *std::prev(std::ranges::upper_bound(jobs_, ticket, {}, &Entry::first_ticket));
  const Step& step = job.plan->steps[ticket - job.first_ticket];
  std::set<int32_t> nodes(step.nodes.begin(), step.nodes.end());
  nodes.insert(step.inlined.begin(), step.inlined.end());
  std::vector<std::string> suspects;
  bool is_index = false;
  for (const int32_t index : nodes) {
    const Node& node = job.graph->graph.nodes[index];
    if (!node.can_fail) continue;
    suspects.push_back(describe_check(*job.graph, index));
    is_index |= std::ranges::count(kRaisesIndexError, node.op->short_name) > 0;
  }
  const std::string text =
      c10::str("kiln: an index or a value was out of range in ", c10::Join(" or ", suspects),
               ". The work that was submitted after it has been cancelled");
  return is_index ? std::make_exception_ptr(c10::IndexError(text))
                  : std::make_exception_ptr(c10::Error(text));
}

bool Backlog::has_cancelled(const Stream& stream, int64_t ticket) const {
  const auto found = last_tickets_.find(&stream);
  return found != last_tickets_.end() && found->second >= ticket;
}

void Backlog::clear() {
  accelerator_.forget_failure();
  jobs_.clear();
  last_tickets_.clear();
}

}  // namespace kiln
