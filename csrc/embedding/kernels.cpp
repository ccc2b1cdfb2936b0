#include "embedding/kernels.h"

#include <algorithm>
#include <array>

#include "cpu/isa.h"
#include "embedding/row_formats.h"
#include "embedding/storage/lines.h"

namespace kiln::embedding {
namespace {

// How many rows ahead to prefetch.
int64_t lookahead(int64_t row_bytes) { return std::clamp<int64_t>(8192 / row_bytes, 4, 48); }

// Sets `out` to the sum of the terms from `begin` to `end`. term(at, column) gives a row, which may
// be null, and its scale. Blocks of columns are summed in registers.
template <typename Format, int kVectors, int N, typename Term>
void sum_block(int64_t begin, int64_t end, const Term& term, int64_t column, float* out) {
  std::array<Floats<N>, kVectors> sums{};
  for (int64_t at = begin; at < end; ++at) {
    const auto [row, scale] = term(at, column);
    if (row == nullptr) continue;
#pragma GCC unroll 8
    for (int64_t part = 0; part < kVectors; ++part)
      sums[part] += scale * Format::template read<N>(row, column + part * N);
  }
#pragma GCC unroll 8
  for (int64_t part = 0; part < kVectors; ++part) store(out + column + part * N, sums[part]);
}

template <typename Format, typename Term>
void sum_rows(int64_t begin, int64_t end, const Term& term, int64_t dim, float* out) {
  int64_t column = 0;
  const auto blocks = [&]<int kVectors, int N>() {
    for (; column + int64_t{kVectors} * N <= dim; column += int64_t{kVectors} * N)
      sum_block<Format, kVectors, N>(begin, end, term, column, out);
  };
  blocks.template operator()<8, kLanes>();
  blocks.template operator()<4, kLanes>();
  blocks.template operator()<2, kLanes>();
  blocks.template operator()<1, kLanes>();
  blocks.template operator()<1, 4>();
  blocks.template operator()<1, 1>();
}

template <typename Format>
void pool(const PoolTask& given) {
  // A local copy, so that the compiler knows that no store aliases it.
  const PoolTask task = given;
  const int64_t row_bytes = Format::bytes(task.dim);
  const int64_t ahead = lookahead(row_bytes);
  const int64_t last = task.offsets.back() - 1;
  const auto term = [&](int64_t at, int64_t column) {
    const std::byte* coming = task.rows[std::min(at + ahead, last)];
    if (column == 0 && coming != nullptr) request_lines(coming, row_bytes);
    return std::pair(task.rows[at], task.scales == nullptr ? 1.0F : task.scales[at]);
  };
  for (int64_t bag = 0; bag + 1 < std::ssize(task.offsets); ++bag) {
    const int64_t begin = task.offsets[bag];
    const int64_t end = task.offsets[bag + 1];
    float* out = task.out + bag * task.out_stride;
    sum_rows<Format>(begin, end, term, task.dim, out);
    if (!task.is_mean) continue;
    const int64_t kept = end - begin - std::count(task.rows + begin, task.rows + end, nullptr);
    const auto divisor = static_cast<float>(std::max<int64_t>(kept, 1));
    for_columns(task.dim, [&]<int N>(int64_t column) {
      store(out + column, load<Floats<N>>(out + column) / divisor);
    });
  }
}

template <typename Format>
void gather(const GatherTask& task) {
  const int64_t row_bytes = Format::bytes(task.dim);
  const int64_t ahead = lookahead(row_bytes);
  const int64_t count = std::ssize(task.rows);
  for (int64_t at = 0; at < count; ++at) {
    if (const std::byte* coming = task.rows[std::min(at + ahead, count - 1)])
      request_lines(coming, row_bytes);
    const std::byte* row = task.rows[at];
    float* out = task.out + at * task.out_stride;
    for_columns(task.dim, [&]<int N>(int64_t column) {
      store(out + column, row == nullptr ? Floats<N>{} : Format::template read<N>(row, column));
    });
  }
}

// std::pow may round differently from one machine to the next.
double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
  return result;
}

// Each bit of the result depends on all of the value's.
uint64_t scramble(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// Applies the optimizer to one row at a time.
template <typename Format>
class Stepper {
 public:
  explicit Stepper(const UpdateTask& task)
      : dim_(task.dim),
        optimizer_(task.rule.optimizer),
        lr_(static_cast<float>(task.lr)),
        eps_(static_cast<float>(task.rule.eps)),
        decay_(task.rule.decouples_decay ? 0 : static_cast<float>(task.rule.weight_decay)),
        keep_(task.rule.decouples_decay ? static_cast<float>(1 - task.lr * task.rule.weight_decay)
                                        : 1),
        rounds_to_nearest_(task.rule.rounds_to_nearest),
        mean_(task.rule.beta1, task.progress.step),
        square_(task.rule.beta2, task.progress.step),
        key_(scramble(scramble(scramble(task.progress.seed) + task.progress.step) + task.table)) {}

  void prefetch_row(Row row) const {
    request_lines(row.weights, dim_ * Format::kBytes);
    if (optimizer_ == Optimizer::RowwiseAdagrad) __builtin_prefetch(row.state);
    if (optimizer_ == Optimizer::Adagrad || optimizer_ == Optimizer::Adam)
      request_lines(row.state, dim_ * Float32::kBytes);
    if (optimizer_ == Optimizer::Adam) request_lines(row.state + dim_, dim_ * Float32::kBytes);
  }

  // `scratch` has room for a row, and may be `gradient`.
  void step(int64_t id, Row row, const float* gradient, float* scratch) const {
    if (decay_ != 0) {
      for_columns(dim_, [&]<int N>(int64_t column) {
        const Floats<N> weights = Format::template read<N>(row.weights, column);
        store(scratch + column, load<Floats<N>>(gradient + column) + decay_ * weights);
      });
      gradient = scratch;
    }
    // change(column, gradient) gives what to take from the weights.
    const auto descend = [&, key = rounds_to_nearest_ ? kNoNoise
                                                      : scramble(key_ + id)](const auto& change) {
      for_columns(dim_, [&]<int N>(int64_t column) {
        const Floats<N> by =
            change.template operator()<N>(column, load<Floats<N>>(gradient + column));
        const Floats<N> weights = Format::template read<N>(row.weights, column);
        Format::template write<N>(row.weights, column, keep_ * weights - by, key);
      });
    };

    if (optimizer_ == Optimizer::Adagrad) {
      descend([&]<int N>(int64_t column, Floats<N> g) {
        const Floats<N> sum = load<Floats<N>>(row.state + column) + g * g;
        store(row.state + column, sum);
        return lr_ * g / (square_root<N>(sum) + eps_);
      });
    } else if (optimizer_ == Optimizer::Adam) {
      descend([&]<int N>(int64_t column, Floats<N> g) {
        const Floats<N> mean = mean_.add(row.state + column, g);
        const Floats<N> square = square_.add(row.state + dim_ + column, g * g);
        return lr_ * mean_.correction * mean / (square_root<N>(square) * square_.root + eps_);
      });
    } else {
      float rate = lr_;
      if (optimizer_ == Optimizer::RowwiseAdagrad) {
        *row.state += dot(gradient, gradient, dim_) / static_cast<float>(dim_);
        rate /= std::sqrt(*row.state) + eps_;
      }
      descend([&]<int N>(int64_t /*column*/, Floats<N> g) { return rate * g; });
    }
  }

 private:
  // One of Adam's two moving averages.
  struct Average {
    Average(double beta, int64_t step)
        : keep(static_cast<float>(beta)),
          take(static_cast<float>(1 - beta)),
          correction(static_cast<float>(1 / (1 - power(beta, step)))),
          root(std::sqrt(correction)) {}

    template <typename Vector>
    Vector add(float* state, Vector value) const {
      const Vector average = keep * load<Vector>(state) + take * value;
      store(state, average);
      return average;
    }

    float keep;
    float take;
    float correction;
    float root;
  };

  int64_t dim_;
  Optimizer optimizer_;
  float lr_;
  float eps_;
  float decay_;
  // What decoupled decay leaves of a weight.
  float keep_;
  bool rounds_to_nearest_;
  Average mean_;
  Average square_;
  uint64_t key_;
};

template <typename Format>
void update(const UpdateTask& given) {
  const UpdateTask task = given;
  const Stepper<Format> stepper(task);
  const Groups& groups = *task.groups;
  const Use* uses = groups.uses.data();
  const int64_t row_bytes = Format::bytes(task.dim);
  const int64_t ahead = lookahead(row_bytes);
  std::vector<float> sum(task.dim);
  const auto gradient_of = [&](int64_t at) { return task.gradients + uses[at].result * task.dim; };
  const auto term = [&](int64_t at, int64_t /*column*/) {
    return std::pair(reinterpret_cast<const std::byte*>(gradient_of(at)),
                     task.scales == nullptr ? 1.0F : task.scales[uses[at].position]);
  };
  for (int64_t group = task.begin; group < task.end; ++group) {
    stepper.prefetch_row(groups.rows[std::min(group + ahead, task.end - 1)]);
    request_lines<kFirstLevel>(groups.rows[std::min(group + 2, task.end - 1)].weights, row_bytes);
    const int64_t begin = groups.starts[group];
    const int64_t end = groups.starts[group + 1];
    const bool is_summed = end - begin > 1 || task.scales != nullptr;
    if (is_summed) sum_rows<Float32>(begin, end, term, task.dim, sum.data());
    stepper.step(groups.ids[group], groups.rows[group], is_summed ? sum.data() : gradient_of(begin),
                 sum.data());
  }
}

// Each of these compiles a kernel, with all that it calls, for one instruction set. The loops wait
// for memory, so wider vectors than AVX2's would gain little.
template <auto kKernel>
struct Baseline {
  template <typename Task>
  [[gnu::flatten]] static void run(const Task& task) {
    kKernel(task);
  }
};

#ifdef __x86_64__
template <auto kKernel>
struct Avx2 {
  template <typename Task>
  [[gnu::flatten, gnu::target("avx2,f16c")]] static void run(const Task& task) {
    kKernel(task);
  }
};
#endif

template <template <auto> typename Isa, typename Format>
Kernels kernels_of() {
  Kernels kernels{Isa<pool<Format>>::run, Isa<gather<Format>>::run, nullptr};
  if constexpr (requires { &Format::template write<1>; }) kernels.update = Isa<update<Format>>::run;
  return kernels;
}

template <template <auto> typename Isa, typename... Formats>
Kernels kernels_for(Precision precision) {
  return std::array{kernels_of<Isa, Formats>()...}.at(static_cast<size_t>(precision));
}

}  // namespace

Kernels select_kernels(Precision precision) {
#ifdef __x86_64__
  if (cpu::selected_isa() >= cpu::Isa::Avx2)
    return kernels_for<Avx2, Float32, HardwareFloat16, BFloat16, HardwareInt8, Quantized<4>>(
        precision);
#endif
  return kernels_for<Baseline, Float32, Float16, BFloat16, Quantized<8>, Quantized<4>>(precision);
}

float dot(const float* left, const float* right, int64_t dim) {
  // Two chains of additions, which overlap.
  Floats<kLanes> even{};
  Floats<kLanes> odd{};
  const auto product = [&](int64_t column) {
    return load<Floats<kLanes>>(left + column) * load<Floats<kLanes>>(right + column);
  };
  int64_t column = 0;
  for (; column + kLanes + kLanes <= dim; column += kLanes + kLanes) {
    even += product(column);
    odd += product(column + kLanes);
  }
  const Floats<kLanes> all = even + odd;
  float sum = ((all[0] + all[4]) + (all[2] + all[6])) + ((all[1] + all[5]) + (all[3] + all[7]));
  for (; column < dim; ++column) sum += left[column] * right[column];
  return sum;
}

}  // namespace kiln::embedding
