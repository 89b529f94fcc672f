#pragma once

#include <array>
#include <optional>

#include "core/arithmetic.hpp"
#include "cuda/device/cast/parameters.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::problem {

/// Reads matrices once, in tiles of 128 by 128, and stores them in fp8 in one or both *ways*. In way 0 a *line* is a
/// row of the source, and in way 1 a column. Each way has its own scales, and its lines are contiguous.
struct TileCast {
  using Role = device::CastRole;
  using Scaling = device::CastScaling;

  /// By role, which is also the slot. A role that is there for each way is followed by that of way 1.
  /// - `source` is (E, R, C), of float32 or 16 bits.
  /// - `values` is (E, lines, length). Each line starts on 16 bytes, and is written with zeros up to a multiple of 128.
  /// - `scales` has three axes, of which the last two count blocks. `maxima` is (E, lines of the source, 1).
  ///   A cast that `measures` has no values or scales, and raises each of its maxima to that of its lines.
  /// - With groups of rows E is 1, and in way 1 group g starts at `starts[g]`, a multiple of 128. `tile_groups` has the
  ///   group of each 128, as a float. Row r is the source's row `gather[r]`. All others are vectors of int32.
  /// - `fingerprints` has an int64 for each tile, which stands for its elements and maxima. A tile is not stored again
  ///   while that stays the same. None is 0.
  std::array<std::optional<TensorView>, Role::count> tensors = {};
  Scaling scaling = Scaling::of_lines;
  bool power_of_two = true;
  /// Whether a source of float32 is first rounded to bfloat16.
  bool rounds = false;

  const TensorView& source() const { return tensors[Role::source].value(); }
  bool measures() const { return scaling == Scaling::measure; }
  bool has_way(int way) const { return tensors[(measures() ? Role::maxima : Role::values) + way].has_value(); }
  DType dtype() const {
    return measures() ? DType::float8_e4m3fn : tensors[Role::values + (has_way(0) ? 0 : 1)].value().dtype;
  }
  std::int64_t tiles_down() const {
    const std::optional<TensorView>& groups = tensors[Role::tile_groups];
    return groups ? groups->shape[0] : ceil_div(slots(), device::cast_tile);
  }
  /// The rows, once they are gathered.
  std::int64_t slots() const {
    return tensors[Role::gather] ? tensors[Role::gather].value().shape[0] : source().shape[1];
  }
  std::int64_t tiles_across() const { return ceil_div(source().shape[2], device::cast_tile); }
  std::int64_t tiles() const { return source().shape[0] * tiles_down() * tiles_across(); }

  /// With no addresses.
  device::CastParameters parameters() const;
};

}  // namespace gemmsmith::problem
