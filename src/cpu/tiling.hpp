#pragma once

// How a product is cut up. That depends on its shape and layout alone, never on the number of threads, so the order of
// every sum is fixed.

#include <cstdint>

#include "cpu/block.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cpu {

/// Some rows and base columns of one matrix of the batch.
struct Tile {
  std::int64_t batch = 0;
  Range rows;
  Range columns;
};

struct Tiling {
  /// The size of a whole tile, in rows and base columns.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// How many k one call of the library takes.
  std::int64_t depth = 0;
  std::int64_t count = 0;
  /// Into how many parts K is split, where there are too few tiles to keep many threads busy.
  std::int64_t splits = 1;
  /// How many tiles a thread takes at once: enough to be worth waking it for.
  std::int64_t per_task = 1;

  Tile tile(const problem::Product& product, std::int64_t index) const;
  Range split(const problem::Product& product, std::int64_t index) const;
};

/// Whether the product has so few rows or columns that reading the other operand is all its cost.
bool is_thin(const problem::Product& product);

/// `unwidened` is for a library that multiplies the operands where they lie, in 16 bits.
Tiling choose_tiling(const problem::Product& product, bool unwidened = false);

}  // namespace gemmsmith::cpu
