#pragma once

// Training in fp8. Each operand of a layer's three products is in two of them, and is summed along another axis in
// each. The tensor cores need that axis to be contiguous and its scales to suit it, so an operand has two copies.

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "gemmsmith/quantize.hpp"
#include "recipes/layers.hpp"

namespace gemmsmith::recipes {

/// The fields `fp8` and `dynamic_sizes`, and a recipe's last parameter, `fp8_cache`.
class Fp8 {
 public:
  enum class Recipe : std::uint8_t { tensor, row, block };

  /// It adds that parameter. With a recipe, weights are no longer for a framework to cast.
  Fp8(Fields& fields, std::vector<gemmsmith::Recipe::Parameter>& parameters);

  explicit operator bool() const { return recipe_.has_value(); }
  Recipe recipe() const { return recipe_.value(); }
  /// Whether what a forward pass keeps may depend on its sizes.
  bool knows_sizes() const { return !has_dynamic_sizes_; }

  /// Makes a weight of any float type its own `master`, with a copy in `dtype` for a layer that is too small.
  void adopt(Call& call, std::size_t weight, DType dtype) const;
  /// Whether `rows` in all, which meet `matrices` weights of `n` by `k`, are multiplied in fp8.
  bool takes(const Call& call, std::int64_t rows, std::int64_t n, std::int64_t k, std::int64_t matrices = 1) const;
  /// For an activation that is only summed along its rows.
  QuantizeOptions row_options() const;

 private:
  std::optional<Recipe> recipe_;
  bool is_always_ = false, has_dynamic_sizes_;
};

/// Groups of rows, each of which becomes whole blocks of a ragged K.
struct PaddedGroups {
  PaddedGroups(Builder& builder, const TensorView& row_offsets, std::int64_t rows);

  work::Indices indices() const { return {.k_offsets = starts, .k_offsets_in_blocks = true}; }

  /// See `problem::TileCast`.
  TensorView offsets, starts, tile_groups;
};

/// The fp8 copies of a matrix, or of a stack of them, which may be several parts side by side. In the copy whose lines
/// are rows, each part starts at a multiple of 128, with zeros before that.
class Fp8Copies {
 public:
  enum class Kind : std::uint8_t { activation, weight, gradient };
  using Allocate = std::function<TensorView(DType, const Dims&)>;
  /// Which rows there are, if not all.
  struct Rows {
    /// A vector that names them, and may have -1 too. Any other row may hold anything.
    std::optional<TensorView> live = {};
    /// The copies have the source's rows at these indices, in these `groups`.
    std::optional<TensorView> gather = {};
    const PaddedGroups* groups = nullptr;
  };

  /// `parts` need no memory before `fill`.
  Fp8Copies(Builder& builder, const Fp8& fp8, Kind kind, std::vector<TensorView> parts, const Rows& rows);

  /// Only a copy that has a place is made. Without `allocate` it is scratch memory.
  Fp8Copies& place_rows(const Allocate& allocate = {});
  Fp8Copies& place_columns(const Allocate& allocate = {});
  /// Places both copies of a weight in the call's cache, if it has one. Returns whether it has.
  bool place_in_cache(Keeper& keeper);
  /// Adds the jobs. `parts` take the place of the constructor's.
  Fp8Copies& fill(const std::vector<TensorView>& parts = {});

  /// As (rows, all columns), for a sum over the columns.
  Quantized by_rows() const;
  /// As (a part's columns, rows), for a sum over the rows.
  Quantized by_columns(std::size_t part) const;

 private:
  struct Copy {
    TensorView values, scales;
  };

  void place(int way, const Allocate& allocate);
  /// Columns from `first` on, which is a multiple of 128.
  Copy columns_of(int way, std::int64_t first, std::int64_t count) const;
  Quantized quantized(const Copy& copy) const;
  /// A float32 weight that was loaded from 16 bits has many elements halfway between two values of fp8, and the least
  /// update would move them all by a whole step. So it is first rounded to bfloat16, as autocast would.
  bool rounds(const TensorView& part) const { return kind_ == Kind::weight && part.dtype == DType::float32; }
  std::array<TensorView, 2> measure();
  bool quantize_whole_lines();
  void cast(const TensorView& source, std::int64_t first, const std::array<TensorView, 2>& maxima);

  Builder& builder_;
  Fp8::Recipe recipe_;
  Kind kind_;
  bool is_stack_;
  /// All tensors have three axes.
  std::vector<TensorView> parts_;
  Rows rows_;
  /// Of each part, and then the end of the last one's padding.
  std::vector<std::int64_t> starts_ = {0};
  std::array<std::optional<Copy>, 2> copies_ = {};
  std::optional<TensorView> fingerprints_ = {};
};

/// The weights of layers that have one input, as (K, N) or (E, K, N), with N joined.
class Fp8Weights {
 public:
  /// It takes its part of the cache whether or not it is used, so that the others' parts stay where they are.
  Fp8Weights(Builder& builder, const Fp8& fp8, const std::vector<TensorView>& masters, Keeper& keeper);

  /// The B of a forward product, for each master. This adds the jobs that make them.
  std::vector<Operand> forward();
  /// That of the product with `Fp8Copies::by_rows` of their results' gradients.
  Operand backward();

 private:
  std::size_t count_;
  Fp8Copies copies_;
  bool is_cached_;
};

}  // namespace gemmsmith::recipes
