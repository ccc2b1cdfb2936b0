#include "runtime/listener.h"

#include <utility>

namespace kiln {
namespace {

thread_local Listener* listening = nullptr;

}  // namespace

Listener* Listener::current() { return listening; }
Listener* Listener::exchange(Listener* listener) { return std::exchange(listening, listener); }

}  // namespace kiln
