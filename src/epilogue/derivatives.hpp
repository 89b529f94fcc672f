#pragma once

// The derivatives that the tables of primitives and functions point to, with PyTorch's conventions. A kink is a select,
// so that a cotangent of NaN or infinity stays out of the side that was not taken. A rule reads the result where it
// can, because the forward pass has that at hand, or has stored it.

#include <span>

#include "gemmsmith/epilogue.hpp"

namespace gemmsmith::epilogue {

/// One application of a function, and the operand whose cotangent is asked for.
struct Partial {
  std::span<const Value> operands;
  int operand;
  Value result;
  Value cotangent;
};

namespace derivative {

Value add(const Partial& p);
Value subtract(const Partial& p);
Value negate(const Partial& p);
Value multiply(const Partial& p);
Value divide(const Partial& p);
Value power(const Partial& p);
Value select(const Partial& p);
Value absolute(const Partial& p);
Value least(const Partial& p);
Value greatest(const Partial& p);
Value exponential(const Partial& p);
Value cosine(const Partial& p);
Value sine(const Partial& p);
Value logarithm(const Partial& p);
Value hyperbolic_tangent(const Partial& p);
Value error_function(const Partial& p);
Value logistic(const Partial& p);
Value root(const Partial& p);
Value reciprocal_root(const Partial& p);

/// These differ from `least` and `greatest` only at a tie, which a rectifier blocks and a bound passes.
Value rectifier(const Partial& p);
Value lower_bound(const Partial& p);
Value upper_bound(const Partial& p);

}  // namespace derivative
}  // namespace gemmsmith::epilogue
