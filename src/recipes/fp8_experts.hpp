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
  /// Of `parts` side by side, which have a row for each slot.
  Fp8Copies of_rows(Fp8Copies::Kind kind, const std::vector<TensorView>& parts, const SortedSlots& order,
                    const PaddedGroups* groups = nullptr) const;

  Builder& builder;
  Fp8Weights w_in, w_out;

 private:
  ExpertsInFp8(Builder& own, const Fp8& fp8, const MoeLayer& layer, Keeper keeper);

  const Fp8& fp8_;
};

/// The products of a backward pass but for the first, which is that of `dy_rows`.
class ExpertGradientsInFp8 {
 public:
  ExpertGradientsInFp8(ExpertsInFp8& experts, const MoeLayer& layer, const SortedSlots& order, const TensorView& dy);

  Quantized dy_rows() const { return dy_.by_rows(); }
  /// Finds the weights' gradients, and between them has `pull_to_x` multiply dz by the weight that it is given.
  void pull(const TensorView& scaled_h, const TensorView& dz, const TensorView& x,
            const std::function<void(const Operand&, const Operand&)>& pull_to_x);

 private:
  void pull_to_weight(const Argument& weight, Fp8Copies input, const Fp8Copies& dz) const;

  ExpertsInFp8& experts_;
  const MoeLayer& layer_;
  SortedSlots order_;
  PaddedGroups groups_;
  Fp8Copies dy_;
};

}  // namespace gemmsmith::recipes
