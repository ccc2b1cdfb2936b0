#include "cpu/census.h"

namespace kiln::cpu {
namespace {

thread_local Census* current_census = nullptr;

}  // namespace

Census::Census(int64_t threads) : threads(threads) { current_census = this; }

Census::~Census() { current_census = nullptr; }

Census* Census::current() { return current_census; }

}  // namespace kiln::cpu
