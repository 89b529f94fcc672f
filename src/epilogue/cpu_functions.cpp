// The transcendental functions, without branches or calls, so that the compiler vectorises loops over them. The C
// library's are scalar, and Eigen's clamp their arguments and mishandle subnormals.

#include "epilogue/cpu_functions.hpp"

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace gemmsmith::epilogue {
namespace {

/// ln 2 in two parts, of which the first is short enough to give exact products with exponents.
constexpr float ln2_high = 0.693359375F;
constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);

/// The coefficients start with the constant term. Taking them in pairs halves the chain of dependent operations,
/// whose latency is what limits these loops.
template <class... Rest>
[[gnu::always_inline]] inline float polynomial(float x, float first, float second, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first + x * second;
  } else {
    return first + x * second + x * x * polynomial(x, rest...);
  }
}

/// These keep a NaN.
[[gnu::always_inline]] inline float at_most(float x, float limit) { return limit < x ? limit : x; }
[[gnu::always_inline]] inline float at_least(float x, float limit) { return limit > x ? limit : x; }

[[gnu::always_inline]] inline float power_of_two(std::int32_t exponent) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(exponent + 127) << 23);
}

/// e^x as 2^exponent · (1 + fraction).
struct Exponential {
  std::int32_t exponent;
  float fraction;
};

/// Adding it leaves the nearest integer in the low bits.
constexpr float rounder = 0x1.8p23F;

/// 2^n · e^r, for `shifted` = n + `rounder` and |r| up to ln 2 / 2.
[[gnu::always_inline]] inline Exponential from_parts(float shifted, float r) {
  const float taylor_tail = polynomial(r, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040);
  return {static_cast<std::int32_t>(std::bit_cast<std::uint32_t>(shifted) << 16) >> 16, r + r * r * taylor_tail};
}

[[gnu::always_inline]] inline Exponential split_exponential(float x) {
  const float shifted = x * std::numbers::log2e_v<float> + rounder;
  const float n = shifted - rounder;
  return from_parts(shifted, x - n * ln2_high - n * ln2_low);
}

/// Scaling in two steps reaches the subnormals and infinity.
[[gnu::always_inline]] inline float value_of(Exponential x) {
  return (1 + x.fraction) * power_of_two(x.exponent >> 1) * power_of_two(x.exponent - (x.exponent >> 1));
}

[[gnu::always_inline]] inline float exponential(float x) {
  return value_of(split_exponential(at_most(at_least(x, -105), 89)));
}

[[gnu::always_inline]] inline float two_to_the(float x) {
  const float bounded = at_most(at_least(x, -152), 129), shifted = bounded + rounder;
  return value_of(from_parts(shifted, (bounded - (shifted - rounder)) * std::numbers::ln2_v<float>));
}

/// e^x - 1 without cancellation, for |x| up to 80.
[[gnu::always_inline]] inline float exponential_minus_one(float x) {
  const auto [exponent, fraction] = split_exponential(x);
  const float scale = power_of_two(exponent);
  return scale * fraction + (scale - 1);
}

[[gnu::always_inline]] inline float logistic(float x) {
  const float small = exponential(-std::abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

[[gnu::always_inline]] inline float over_one_plus_exp(float x) { return 1 / (1 + exponential(x)); }

[[gnu::always_inline]] inline float hyperbolic_tangent(float x) {
  const float grown = exponential_minus_one(2 * at_most(std::abs(x), 10));
  return std::copysign(grown / (grown + 2), x);
}

[[gnu::always_inline]] inline float error_function(float x) {
  const float size = at_most(std::abs(x), 4);
  // -ln(erfc(x)) / x on [0, 4], fitted to minimise the largest relative error of erf, which is 7e-8 before rounding.
  const float rate = polynomial(size, 1.1283792F, 0.6366135F, 0.10284706F, -0.019447813F, 0.0004260959F, 0.0010628924F,
                                -0.00030403293F, 2.884918e-05F);
  return std::copysign(exponential_minus_one(-size * rate), x);
}

[[gnu::always_inline]] inline float logarithm(float x) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  constexpr auto root_of_half = std::bit_cast<std::uint32_t>(std::numbers::sqrt2_v<float> / 2);
  const bool subnormal = x < std::numeric_limits<float>::min();
  const std::uint32_t bits = std::bit_cast<std::uint32_t>(x * (subnormal ? 0x1p23F : 1)) - root_of_half;
  // x is m · 2^exponent with m within a factor of √2 of 1, and ln m is 2·atanh(s).
  const float exponent = static_cast<float>(static_cast<std::int32_t>(bits) >> 23) - (subnormal ? 23.F : 0.F);
  const auto m = std::bit_cast<float>((bits & 0x7FFFFF) + root_of_half);
  const float s = (m - 1) / (m + 1);
  const float series_tail = polynomial(s * s, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9);
  const float finite = exponent * ln2_high + (exponent * ln2_low + (2 * s + s * s * s * series_tail));
  const float not_positive = x == 0 ? -infinity : std::numeric_limits<float>::quiet_NaN();
  return x > 0 ? (x == infinity ? infinity : finite) : not_positive;
}

}  // namespace

void cpu_exp(void* result, const void* const* operands, int count) { each<exponential>(result, operands, count); }
void cpu_exp2(void* result, const void* const* operands, int count) { each<two_to_the>(result, operands, count); }
void cpu_log(void* result, const void* const* operands, int count) { each<logarithm>(result, operands, count); }
void cpu_tanh(void* result, const void* const* operands, int count) {
  each<hyperbolic_tangent>(result, operands, count);
}
void cpu_erf(void* result, const void* const* operands, int count) { each<error_function>(result, operands, count); }
void cpu_over_one_plus_exp(void* result, const void* const* operands, int count) {
  each<over_one_plus_exp>(result, operands, count);
}
void cpu_sigmoid(void* result, const void* const* operands, int count) { each<logistic>(result, operands, count); }

}  // namespace gemmsmith::epilogue
