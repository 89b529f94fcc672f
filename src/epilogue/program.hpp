#pragma once

// An epilogue lowered for the back ends: typed, straight-line code for one position (batch, row, base column).
//
// Splits and joins are gone. Every value of the graph is a whole number of `lanes` times as wide as the narrowest one,
// whose columns are the base columns, and the code handles all lanes of one base column together.

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "epilogue/primitives.hpp"
#include "epilogue/reducers.hpp"
#include "gemmsmith/quantized.hpp"

namespace gemmsmith::epilogue {

/// A run of columns of one input or output. With W base columns, lane l at base column j is the tensor's column
/// `first * W + j * lanes + l`. So halves are two ports of one lane, and pairs are one port of two lanes.
struct Port {
  /// Which input or output of the epilogue. It is negative for a port that the library adds, such as an operand's
  /// scales.
  int argument = 0;
  int first = 0;
  int lanes = 1;
  /// For a number on the host this is float32 or int32, and is what the number must be converted to.
  DType dtype = DType::float32;
  bool on_host = false;
  /// What an input port gives: its elements, 32 bits of each of 64, the index of the row over the whole batch, or the
  /// result of the last store. That reduces each row, and does not read this port: see problem/reuse.hpp.
  enum class Role : std::uint8_t { elements, low_word, high_word, row_counter, last_store };
  Role role = Role::elements;
  /// An output port folds the positions that share an element of it, and an input port its matrix's terms.
  const Reducer* fold = nullptr;
  /// For an input that is the given scales of a `quantize`. Back ends find this in the port's matrix.
  std::optional<Block> block = {};

  bool operator==(const Port&) const = default;
};

struct Instruction {
  enum class Kind : std::uint8_t {
    acc,       ///< `lane` of the product.
    input,     ///< `lane` of the input port `port`.
    constant,  ///< `bits`, read as `type`.
    row,       ///< The row within the matrix.
    column,    ///< The base column.
    width,     ///< The number of base columns.
    primitive  ///< `primitive` of the earlier instructions `operands`.
  };
  Kind kind = Kind::acc;
  Type type = Type::real;
  const Primitive* primitive = nullptr;
  std::array<int, max_arity> operands = {};
  int port = 0;
  int lane = 0;
  std::uint32_t bits = 0;

  auto operator<=>(const Instruction&) const = default;
};

inline std::span<const int> operands_of(const Instruction& instruction) {
  const bool is_primitive = instruction.kind == Instruction::Kind::primitive;
  return std::span(instruction.operands).first(is_primitive ? instruction.primitive->arity() : 0);
}

/// How a block's scale follows from the greatest magnitude in it: `max(magnitude, floor) / largest`, where `largest` is
/// that of the values' type, and then perhaps rounded up to a power of two.
struct Quantizing {
  float floor = 0;
  bool power_of_two = false;
  /// For a store: the base columns of a row that share a scale.
  int columns = 128;
};

/// Writes one instruction's value per lane to a port, rounding to nearest. The values have the port's `Type`.
struct Store {
  Port port;
  std::vector<int> values;
  /// For a port that folds, the values are real, and the result also takes in `start` and the input `initial`.
  float start = 0;
  std::optional<Port> initial = {};
  /// Whether it folds rows, and columns, together. Only a `Product` knows, since merging batch axes changes it.
  bool across_rows = false;
  bool across_columns = false;
  /// For a port of one lane and 8 bits: the values are real, and are divided by the scale of their block, which is
  /// some base columns of a row. Only a back end that has agreed to it gets such a store.
  std::optional<Quantizing> quantizing = {};
};

/// An output may be an input, element for element: read all inputs of a position before writing any of its outputs.
struct Program {
  /// The product is `acc_lanes` times as wide as the base. Lane l at base column j is its column
  /// `j * acc_lanes + l` if `acc_interleaved`, and otherwise column j of B's panel l.
  int acc_lanes = 1;
  bool acc_interleaved = false;
  /// Integer for exact sums of int8 operands.
  Type acc_type = Type::real;
  std::vector<Port> inputs;
  std::vector<Instruction> code;
  std::vector<Store> stores;
  /// The built-in activations that the graph used, for kernel names.
  std::vector<std::string> activations;

  bool uses(Instruction::Kind kind) const;
  /// Whether it is the second stage of a reduction.
  bool folds_inputs() const { return !inputs.empty() && inputs.front().fold != nullptr; }
};

}  // namespace gemmsmith::epilogue
