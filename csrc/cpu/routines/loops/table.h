// The vector loops, for the instruction set that the including unit is compiled for.
//
// All in this folder has internal linkage, and calls no inline function that other units use: the
// linker could otherwise give those units a copy that their CPU cannot run.
#pragma once

#include "cpu/routines/loops/copies.h"
#include "cpu/routines/loops/products.h"
#include "cpu/routines/loops/scores.h"
#include "cpu/routines/loops/taps.h"
#include "cpu/routines/loops/transforms.h"

namespace kiln::cpu {

constexpr VectorLoops kLoops{.lanes = kLanes,
                             .panel = kPanel,
                             .multiply = multiply,
                             .dots = dots,
                             .weigh_taps = weigh_taps,
                             .correlate_taps = correlate_taps,
                             .spread_pixels = transform<spread_pixels, 4, 4>,
                             .spread_taps = transform<spread_taps, 3, 4>,
                             .spread_grads = transform<spread_grads, 2, 4>,
                             .collect_results = transform<collect_results, 4, 2>,
                             .collect_taps = transform<collect_taps, 4, 3>,
                             .copy = copy,
                             .copy_taps = copy_taps,
                             .copy_runs = copy_runs,
                             .pack_panels = pack_panels,
                             .pack_strips = pack_strips,
                             .adjust = adjust,
                             .exponentiate = exponentiate,
                             .draw = draw,
                             .differentiate = differentiate,
                             .scale = scale};

}  // namespace kiln::cpu
