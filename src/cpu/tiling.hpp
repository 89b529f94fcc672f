#pragma once

// How a product is cut up. That depends on its shape, layout and offsets alone, never on the number of threads, so the
// order of every sum is fixed.

#include <cstdint>
#include <optional>

#include "cpu/block.hpp"
#include "cpu/packing.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cpu {

/// Some rows and base columns of one matrix of the batch.
struct Tile {
  std::int64_t batch = 0;
  Range rows;
  Range columns;
  /// Its values of k.
  Range depth = {};
  /// For a product that folds pieces, the numbers of its group's.
  Range pieces = {};
};

/// Costs count multiply-adds. This many take some tens of microseconds, as waking a thread does.
constexpr std::int64_t task_cost = 2'000'000;

std::int64_t tile_cost(const problem::Product& product, const Tile& tile);

/// Into how many parts to split K, so that `count` tiles up to the `largest` keep many threads busy.
std::int64_t choose_splits(const problem::Product& product, const Tile& largest, std::int64_t count);

struct Tiling {
  /// The size of a whole tile, in rows and base columns.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// How many k one call of the library takes.
  std::int64_t depth = 0;

  // For a ragged product, the `Schedule` of each run has these instead.
  std::int64_t count = 0;
  /// Into how many parts K is split, where there are too few tiles to keep many threads busy.
  std::int64_t splits = 1;
  /// How many tiles a thread takes at once: enough to be worth waking it for.
  std::int64_t per_task = 1;
};

/// Whether the product has so few rows or columns that reading the other operand is all its cost.
bool is_thin(const problem::Product& product);

/// For a ragged product, a dense one with the sizes that its groups have on average. Only its sizes are to be used.
problem::Product typical(problem::Product product);

Tiling choose_tiling(const problem::Product& product, const std::optional<Packing>& packing = {});

}  // namespace gemmsmith::cpu
