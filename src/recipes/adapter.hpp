#pragma once

// A layer's low-rank term, scale·(x⊙keep)·Aᵀ·Bᵀ. Both passes have that form, since it adds scale·(dz·B·A)⊙keep to dx.

#include <functional>
#include <optional>

#include "gradient/multiply.hpp"
#include "recipes/sums.hpp"

namespace gemmsmith::recipes {

/// What each row of an input is still to be multiplied by, as a value of a pass. It may be empty.
using RowFactor = std::function<Value(Pass&)>;

struct AdapterArguments {
  explicit operator bool() const { return a || b || scale || keep; }
  /// For a layer whose input has the shape `x`.
  void check(const Dims& x, std::int64_t outputs) const;

  const Argument &a, &b, &scale, &keep;
};

/// Each method adds few jobs, so that those of several adapters can run side by side.
class Adapter {
 public:
  /// It keeps scale·(x⊙keep)·Aᵀ. `dtype` is that of the layer's products.
  Adapter(Builder& builder, const AdapterArguments& arguments, DType dtype, const Size& tokens, Keeper& keeper);

  std::int64_t rank() const { return arguments_.a.sizes[0].value; }
  const std::optional<Kept>& kept() const { return kept_; }

  /// These two come before the others. With a `place`, A is put there.
  void convert_a(const std::optional<TensorView>& place = {}) { a_ = factor_of(arguments_.a.tensor(), 0, place); }
  void convert_b() { b_ = factor_of(arguments_.b.tensor(), 1, {}); }

  /// Its term of the layer's result, which lacks the `factor` as x does.
  Addend forward(const TensorView& x, const RowFactor& factor);
  /// Its term of x's gradient, whose first operand it writes to `operand`.
  Addend backward(const gradient::Narrowed& dz, const TensorView& operand);
  /// After `backward`.
  void pull_to_a(const TensorView& x);
  void pull_to_b(const gradient::Narrowed& dz);

 private:
  /// A matrix in the layer's type. Its real values are `values` times a scale for each rank, if it has those.
  struct Factor {
    TensorView values = {};
    std::optional<TensorView> scales = {};
  };

  Factor factor_of(const TensorView& matrix, int rank_axis, const std::optional<TensorView>& place);
  Value scaled(Pass& pass, const Value& value) const;
  std::optional<TensorView> mask();
  /// With zeros where dropout leaves an element out.
  TensorView masked(const TensorView& x);

  Builder& builder_;
  AdapterArguments arguments_;
  DType dtype_;
  std::optional<Kept> kept_ = {};
  Factor a_ = {}, b_ = {};
  /// The gradient of x·Aᵀ.
  TensorView d_low_ = {};
};

}  // namespace gemmsmith::recipes
