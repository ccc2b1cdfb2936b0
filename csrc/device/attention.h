// scaled_dot_product_attention on the device.
#pragma once

namespace torch {
class Library;
}

namespace kiln {

void register_attention(torch::Library& aten);

}  // namespace kiln
