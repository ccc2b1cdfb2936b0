// What a file of entries works with, and the table of each such file.
#pragma once

#include "compiler/lowering/lowerer.h"
#include "compiler/lowering/lowering.h"
#include "operators/entry.h"
#include "operators/shape_call.h"

namespace kiln {

std::span<const Entry> attention_operators();
std::span<const Entry> cell_operators();
std::span<const Entry> convolution_operators();
std::span<const Entry> gating_operators();
std::span<const Entry> group_norm_operators();
std::span<const Entry> indexing_operators();
std::span<const Entry> loss_operators();
std::span<const Entry> normalization_operators();
std::span<const Entry> pooling_operators();
std::span<const Entry> product_operators();
std::span<const Entry> reduction_operators();
std::span<const Entry> unlowered_operators();
std::span<const Entry> upsampling_operators();

}  // namespace kiln
