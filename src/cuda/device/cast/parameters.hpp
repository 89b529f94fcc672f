#pragma once

// The arguments of the `cast` kernel, and where its tiles lie. problem/tile_cast.hpp says what it computes.

#include "cuda/device/common/basics.hpp"

namespace gemmsmith::device {

constexpr int cast_tile = 128;
/// One for each line of a tile, in either way.
constexpr int cast_threads = 2 * cast_tile;

struct CastRole {
  static constexpr int source = 0, values = 1, scales = 3, maxima = 5;
  static constexpr int offsets = 7, starts = 8, tile_groups = 9, gather = 10, fingerprints = 11, count = 12;
};

/// What has one scale: each line of a tile, each tile, or each whole line, whose greatest magnitude is given. With
/// `measure` nothing is cast, and those magnitudes are found.
enum class CastScaling : u8 { of_lines, of_tiles, given, measure };

struct CastParameters {
  struct Tensor {
    u8* data;
    i64 bytes[3];

    template <class Element>
    GEMMSMITH_SHARED Element* at(u32 first, u32 second = 0, u32 third = 0) const {
      return reinterpret_cast<Element*>(data + first * bytes[0] + second * bytes[1] + third * bytes[2]);
    }
  };

  Tensor tensors[CastRole::count];
  /// Of the source, and the lines of way 0.
  u32 rows, columns, stored_rows;
  u32 tiles_down, tiles_across, tiles;
  /// With no groups it is 0. `slots` are the rows before they are gathered.
  u32 groups, slots;
  float floor;
  bool power_of_two;
};

struct CastTile {
  static constexpr u32 none = ~0U;

  /// Tiles go down bands of 8, so that those in work at one time write long runs in both ways.
  GEMMSMITH_SHARED CastTile(const CastParameters& parameters, u32 index) {
    constexpr u32 band = 8;
    const u32 per_matrix = parameters.tiles_down * parameters.tiles_across, within = index % per_matrix;
    const u32 top = within / (band * parameters.tiles_across) * band, in_band = within - top * parameters.tiles_across;
    const u32 height = parameters.tiles_down - top < band ? parameters.tiles_down - top : band;
    matrix = index / per_matrix, down = top + in_band % height, across = in_band / height;
    first_row = down * cast_tile, end_row = parameters.slots;
    if (parameters.groups == 0) return;
    const auto group = static_cast<u32>(*parameters.tensors[CastRole::tile_groups].at<float>(down));
    is_idle = group >= parameters.groups;
    if (is_idle) return;
    const CastParameters::Tensor& offsets = parameters.tensors[CastRole::offsets];
    first_row += *offsets.at<u32>(group) - *parameters.tensors[CastRole::starts].at<u32>(group);
    end_row = *offsets.at<u32>(group + 1) < end_row ? *offsets.at<u32>(group + 1) : end_row;
  }

  /// The source's row for one of the tile's, or `none` for zeros.
  GEMMSMITH_SHARED u32 source_row(const CastParameters& parameters, u32 row) const {
    const CastParameters::Tensor& gather = parameters.tensors[CastRole::gather];
    if (first_row + row >= end_row) return none;
    const u32 found = gather.data != nullptr ? *gather.at<u32>(first_row + row) : first_row + row;
    return found < parameters.rows ? found : none;
  }

  /// Where one of the tile's lines is stored, or `none`.
  GEMMSMITH_SHARED u32 stored_line(const CastParameters& parameters, int way, u32 line) const {
    const u32 found = line + (way == 0 ? first_row : across * cast_tile);
    return (way == 0 ? found < end_row && found < parameters.stored_rows : found < parameters.columns) ? found : none;
  }

  /// The tile's number along its lines.
  GEMMSMITH_SHARED u32 along(int way) const { return way == 0 ? across : down; }

  /// Where the bits of a line's greatest magnitude are, or null. They rise with it, and NaN's are the greatest.
  GEMMSMITH_SHARED u32* maximum(const CastParameters& parameters, int way, u32 line) const {
    const u32 found = way == 0 ? source_row(parameters, line) : stored_line(parameters, way, line);
    return found == none ? nullptr : parameters.tensors[CastRole::maxima + way].at<u32>(matrix, found);
  }

  /// Of the lines that share a scale, one stores it.
  GEMMSMITH_SHARED void store_scale(const CastParameters& parameters, CastScaling scaling, int way, u32 line,
                                    float scale) const {
    const u32 stored = stored_line(parameters, way, line);
    const bool is_first =
        scaling == CastScaling::of_tiles ? line == 0 : scaling != CastScaling::given || along(way) == 0;
    if (stored == none || !is_first) return;
    const u32 block = scaling == CastScaling::of_tiles ? stored / cast_tile : stored;
    *parameters.tensors[CastRole::scales + way].at<float>(matrix, block, along(way)) = scale;
  }

  u32 matrix = 0, down = 0, across = 0, first_row = 0, end_row = 0;
  bool is_idle = false;
};

/// A permutation in which each bit of the result depends on all of the argument's.
GEMMSMITH_SHARED u64 stirred(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

}  // namespace gemmsmith::device
