#pragma once

// Integers of 64 bits, lowered to pairs of the 32-bit values that back ends know.
//
// An int32 or int8 tensor, `row()` and `column()` have 32 bits, and wrap around as in PyTorch. An int64 tensor has 64,
// and so has whatever meets it. A Python or C++ integer has no width of its own: it takes 32 bits if it fits them and
// meets a value of 32, and otherwise 64.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "epilogue/builder.hpp"

namespace gemmsmith::epilogue {

/// A value of the graph as values of a `Builder`.
struct Lowered {
  /// The value itself, or the low word of a 64-bit integer.
  int low = 0;
  std::optional<int> high = {};
  /// Whether it is an integer that is made of literals and the caller's numbers alone.
  bool is_number = false;
  /// For such a number of 64 bits: the same computed in floats, which holds where the integer has overflowed.
  std::optional<int> estimate = {};
};

class WideBuilder {
 public:
  explicit WideBuilder(Builder& builder) : builder_(builder) {}

  Lowered literal(std::int64_t value);
  /// Reads an int64 tensor, or a number on the host that needs 64 bits.
  Lowered input(Port port, int lane);
  /// As `Builder::apply`.
  Lowered apply(std::string_view name, std::span<const Lowered> operands);
  /// One value that stands for `value` where `type` is wanted. A 64-bit integer saturates to 32 bits.
  int narrowed(const Lowered& value, Type type);

 private:
  struct Pair {
    int low;
    int high;
  };

  Pair pair_of(const Lowered& value);
  std::optional<Lowered> apply_wide(std::string_view name, std::span<const Lowered> operands);
  Lowered as_number(std::string_view name, std::span<const Lowered> operands, Lowered result);
  int sign_of(int word);
  int less(Pair a, Pair b);
  int equal(Pair a, Pair b);
  Pair select(int condition, Pair a, Pair b);
  Pair sum(Pair a, Pair b);
  Pair difference(Pair a, Pair b);
  Pair product(Pair a, Pair b);
  Pair quotient(Pair a, Pair b);

  Builder& builder_;
};

}  // namespace gemmsmith::epilogue
