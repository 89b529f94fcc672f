#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "gemmsmith/tensor.hpp"

namespace gemmsmith {
class Value;
}

namespace gemmsmith::epilogue {

/// What a value is computed in. Each converts to those after it.
enum class Type : std::uint8_t { boolean, integer, real };

/// Whether tensors of this type can only be parts of a `Quantized`.
constexpr bool is_only_storage(DType dtype) { return stored_type(dtype) == DType::uint8; }

constexpr Type type_of(DType dtype) {
  if (dtype == DType::boolean) return Type::boolean;
  return dtype == DType::int32 || dtype == DType::int64 || dtype == DType::int8 ? Type::integer : Type::real;
}

constexpr bool is_narrow_float(DType dtype) {
  return type_of(dtype) == Type::real && dtype != DType::float32 && dtype != DType::float64 && !is_only_storage(dtype);
}

constexpr int max_arity = 4;

/// CPU functions work on whole multiples of this many elements, so no element's bits depend on its place in an array.
constexpr int cpu_block = 16;

/// Applies a primitive to arrays of `count` 32-bit elements: float, or int32 (0 or 1 for a boolean). Arrays are aligned
/// to 64 bytes, `count` is a multiple of `cpu_block`, and `result` is none of the operands.
using CpuFunction = void (*)(void* result, const void* const* operands, int count);

struct Partial;
/// Builds what one operand receives of the result's cotangent. derivatives.hpp has them.
using Derivative = Value (*)(const Partial&);

/// One operation on one combination of types, with all that the back ends need to know of it.
struct Primitive {
  std::string_view name;
  /// The operands' types, then the result's: "rr>b" compares two reals. See `operand` and `result`.
  std::string_view signature;
  CpuFunction cpu;
  /// A CUDA expression in which {0} to {3} are the operands. device/math.cuh has the functions it may call.
  std::string_view device;
  /// About how many issue slots it takes on a GPU.
  int cost = 1;
  /// Set on every row that a graph can name and that gives a real. Only real operands receive a cotangent.
  Derivative derivative = nullptr;

  constexpr int arity() const { return static_cast<int>(signature.size()) - 2; }
  constexpr Type operand(int index) const {
    return signature[index] == 'b' ? Type::boolean : signature[index] == 'i' ? Type::integer : Type::real;
  }
  constexpr Type result() const { return operand(arity() + 1); }
};

/// Rows of one name stand in order of their types, narrowest first.
std::span<const Primitive> primitives();

/// The first row of that name to whose operands `types` convert, or null.
const Primitive* find_primitive(std::string_view name, std::span<const Type> types);

}  // namespace gemmsmith::epilogue
