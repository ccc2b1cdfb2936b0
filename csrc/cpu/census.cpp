#include "cpu/census.h"

namespace kiln::cpu {
namespace {

thread_local Census* current_census = nullptr;

}  // namespace

Census::Census(int64_t threads) : threads(threads) { current_census = this; }

Census::~Census() { current_census = nullptr; }

Census* Census::current() { return current_census; }

void Census::note_size(int64_t multiplications) {
  if (current_census != nullptr) current_census->loops.back().back() += multiplications;
}

}  // namespace kiln::cpu
