#pragma once

#include <cstdint>

namespace kiln::embedding {

// A row's key: the table in the high bits, and the id in the low bits.
using Key = int64_t;

constexpr Key kNoKey = -1;
constexpr int kIdBits = 40;

inline Key key_of(int64_t table, int64_t id) { return table << kIdBits | id; }
inline int64_t table_of(Key key) { return key >> kIdBits; }
inline int64_t id_of(Key key) { return key & ((int64_t{1} << kIdBits) - 1); }

}  // namespace kiln::embedding
