// The vector loops, for the instruction set that the including unit is compiled for.
//
// All in this folder has internal linkage, and calls no inline function that other units use: the
// linker could otherwise give those units a copy that their CPU cannot run.
#pragma once

#include "cpu/handwritten/loops/cells.h"
#include "cpu/handwritten/loops/copies.h"
#include "cpu/handwritten/loops/encoding.h"
#include "cpu/handwritten/loops/few_rows.h"
#include "cpu/handwritten/loops/groups.h"
#include "cpu/handwritten/loops/matmul.h"
#include "cpu/handwritten/loops/quantized.h"
#include "cpu/handwritten/loops/resampling.h"
#include "cpu/handwritten/loops/scores.h"
#include "cpu/handwritten/loops/taps.h"
#include "cpu/handwritten/loops/transforms.h"

namespace kiln::cpu {

constexpr VectorLoops kLoops{.lanes = kLanes,
                             .panel = kPanel,
                             .multiply = multiply<FloatProducts>,
                             .multiply_doubles = multiply<DoubleProducts>,
                             .multiply_int16_pairs = multiply<Int16Products>,
#ifdef __AVX512F__
                             .multiply_bfloat16_pairs = multiply<BFloat16Products>,
#endif
#ifdef __AVX2__
                             .multiply_int8_quads = multiply<Int8Products>,
#endif
                             .dots = dots,
                             .weigh_rows = weigh_rows,
                             .weigh_nibbles = weigh_nibbles,
                             .encode_along = encode_along,
                             .encode_across = encode_across,
                             .offset_bytes = offset_bytes,
                             .narrow = narrow,
                             .scale_bytes = scale_bytes,
                             .scale_nibbles = scale_nibbles,
                             .weigh_taps = weigh_taps,
                             .correlate_taps = correlate_taps,
                             .weigh_group = weigh_group,
                             .correlate_group = correlate_group,
                             .spread_pixels = spread<spread_pixels, 4>,
                             .spread_taps = spread<spread_taps, 3>,
                             .spread_grads = spread<spread_grads, 2>,
                             .collect_results = collect<collect_results<-1>, collect_results<1>, 2>,
                             .collect_taps = collect<collect_taps<-1>, collect_taps<1>, 3>,
                             .resample_floats = kResampling<float>,
                             .resample_doubles = kResampling<double>,
                             .cells = kCellLoops,
                             .has_zero = has_zero,
                             .add = add_to,
                             .copy = copy<1>,
                             .copy_doubles = copy<2>,
                             .copy_taps = copy_taps,
                             .copy_runs = copy_runs,
                             .pack_panels = pack_panels<1>,
                             .pack_double_panels = pack_panels<2>,
                             .pack_strips = pack_strips<1>,
                             .pack_double_strips = pack_strips<2>,
                             .unmasked_length = unmasked_length,
                             .adjust = adjust,
                             .exponentiate = exponentiate,
                             .draw = draw,
                             .differentiate = differentiate,
                             .scale = scale};

}  // namespace kiln::cpu
