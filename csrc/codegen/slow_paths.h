// What the elementary functions do with rare arguments: call libm, or do without it.
#pragma once

#include <string>

#include "codegen/lanes.h"

namespace kiln::codegen {

// A loop that calls a libm function, named by its double version, on each lane.
Lanes call_libm(const std::string& name, llvm::ArrayRef<Lanes> arguments);

// angle = rest + quadrant * pi/2, modulo a whole turn
struct ReducedAngle {
  Lanes rest;  // from -pi/4 to pi/4; NaN for an infinite angle
  Lanes quadrant;
};
// For doubles from 2^20 up, by Payne and Hanek's method.
ReducedAngle reduce_large_angle(Lanes angle);

// fmod, with one step for each bit of the quotient.
Lanes remainder_by_subtraction(Lanes dividend, Lanes divisor);

}  // namespace kiln::codegen
