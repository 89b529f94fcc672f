#pragma once

// The operands of an expert layer that trains in fp8.

#include "recipes/fp8.hpp"
#include "recipes/moe_checks.hpp"

namespace gemmsmith::recipes {

class ExpertsInFp8 {
 public:
  /// None if the layer stays in its own type.
  static std::optional<ExpertsInFp8> of(Call& call, const Fp8& fp8, const MoeLayer& layer);

  /// Of x or of y's gradient, as a matrix. With `groups` the copies have a row for each slot.
  Fp8Copies of_tokens(Fp8Copies::Kind kind, const TensorView& x, const SortedSlots& order,
                      const PaddedGroups* groups = nullptr) const;
  /// Of an activation, which has a row for each slot.
  Fp8Copies of_rows(const TensorView& x, const SortedSlots& order, const PaddedGroups* groups = nullptr) const;
  /// Of the first product's gradient, in the parts of its `weight`.
  Fp8Copies of_dz(const TensorView& dz, const Argument& weight, const SortedSlots& order,
                  const PaddedGroups& groups) const;

  void pull_to_weight(const Argument& weight, const Fp8Copies& input, const Fp8Copies& dz,
                      const PaddedGroups& groups) const;

  Fp8Weights w_in, w_out;

 private:
  ExpertsInFp8(Builder& builder, const Fp8& fp8, const MoeLayer& layer, Keeper keeper);

  Builder& builder_;
  const Fp8& fp8_;
};

}  // namespace gemmsmith::recipes
