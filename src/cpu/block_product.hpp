#pragma once

// Multiplies one block of A by one of B, in the way that the config and their types allow.

#include <bit>
#include <optional>

#include "cpu/config.hpp"
#include "cpu/operand.hpp"

namespace gemmsmith::cpu {

/// One block of A, which is converted at most once however many panels it meets. A thread has one at a time.
class LeftFactor {
 public:
  explicit LeftFactor(const OperandBlock& operand) : operand_(operand) {}

  const OperandBlock& operand() const { return operand_; }
  const Factor& as_float32();
  /// As `without_gaps` gives it, but without its scales if they are promoted.
  const std::optional<Factor>& as_needed_by(const Packing& packing);

 private:
  OperandBlock operand_;
  std::optional<Factor> float32_;
  std::optional<Factor> gapless_;
};

/// Sets `sums` to a·b, or adds that to them.
void multiply_blocks(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add);

/// The products of this many pairs of int8 have a sum of at most 2^24, so in fp32 it is exact in any order.
constexpr std::int64_t exact_depth = 1024;

/// The same for `sums` that hold int32, over at most `exact_depth` k.
void multiply_integers(const Config& config, LeftFactor& a, const OperandBlock& b, const Sums& sums, bool add);

/// Sums that are int32 lie in the same memory as those that are floats. They wrap around, as on a GPU.
constexpr float add_as_integers(float a, float b) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(a) + std::bit_cast<std::uint32_t>(b));
}

}  // namespace gemmsmith::cpu
