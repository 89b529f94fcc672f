#include "epilogue/cpu_functions.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "epilogue/primitives.hpp"

namespace gemmsmith::epilogue {
namespace {

struct TestedFunction {
  const char* name;
  CpuFunction ours;
  double (*exact)(double);
};

constexpr TestedFunction transcendentals[] = {
    {"exp", cpu_exp, [](double x) { return std::exp(x); }},
    {"exp2", cpu_exp2, [](double x) { return std::exp2(x); }},
    {"log", cpu_log, [](double x) { return std::log(x); }},
    {"tanh", cpu_tanh, [](double x) { return std::tanh(x); }},
    {"erf", cpu_erf, [](double x) { return std::erf(x); }},
    {"sigmoid", cpu_sigmoid, [](double x) { return 1 / (1 + std::exp(-x)); }},
};

using Limits = std::numeric_limits<float>;
struct alignas(64) Array : std::array<float, cpu_block> {};

Array apply(CpuFunction function, const Array& x) {
  Array y;
  const void* operand = x.data();
  function(y.data(), &operand, cpu_block);
  return y;
}

bool is_right(float ours, double exact) {
  if (std::isnan(exact)) return std::isnan(ours);
  if (std::signbit(ours) != std::signbit(exact)) return false;
  if (std::abs(exact) > Limits::max()) return std::isinf(ours);
  return std::abs(ours - exact) <= 5e-7 * std::abs(exact) + Limits::denorm_min();
}

void check(const TestedFunction& function, const Array& x) {
  const Array y = apply(function.ours, x);
  for (int i = 0; i < cpu_block; ++i) {
    ASSERT_TRUE(is_right(y[i], function.exact(x[i])))
        << function.name << "(" << x[i] << ") gave " << y[i] << " for " << function.exact(x[i]);
  }
}

TEST(CpuFunctions, AreRelativelyAccurateOverAllExponents) {
  constexpr std::uint32_t step = 2039;  // A prime, so the low bits vary too.
  for (const TestedFunction& function : transcendentals) {
    for (std::uint64_t bits = 0; bits >> 32 == 0 && !HasFatalFailure(); bits += step * cpu_block) {
      Array x;
      for (int i = 0; i < cpu_block; ++i) x[i] = std::bit_cast<float>(static_cast<std::uint32_t>(bits + i * step));
      check(function, x);
    }
  }
}

TEST(CpuFunctions, AreRightAtTheEdges) {
  // The last six lie on either side of where exp overflows, turns subnormal and reaches zero.
  Array x = {{0, Limits::denorm_min(), 1e-40F, Limits::min(), Limits::max(), Limits::infinity(), Limits::quiet_NaN(), 1,
              17, 1 - Limits::epsilon() / 2, 88.72283F, 88.72284F, 87.3F, 87.4F, 103.9F, 104}};
  for (const TestedFunction& function : transcendentals) check(function, x);
  for (float& value : x) value = -value;
  for (const TestedFunction& function : transcendentals) check(function, x);
}

// gelu(x) multiplies x by 1 + erf, so anything short of exactly -1 would grow without bound.
TEST(CpuFunctions, SaturateExactly) {
  const Array x = {{-200, 200, -Limits::infinity(), Limits::infinity()}};
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(apply(cpu_erf, x)[i], x[i] < 0 ? -1 : 1);
    EXPECT_EQ(apply(cpu_tanh, x)[i], x[i] < 0 ? -1 : 1);
    EXPECT_EQ(apply(cpu_sigmoid, x)[i], x[i] < 0 ? 0 : 1);
  }
  EXPECT_EQ(apply(cpu_exp, x)[0], 0);
  EXPECT_EQ(apply(cpu_exp, x)[4], 1);
}

}  // namespace
}  // namespace gemmsmith::epilogue
