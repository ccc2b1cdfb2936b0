// Turns a call of an operator into a node of the pending trace.
#pragma once

#include "record/signature.h"

namespace kiln {

// Replaces the arguments on the stack with the results, which have their metadata but no contents
// yet. An operator that cannot wait runs at once.
void record(const Signature& signature, torch::jit::Stack& stack);

// Of copy_(), for a copy within the device.
const Signature& copy_signature();

// Adds an argument that holds no tensor to the trace's last node, and to the key that depends on
// it.
void append_value(Trace& trace, const c10::IValue& value, KeyedBy keyed_by);

}  // namespace kiln
