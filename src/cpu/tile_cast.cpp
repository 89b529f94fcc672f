#include "cpu/tile_cast.hpp"

#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/formats.hpp"
#include "core/number_formats.hpp"
#include "cpu/block.hpp"
#include "cpu/quantize.hpp"
#include "cpu/thread_pool.hpp"
#include "gemmsmith/system.hpp"

namespace gemmsmith::cpu {
namespace {

using device::cast_tile;
using device::CastRole;
using device::CastScaling;
using device::CastTile;

/// The greater magnitude, where NaN's is the greatest.
float greater_magnitude(float greatest, float x) {
  return std::bit_cast<float>(
      std::max(std::bit_cast<std::uint32_t>(greatest), std::bit_cast<std::uint32_t>(std::abs(x))));
}

float maximum_of(std::span<const float> all) {
  return std::accumulate(all.begin(), all.end(), 0.0F, greater_magnitude);
}

class TileCaster final : public problem::Executable {
 public:
  explicit TileCaster(const problem::TileCast& cast) : cast_(cast), parameters_(cast.parameters()) {}

  void run(const problem::Bindings& bindings, Stream /*stream*/) const override {
    device::CastParameters placed = parameters_;
    for (int role = 0; role < CastRole::count; ++role)
      placed.tensors[role].data = reinterpret_cast<device::u8*>(bindings[role].data);
    parallel_for(cast_.tiles(), get_num_threads(), [&](std::int64_t index) {
      if (const CastTile tile(placed, index); !tile.is_idle) cast_one(placed, tile, index);
    });
  }

 private:
  /// A tile's elements row by row, and then the given maxima of each way.
  using Elements = std::vector<float>;
  static constexpr int tile_size = cast_tile * cast_tile;

  void read(const device::CastParameters& placed, const CastTile& tile, Elements& elements) const {
    elements.assign(tile_size + 2 * cast_tile, 0);
    const TensorView& source = cast_.source();
    const device::u32 column = tile.across * cast_tile;
    for (int line = 0; line < cast_tile; ++line) {
      if (const device::u32 row = tile.source_row(placed, line); row != CastTile::none) {
        load({placed.tensors[CastRole::source].at<std::byte>(tile.matrix, row, column), source.dtype, 1,
              std::min<std::int64_t>(cast_tile, placed.columns - column), 0, source.strides[2]},
             &elements[std::size_t{cast_tile} * line], cast_tile);
      }
      for (int i = line * cast_tile; cast_.rounds && i < (line + 1) * cast_tile; ++i)
        elements[i] = from_bfloat16(to_bfloat16(elements[i]));
      for (int way = 0; way < 2 && cast_.scaling == CastScaling::given; ++way) {
        if (const device::u32* given = cast_.has_way(way) ? tile.maximum(placed, way, line) : nullptr)
          elements[tile_size + way * cast_tile + line] = std::bit_cast<float>(*given);
      }
    }
  }

  void cast_one(const device::CastParameters& placed, const CastTile& tile, std::int64_t index) const {
    thread_local Elements elements;
    read(placed, tile, elements);
    const auto store_all = [&] {
      for (int way = 0; way < 2; ++way) {
        if (!cast_.has_way(way)) continue;
        cast_.measures() ? measure_way(placed, tile, way, elements) : store_way(placed, tile, way, elements);
      }
    };
    if (!cast_.tensors[CastRole::fingerprints]) return store_all();
    const auto add = [](device::u64 sum, float x) {
      return device::stirred(sum + std::bit_cast<std::uint32_t>(x) + 1);
    };
    const device::u64 now = std::accumulate(elements.begin(), elements.end(), device::u64{0}, add) | 1;
    // Another thread's call may use the same cache.
    const std::atomic_ref noted(*placed.tensors[CastRole::fingerprints].at<device::u64>(index));
    if (noted.load() == now) return;
    store_all();
    noted.store(now);
  }

  static std::array<float, cast_tile> line_of(const Elements& elements, int way, int line) {
    std::array<float, cast_tile> values;
    for (int i = 0; i < cast_tile; ++i) values[i] = elements[way == 0 ? line * cast_tile + i : i * cast_tile + line];
    return values;
  }

  static void measure_way(const device::CastParameters& placed, const CastTile& tile, int way,
                          const Elements& elements) {
    for (int line = 0; line < cast_tile; ++line) {
      device::u32* place = tile.maximum(placed, way, line);
      if (place == nullptr) continue;
      const auto own = std::bit_cast<device::u32>(maximum_of(line_of(elements, way, line)));
      const std::atomic_ref greatest(*place);
      for (device::u32 seen = greatest.load(); seen < own && !greatest.compare_exchange_weak(seen, own);) {
      }
    }
  }

  void store_way(const device::CastParameters& placed, const CastTile& tile, int way, const Elements& elements) const {
    const DType dtype = cast_.dtype();
    const float of_tile = cast_.scaling == CastScaling::of_tiles ? maximum_of(std::span(elements).first(tile_size)) : 0;
    for (int line = 0; line < cast_tile; ++line) {
      const device::u32 stored = tile.stored_line(placed, way, line);
      if (stored == CastTile::none) continue;
      std::array<float, cast_tile> values = line_of(elements, way, line);
      const float greatest = cast_.scaling == CastScaling::of_lines   ? maximum_of(values)
                             : cast_.scaling == CastScaling::of_tiles ? of_tile
                                                                      : elements[tile_size + way * cast_tile + line];
      const float scale =
          fitting_scale(greatest, info_of(format_of(dtype)).largest, {placed.floor, placed.power_of_two});
      tile.store_scale(placed, cast_.scaling, way, line, scale);
      // A GPU's NaN has no sign.
      for (float& x : values) x = std::isnan(x * (1 / scale)) ? NAN : x * (1 / scale);
      store({placed.tensors[CastRole::values + way].at<std::byte>(tile.matrix, stored, tile.along(way) * cast_tile),
             dtype, 1, cast_tile, 0, 1},
            values.data(), cast_tile);
    }
  }

  problem::TileCast cast_;
  device::CastParameters parameters_;
};

}  // namespace

std::unique_ptr<problem::Executable> prepare(const problem::TileCast& cast) {
  return std::make_unique<TileCaster>(cast);
}

}  // namespace gemmsmith::cpu
