#pragma once

// Whether a product's B is packed for the library, and in which type.

#include <optional>

#include "cpu/multiplier.hpp"
#include "problem/product.hpp"

namespace gemmsmith::cpu {

/// Up to this many rows, reading and packing B is much of a product's time.
constexpr std::int64_t few_rows = 32;
constexpr std::int64_t promoted_depth = 128;

struct Packing {
  /// float32, or bfloat16 where that holds both operands exactly, or where A is bfloat16 and B has 4 bits.
  DType dtype = DType::float32;
  /// Whether scales that vary along k are left out of the operands, and multiply the sums of each `promoted_depth` k.
  bool promotes = false;

  bool operator==(const Packing&) const = default;
};

std::optional<Packing> choose_packing(const problem::Product& product, const NativeProducts& native);

}  // namespace gemmsmith::cpu
