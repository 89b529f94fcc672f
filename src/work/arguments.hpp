#pragma once

// A call's arguments, put together from its leaves as `Bundle::forms` says. docs/recipes.md has the forms.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/work.hpp"
#include "work/sizes.hpp"

namespace gemmsmith::work {

/// Its members refuse an argument of another kind.
struct Argument {
  /// With its quotes.
  std::string name = {};
  /// At most one is set.
  std::optional<Operand> value = {};
  std::optional<Input> number = {};
  bool is_per_group = false;
  /// Of its real values.
  Sizes sizes = {};
  /// Where the gradient of each part goes, if that is wanted.
  Tensors gradients = {{}};
  /// Of a concat: each part's size along the axis that joins them.
  Sizes part_sizes = {};
  /// Of a weight that may be multiplied in fp8: the caller's own. `value` may then be a copy in another type.
  std::optional<Operand> master = {};

  explicit operator bool() const { return value || number; }
  bool is_wanted() const;
  const std::optional<TensorView>& gradient() const { return gradients.front(); }

  const Operand& operand() const;
  const TensorView& tensor() const;
  std::optional<TensorView> optional_tensor() const { return *this ? std::optional(tensor()) : std::nullopt; }
  /// A number, or a tensor that may be per group.
  Input input() const;
  Argument transposed() const;
  /// Of a concat.
  Argument part(int index) const;
};

/// `gradients` is empty, or has an entry for each leaf. It also gives each leaf its name.
std::vector<Argument> arguments_of(std::string_view forms, std::span<const Leaf> leaves, const Tensors& gradients,
                                   const std::vector<Recipe::Parameter>& parameters, std::span<std::string> names);

/// A tensor of bytes as the part of a format that it holds, of type `held`. Any other stays as it is.
TensorView holding(TensorView tensor, DType held);

}  // namespace gemmsmith::work
