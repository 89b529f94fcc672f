#include "epilogue/primitives.hpp"

#include <algorithm>
#include <cmath>

#include "core/number_formats.hpp"
#include "epilogue/cpu_functions.hpp"
#include "epilogue/derivatives.hpp"
#include "epilogue/reducers.hpp"

namespace gemmsmith::epilogue {
namespace {

using Int = std::int32_t;
using Unsigned = std::uint32_t;  // Integers wrap around, as on the GPU.

constexpr Int floor_quotient(Int a, Int b) {
  if (b == 0) return 0;
  const std::int64_t quotient = std::int64_t{a} / b;
  return static_cast<Int>(quotient - (quotient * b != a && (a < 0) != (b < 0) ? 1 : 0));
}

constexpr Int floor_remainder(Int a, Int b) {
  return b == 0 ? 0 : static_cast<Int>(a - std::int64_t{floor_quotient(a, b)} * b);
}

constexpr std::int64_t joined_words(Unsigned low, Unsigned high) {
  return static_cast<std::int64_t>(std::uint64_t{high} << 32 | low);
}

/// One word of the 64-bit `floor_quotient`.
template <int shift>
constexpr Int wide_quotient(Unsigned a_low, Unsigned a_high, Unsigned b_low, Unsigned b_high) {
  const std::int64_t a = joined_words(a_low, a_high);
  const std::int64_t b = joined_words(b_low, b_high);
  if (b == 0) return 0;
  if (b == -1) return static_cast<Int>((0 - static_cast<std::uint64_t>(a)) >> shift);
  return static_cast<Int>((a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0)) >> shift);
}

/// A permutation of the integers in which each bit of the result depends on all of the argument's.
constexpr Unsigned scramble(Unsigned x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return x ^ x >> 16;
}

// clang-format off
constexpr Primitive primitive_table[] = {
    {"+", "ii>i", each<+[](Unsigned a, Unsigned b) { return a + b; }>, "int(u32({0}) + u32({1}))"},
    {"+", "rr>r", each<+[](float a, float b) { return a + b; }>, "{0} + {1}", 1, derivative::add},
    {"-", "ii>i", each<+[](Unsigned a, Unsigned b) { return a - b; }>, "int(u32({0}) - u32({1}))"},
    {"-", "rr>r", each<+[](float a, float b) { return a - b; }>, "{0} - {1}", 1, derivative::subtract},
    {"-", "i>i", each<+[](Unsigned a) { return 0 - a; }>, "int(0 - u32({0}))"},
    {"-", "r>r", each<+[](float a) { return -a; }>, "-{0}", 0, derivative::negate},
    {"*", "ii>i", each<+[](Unsigned a, Unsigned b) { return a * b; }>, "int(u32({0}) * u32({1}))"},
    {"*", "rr>r", each<+[](float a, float b) { return a * b; }>, "{0} * {1}", 1, derivative::multiply},
    {"/", "rr>r", each<+[](float a, float b) { return a / b; }>, "divide({0}, {1})", 12, derivative::divide},
    {"//", "ii>i", each<floor_quotient>, "floor_quotient({0}, {1})", 30},
    {"%", "ii>i", each<floor_remainder>, "floor_remainder({0}, {1})", 30},
    {"**", "rr>r", each<+[](float a, float b) { return std::pow(a, b); }>, "powf({0}, {1})", 80, derivative::power},

    {"<", "ii>b", each<+[](Int a, Int b) { return Int{a < b}; }>, "{0} < {1}"},
    {"<", "rr>b", each<+[](float a, float b) { return Int{a < b}; }>, "{0} < {1}"},
    {"<=", "ii>b", each<+[](Int a, Int b) { return Int{a <= b}; }>, "{0} <= {1}"},
    {"<=", "rr>b", each<+[](float a, float b) { return Int{a <= b}; }>, "{0} <= {1}"},
    {"==", "ii>b", each<+[](Int a, Int b) { return Int{a == b}; }>, "{0} == {1}"},
    {"==", "rr>b", each<+[](float a, float b) { return Int{a == b}; }>, "{0} == {1}"},
    {"&", "bb>b", each<+[](Int a, Int b) { return a & b; }>, "{0} && {1}"},
    {"&", "ii>i", each<+[](Int a, Int b) { return a & b; }>, "{0} & {1}"},
    {"|", "bb>b", each<+[](Int a, Int b) { return a | b; }>, "{0} || {1}"},
    {"|", "ii>i", each<+[](Int a, Int b) { return a | b; }>, "{0} | {1}"},
    {"^", "bb>b", each<+[](Int a, Int b) { return a ^ b; }>, "{0} != {1}"},
    {"^", "ii>i", each<+[](Int a, Int b) { return a ^ b; }>, "{0} ^ {1}"},
    {"~", "b>b", each<+[](Int a) { return a ^ 1; }>, "!{0}", 0},
    {"~", "i>i", each<+[](Int a) { return ~a; }>, "~{0}"},
    {"where", "bbb>b", each<+[](Int c, Int a, Int b) { return c != 0 ? a : b; }>, "{0} ? {1} : {2}"},
    {"where", "bii>i", each<+[](Int c, Int a, Int b) { return c != 0 ? a : b; }>, "{0} ? {1} : {2}"},
    {"where", "brr>r", each<+[](Int c, Int a, Int b) { return c != 0 ? a : b; }>, "{0} ? {1} : {2}", 1,
     derivative::select},

    {"abs", "i>i", each<+[](Unsigned a) { return (a >> 31) != 0 ? 0 - a : a; }>, "abs({0})"},
    {"abs", "r>r", each<+[](float a) { return std::abs(a); }>, "fabsf({0})", 0, derivative::absolute},
    {"minimum", "ii>i", each<+[](Int a, Int b) { return std::min(a, b); }>, "min({0}, {1})"},
    {"minimum", "rr>r", each<+[](float a, float b) { return a < b || a != a ? a : b; }>, "minimum({0}, {1})", 1,
     derivative::least},
    {"maximum", "ii>i", each<+[](Int a, Int b) { return std::max(a, b); }>, "max({0}, {1})"},
    {"maximum", "rr>r", each<+[](float a, float b) { return b < a || a != a ? a : b; }>, "maximum({0}, {1})", 1,
     derivative::greatest},
    {"exp", "r>r", cpu_exp, "expf({0})", 10, derivative::exponential},
    {"log", "r>r", cpu_log, "logf({0})", 24, derivative::logarithm},
    {"tanh", "r>r", cpu_tanh, "tanhf({0})", 20, derivative::hyperbolic_tangent},
    {"erf", "r>r", cpu_erf, "erff({0})", 28, derivative::error_function},
    {"cos", "r>r", each<+[](float a) { return std::cos(a); }>, "cosf({0})", 40, derivative::cosine},
    {"sin", "r>r", each<+[](float a) { return std::sin(a); }>, "sinf({0})", 40, derivative::sine},
    {"sigmoid", "r>r", cpu_sigmoid, "sigmoid({0})", 22, derivative::logistic},
    {"sqrt", "r>r", each<+[](float a) { return std::sqrt(a); }>, "square_root({0})", 8, derivative::root},
    {"rsqrt", "r>r", each<+[](float a) { return 1 / std::sqrt(a); }>, "rsqrtf({0})", 6, derivative::reciprocal_root},

    // Lowering and the simplifier place these. No graph names them.
    {"to_real", "i>r", each<+[](Int a) { return static_cast<float>(a); }>, "float({0})", 2},
    {"to_integer", "b>i", each<+[](Int a) { return a; }>, "int({0})"},
    {"to_integer", "r>i", each<to_int32>, "__float2int_rz({0})", 4},
    {"to_bfloat16", "r>r", each<+[](float a) { return from_bfloat16(to_bfloat16(a)); }>, "rounded<bfloat16>({0})", 2},
    {"to_float16", "r>r", each<+[](float a) { return from_float16(to_float16(a)); }>, "rounded<float16>({0})", 2},
    {"to_float8_e4m3fn", "r>r", each<+[](float a) { return from_float8_e4m3fn(to_float8_e4m3fn(a)); }>,
     "rounded<float8_e4m3fn>({0})", 4},
    {"to_float8_e5m2", "r>r", each<+[](float a) { return from_float8_e5m2(to_float8_e5m2(a)); }>,
     "rounded<float8_e5m2>({0})", 4},
    {"to_int8", "i>i", each<+[](Int a) { return std::clamp(a, -128, 127); }>, "max(min({0}, 127), -128)", 2},
    {"to_int8", "r>i", each<+[](float a) { return Int{to_int8(a)}; }>, "round_to_int8({0})", 6},
    {"to_bits", "r>i", each<+[](Int a) { return a; }>, "__float_as_int({0})", 0},
    {"from_bits", "i>r", each<+[](Int a) { return a; }>, "__int_as_float({0})", 0},
    {"scramble", "i>i", each<scramble>, "scramble({0})", 8},
    {"below", "ii>b", each<+[](Unsigned a, Unsigned b) { return Int{a < b}; }>, "u32({0}) < u32({1})"},
    {"high_product", "ii>i", each<+[](Unsigned a, Unsigned b) { return static_cast<Int>(std::uint64_t{a} * b >> 32); }>,
     "int(__umulhi({0}, {1}))", 2},
    {"wide_to_real", "ii>r", each<+[](Unsigned low, Unsigned high) { return static_cast<float>(joined_words(low, high)); }>,
     "float(joined_words({0}, {1}))", 8},
    {"wide_quotient_low", "iiii>i", each<wide_quotient<0>>,
     "int(wide_quotient(joined_words({0}, {1}), joined_words({2}, {3})))", 80},
    {"wide_quotient_high", "iiii>i", each<wide_quotient<32>>,
     "int(wide_quotient(joined_words({0}, {1}), joined_words({2}, {3})) >> 32)", 80},
    {"fma", "rrr>r", each<+[](float a, float b, float c) { return a * b + c; }>, "fmaf({0}, {1}, {2})"},
    // The polynomial is log(1 + t) to 5e-8 of itself on [0, 1]. `fminf` drops the NaN of two equal infinities.
    {"logaddexp", "rr>r", each<+[](float a, float b) { return static_cast<float>(log_add_exp(a, b)); }>,
     "[](float top, float t) {{ return fmaf(fmaf(fmaf(fmaf(fmaf(fmaf(fmaf(fmaf(fmaf(0.0052190037F, t, -0.029478109F), "
     "t, 0.078242004F), t, -0.13671727F), t, 0.19114944F), t, -0.24847305F), t, 0.33320114F), t, -0.49999598F), t, "
     "1.0F), t, top); }}(maximum({0}, {1}), __expf(fminf(-fabsf({0} - {1}), 0.0F)))", 17},
    {"exp2", "r>r", cpu_exp2, "exp2f({0})", 4},
    {"over_one_plus_exp", "r>r", cpu_over_one_plus_exp, "over_one_plus_exp({0})", 5},
    // Within 1e-5 of a sigmoid, relatively, however far into its tail: enough for results of 16 bits.
    {"short_sigmoid", "r>r", cpu_sigmoid, "over_one_plus_exp(-{0})", 5},
    {"coarse_tanh", "r>r", cpu_tanh, "coarse_tanh({0})", 4},
    {"coarse_sigmoid", "r>r", cpu_sigmoid, "fmaf(0.5F, coarse_tanh(0.5F * {0}), 0.5F)", 4},
};
// clang-format on

}  // namespace

std::span<const Primitive> primitives() { return primitive_table; }

const Primitive* find_primitive(std::string_view name, std::span<const Type> types) {
  for (const Primitive& primitive : primitive_table) {
    bool fits = primitive.name == name && primitive.arity() == std::ssize(types);
    for (int i = 0; fits && i < primitive.arity(); ++i) fits = types[i] <= primitive.operand(i);
    if (fits) return &primitive;
  }
  return nullptr;
}

}  // namespace gemmsmith::epilogue
