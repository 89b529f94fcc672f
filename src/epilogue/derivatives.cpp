#include "epilogue/derivatives.hpp"

#include <numbers>

namespace gemmsmith::epilogue::derivative {
namespace {

const Value& own(const Partial& p) { return p.operands[p.operand]; }
const Value& other(const Partial& p) { return p.operands[1 - p.operand]; }

Value only_if(const Value& condition, const Value& value) { return where(condition, value, 0.0); }
Value unless(const Value& condition, const Value& value) { return where(condition, 0.0, value); }
Value halved_at_ties(const Partial& p) { return where(p.operands[0] == p.operands[1], p.cotangent * 0.5, p.cotangent); }

}  // namespace

Value add(const Partial& p) { return p.cotangent; }
Value subtract(const Partial& p) { return p.operand == 0 ? p.cotangent : -p.cotangent; }
Value negate(const Partial& p) { return -p.cotangent; }
Value multiply(const Partial& p) { return p.cotangent * other(p); }

Value divide(const Partial& p) {
  const Value scaled = p.cotangent / p.operands[1];
  return p.operand == 0 ? scaled : -scaled * p.result;
}

Value power(const Partial& p) {
  const Value& base = p.operands[0];
  const Value& exponent = p.operands[1];
  if (p.operand == 0) return unless(exponent == 0, p.cotangent * (exponent * pow(base, exponent - 1.0)));
  return p.cotangent * unless((base == 0) & (exponent >= 0), p.result * log(base));
}

Value select(const Partial& p) { return (p.operand == 1 ? only_if : unless)(p.operands[0], p.cotangent); }
Value absolute(const Partial& p) { return where(own(p) < 0, -p.cotangent, only_if(own(p) > 0, p.cotangent)); }
Value least(const Partial& p) { return unless(own(p) > other(p), halved_at_ties(p)); }
Value greatest(const Partial& p) { return unless(own(p) < other(p), halved_at_ties(p)); }

Value exponential(const Partial& p) { return p.cotangent * p.result; }
Value cosine(const Partial& p) { return -(p.cotangent * call("sin", {own(p)})); }
Value sine(const Partial& p) { return p.cotangent * call("cos", {own(p)}); }
Value logarithm(const Partial& p) { return p.cotangent / own(p); }
Value hyperbolic_tangent(const Partial& p) { return p.cotangent * (1.0 - p.result * p.result); }
Value error_function(const Partial& p) { return p.cotangent * (2 * std::numbers::inv_sqrtpi) * exp(-own(p) * own(p)); }
// In this form, y (1 - y) is one fused multiply-add.
Value logistic(const Partial& p) { return p.cotangent * (p.result - p.result * p.result); }
Value root(const Partial& p) { return p.cotangent * 0.5 / p.result; }
Value reciprocal_root(const Partial& p) { return p.cotangent * -0.5 * (p.result * p.result * p.result); }

Value rectifier(const Partial& p) { return unless(p.result <= 0, p.cotangent); }

Value lower_bound(const Partial& p) {
  return only_if(p.operand == 0 ? own(p) >= other(p) : own(p) > other(p), p.cotangent);
}

Value upper_bound(const Partial& p) {
  return only_if(p.operand == 0 ? own(p) <= other(p) : own(p) < other(p), p.cotangent);
}

}  // namespace gemmsmith::epilogue::derivative
