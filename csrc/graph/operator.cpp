#include "graph/operator.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace kiln {

int Operator::find(ArgName arg) const {
  if (arg.name_.empty()) return arg.position_;
  const auto found = std::ranges::find(arg_names, arg.name_);
  return found == arg_names.end() ? -1 : static_cast<int>(found - arg_names.begin());
}

int Operator::position(ArgName arg) const {
  const int found = find(arg);
  TORCH_INTERNAL_ASSERT(found >= 0, name, " has no argument '", arg.name_, "'");
  return found;
}

}  // namespace kiln
