// The instructions that compute, as the PTX manual defines them.
#include <algorithm>
#include <cmath>
#include <map>

#include "program.h"

namespace stand_in {
namespace {

using Word = uint64_t;
using Operands = std::vector<Operand>;

// Sets the first operand to compute(a, b, c) of the others.
Action lanewise(const Operands& operands, const auto& compute) {
  std::array<int, 4> numbers{};
  for (size_t at = 0; at < std::min(operands.size(), numbers.size()); ++at)
    numbers.at(at) = operands[at].registers.at(0);
  return [=](Machine& machine, Mask mask) {
    Register& result = machine.registers[numbers[0]];
    const Register& a = machine.registers[numbers[1]];
    const Register& b = machine.registers[numbers[2]];
    const Register& c = machine.registers[numbers[3]];
    for_each_lane(mask, [&](int lane) { result[lane] = compute(a[lane], b[lane], c[lane]); });
  };
}

template <typename Real>
Real as_real(Word bits) {
  using Bits = std::conditional_t<sizeof(Real) == 2, uint16_t,
                                  std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>>;
  return std::bit_cast<Real>(static_cast<Bits>(bits));
}

Word as_word(_Float16 value) { return std::bit_cast<uint16_t>(value); }
Word as_word(float value) { return std::bit_cast<uint32_t>(value); }
Word as_word(double value) { return std::bit_cast<uint64_t>(value); }

double widened(Word bits, Type type) {
  if (type.bits == 16) return static_cast<double>(as_real<_Float16>(bits));
  return type.bits == 32 ? as_real<float>(bits) : as_real<double>(bits);
}

// A long double holds every 64-bit integer, so this is the only rounding.
Word rounded(long double value, Type type) {
  if (type.bits == 16) return as_word(static_cast<_Float16>(value));
  return type.bits == 32 ? as_word(static_cast<float>(value)) : as_word(static_cast<double>(value));
}

__int128_t as_integer(Word bits, Type type) {
  return type.kind == 's' ? __int128_t{static_cast<int64_t>(type.read(bits))}
                          : __int128_t{type.read(bits)};
}

// Without `.rn`, the assembler could contract a product and a sum, so those forms are unknown here.
template <typename Real>
Action decode_real(const std::string& name, const Operands& operands) {
  const auto of = [&](auto compute) {
    return lanewise(operands, [=](Word a, Word b, Word c) {
      return as_word(Real{compute(as_real<Real>(a), as_real<Real>(b), as_real<Real>(c))});
    });
  };
  if (name == "add.rn") return of([](Real a, Real b, Real) { return a + b; });
  if (name == "sub.rn") return of([](Real a, Real b, Real) { return a - b; });
  if (name == "mul.rn") return of([](Real a, Real b, Real) { return a * b; });
  if (name == "div.rn") return of([](Real a, Real b, Real) { return a / b; });
  if (name == "fma.rn") return of([](Real a, Real b, Real c) { return std::fma(a, b, c); });
  if (name == "rcp.rn") return of([](Real a, Real, Real) { return 1 / a; });
  if (name == "sqrt.rn") return of([](Real a, Real, Real) { return std::sqrt(a); });
  if (name == "neg") return of([](Real a, Real, Real) { return -a; });
  if (name == "abs") return of([](Real a, Real, Real) { return std::abs(a); });
  if (name == "copysign") return of([](Real a, Real b, Real) { return std::copysign(b, a); });
  const bool keeps_nan = name.ends_with(".NaN");
  if (!name.starts_with("min") && !name.starts_with("max")) return {};
  return of([keeps_nan, is_max = name.starts_with("max")](Real a, Real b, Real) {
    if (keeps_nan && std::isunordered(a, b)) return a + b;
    if (a == b) return std::signbit(a) == is_max ? b : a;
    return is_max ? std::fmax(a, b) : std::fmin(a, b);
  });
}

Action decode_bits(const std::string& name, Type type, const Operands& operands) {
  const auto of = [&](auto compute) { return lanewise(operands, compute); };
  // A shift's amount has 32 bits, and is clamped to the width.
  const auto amount = [](Word bits) { return std::min<uint32_t>(bits, 64); };
  if (name == "and") return of([](Word a, Word b, Word) { return a & b; });
  if (name == "or") return of([](Word a, Word b, Word) { return a | b; });
  if (name == "xor") return of([](Word a, Word b, Word) { return a ^ b; });
  if (name == "not") return of([](Word a, Word, Word) { return ~a; });
  if (name == "shl")
    return of([=](Word a, Word b, Word) { return static_cast<Word>(__uint128_t{a} << amount(b)); });
  if (name == "shr")
    return of(
        [=](Word a, Word b, Word) { return static_cast<Word>(as_integer(a, type) >> amount(b)); });
  if (name == "clz")
    return of(
        [=](Word a, Word, Word) { return std::countl_zero(type.read(a)) - (64 - type.bits); });
  if (name != "bfe") return {};
  return of([=](Word a, Word first, Word count) {
    Type field = type;
    field.bits = static_cast<uint8_t>(count);
    return field.read(static_cast<Word>(as_integer(a, type) >> static_cast<uint8_t>(first)));
  });
}

Action decode_integer(const std::string& name, Type type, const Operands& operands) {
  const auto of = [&](auto compute) { return lanewise(operands, compute); };
  const auto wide = [&](auto compute) {
    return of([=](Word a, Word b, Word) {
      return Word(compute(as_integer(a, type), as_integer(b, type)));
    });
  };
  using Wide = __int128_t;
  if (name == "add") return of([](Word a, Word b, Word) { return a + b; });
  if (name == "sub") return of([](Word a, Word b, Word) { return a - b; });
  if (name == "neg") return of([](Word a, Word, Word) { return -a; });
  if (name == "mul.lo") return of([](Word a, Word b, Word) { return a * b; });
  if (name == "mad.lo") return of([](Word a, Word b, Word c) { return a * b + c; });
  if (name == "mul.wide") return wide([](Wide a, Wide b) { return a * b; });
  if (name == "mul.hi")
    return wide([=](__uint128_t a, __uint128_t b) { return a * b >> type.bits; });
  if (name == "div") return wide([](Wide a, Wide b) { return b == 0 ? -1 : a / b; });
  if (name == "rem") return wide([](Wide a, Wide b) { return b == 0 ? -1 : a % b; });
  if (name == "abs") return wide([](Wide a, Wide) { return a < 0 ? -a : a; });
  if (name == "min") return wide([](Wide a, Wide b) { return std::min(a, b); });
  if (name == "max") return wide([](Wide a, Wide b) { return std::max(a, b); });
  return decode_bits(name, type, operands);
}

Action decode_comparison(const std::string& test, Type type, const Operands& operands) {
  // The outcomes that each test accepts.
  enum Outcome : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };
  const std::map<std::string, int> tests{{"eq", Equal},      {"ne", Less | Greater},
                                         {"lt", Less},       {"le", Less | Equal},
                                         {"gt", Greater},    {"ge", Greater | Equal},
                                         {"nan", Unordered}, {"num", Less | Equal | Greater}};
  const bool takes_nan = test.size() == 3 && test.ends_with('u');
  const int accepted = takes_nan ? tests.at(test.substr(0, 2)) | Unordered : tests.at(test);
  const auto holds = [=](auto a, auto b) {
    const int outcome = (a < b ? Less : 0) | (a == b ? Equal : 0) | (a > b ? Greater : 0);
    return (accepted & (outcome == 0 ? Unordered : outcome)) != 0;
  };
  return lanewise(operands, [=](Word a, Word b, Word) {
    return type.kind == 'f' ? holds(widened(a, type), widened(b, type))
                            : holds(as_integer(a, type), as_integer(b, type));
  });
}

// A real that becomes an integer saturates, and NaN gives zero.
Word saturated(double value, Type type) {
  if (std::isnan(value)) return 0;
  const bool is_signed = type.kind == 's';
  const long double end = std::ldexp(1.0L, type.bits - int{is_signed});
  return static_cast<Word>(
      static_cast<__int128_t>(std::clamp<long double>(value, is_signed ? -end : 0, end - 1)));
}

Action decode_conversion(const Opcode& opcode, const Operands& operands) {
  const Type from(opcode.parts.back());
  const Type to(opcode.parts.end()[-2]);
  const std::map<std::string, double (*)(double)> roundings{
      {"rn", [](double x) { return x; }},
      {"rni", [](double x) { return std::nearbyint(x); }},
      {"rzi", [](double x) { return std::trunc(x); }},
      {"rmi", [](double x) { return std::floor(x); }},
      {"rpi", [](double x) { return std::ceil(x); }}};
  if (opcode.parts.size() > 4) return {};
  const auto round = roundings.at(opcode.parts.size() == 4 ? opcode.parts[1] : "rn");
  return lanewise(operands, [=](Word a, Word, Word) {
    if (from.kind != 'f')
      return to.kind == 'f' ? rounded(static_cast<long double>(as_integer(a, from)), to)
                            : to.read(from.read(a));
    const double value = round(widened(a, from));
    return to.kind == 'f' ? rounded(value, to) : saturated(value, to);
  });
}

}  // namespace

Action decode_arithmetic(const Opcode& opcode, const Operands& operands) {
  std::string name = opcode.parts[0];
  if (name == "cvt") return decode_conversion(opcode, operands);
  if (name == "selp")
    return lanewise(operands, [](Word a, Word b, Word c) { return (c & 1) != 0 ? a : b; });
  const Type type(opcode.parts.back());
  if (name == "setp" && opcode.parts.size() == 3)
    return decode_comparison(opcode.parts[1], type, operands);
  for (size_t at = 1; at + 1 < opcode.parts.size(); ++at) name += '.' + opcode.parts[at];
  if (type.kind != 'f') return decode_integer(name, type, operands);
  if (type.bits == 16) return {};
  return type.bits == 32 ? decode_real<float>(name, operands) : decode_real<double>(name, operands);
}

}  // namespace stand_in
