// Finds the line of the user's program that is running.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

// Files in `hidden` are never named. One in `libraries` is named beside the user's line that called
// it.
void set_foreign_folders(std::vector<std::string> hidden, std::vector<std::string> libraries);

// Such as "train.py:12 (in modeling_gpt2.py:340)"; empty if there is none. Takes the GIL.
std::string_view user_line();

}  // namespace kiln
