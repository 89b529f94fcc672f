#include "problem/tile_cast.hpp"

#include "core/fail.hpp"
#include "epilogue/quantize.hpp"

namespace gemmsmith::problem {

device::CastParameters TileCast::parameters() const {
  if (tiles() > INT32_MAX) fail("there are 2^31 or more tiles to cast, but there must be fewer. Split the call.");
  const auto count = [](std::int64_t size) { return static_cast<device::u32>(size); };
  const std::optional<TensorView>&offsets = tensors[Role::offsets], &rows = tensors[Role::values];
  device::CastParameters parameters{.tensors = {},
                                    .rows = count(source().shape[1]),
                                    .columns = count(source().shape[2]),
                                    .stored_rows = count(rows ? rows->shape[1] : 0),
                                    .tiles_down = count(tiles_down()),
                                    .tiles_across = count(tiles_across()),
                                    .tiles = count(tiles()),
                                    .groups = count(offsets ? offsets->shape[0] - 1 : 0),
                                    .slots = count(slots()),
                                    .floor = epilogue::quantizing_rule(Format::float8_e4m3fn, power_of_two).floor,
                                    .power_of_two = power_of_two};
  for (int role = 0; role < Role::count; ++role) {
    const std::optional<TensorView>& tensor = tensors[role];
    for (int axis = 0; tensor && axis < tensor->shape.size(); ++axis)
      parameters.tensors[role].bytes[axis] = tensor->strides[axis] * size_of(tensor->dtype);
  }
  return parameters;
}

}  // namespace gemmsmith::problem
