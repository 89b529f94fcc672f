#pragma once

#include "epilogue/builder.hpp"

namespace gemmsmith::epilogue {

/// The integers that key the random bits. Each is a value of the builder.
struct RandomKey {
  int seed_low = 0;
  int seed_high = 0;
  /// Counted over the whole batch.
  int row = 0;
  int column = 0;
};

/// `value` rounded to a neighbour in a narrow float `dtype`, the farther one with a chance in proportion to its
/// nearness. Overflow and infinity give the largest finite number. It is built of primitives, so all back ends draw
/// alike.
int round_stochastically(Builder& builder, int value, DType dtype, const RandomKey& key);

}  // namespace gemmsmith::epilogue
