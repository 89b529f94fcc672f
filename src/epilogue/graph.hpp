#pragma once

// An epilogue as its author wrote it. It has no types or widths yet: those follow from each call's inputs.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "epilogue/functions.hpp"
#include "epilogue/reducers.hpp"
#include "gemmsmith/epilogue.hpp"

namespace gemmsmith::epilogue {

constexpr int max_nodes = 1024;
constexpr int max_inputs = 16;
constexpr int max_outputs = 8;
constexpr int max_nesting = 64;
constexpr std::size_t max_name_length = 64;
constexpr std::size_t max_text_bytes = std::size_t{64} * 1024;
constexpr int text_version = 1;

enum class Split : std::uint8_t { halves, pairs };

/// What a node does, apart from its operands. Fields that its kind does not use keep their defaults.
struct Operation {
  enum class Kind : std::uint8_t {
    acc,
    input,
    constant,
    row,
    column,
    function,
    cast,
    split,
    join,
    reduce,
    quantize,
    heads,
    join_heads,
    part
  };
  Kind kind = Kind::acc;
  std::string input_name = {};
  const Function* function = nullptr;
  /// Of a cast, or of a constant, whose value is `bits`. An int64 constant is one that int32 cannot hold. A cast
  /// with a second operand, its seed, rounds stochastically.
  DType dtype = DType::float32;
  std::uint64_t bits = 0;
  /// Whether an int64 constant is from 2^63 on. It is then a float to everything but a seed.
  bool is_unsigned = false;
  /// A split or a part gives the `part`-th of `parts` values. Heads have `parts` columns each.
  Split split = Split::halves;
  int parts = 0;
  int part = 0;
  /// A reduction with no axes is over all of them. Its second operand, if it has one, is its initial value.
  const Reducer* reducer = nullptr;
  std::vector<int> axes = {};
  bool keepdims = false;
  bool per_group = false;
  /// A quantization to `dtype` gives the `part`-th of `parts` values: the values, the scales and the zero points. One
  /// with a single part has its scale as a second operand. A block of no rows is none.
  std::int64_t block_rows = 0;
  std::int64_t block_columns = 0;
  bool power_of_two = false;
  Format format = {};

  std::optional<Block> block() const {
    return block_rows == 0 ? std::nullopt : std::optional(Block{block_rows, block_columns});
  }
  /// Whether it is a part of a quantization that finds its own scales.
  bool finds_scales() const { return kind == Kind::quantize && parts > 1; }

  auto operator<=>(const Operation&) const = default;
};

/// A constant of any type, as a float.
float real_value(const Operation& constant);

/// What a `Value` points to.
struct Expression {
  Operation operation;
  std::vector<Value> operands;
  int depth = 1;
};

/// An expression in a list, after its operands, which are positions in that list. Equal expressions are one node.
struct Node {
  Operation operation;
  std::vector<int> operands;
  /// Of an input, its position among the epilogue's.
  int input = -1;

  auto operator<=>(const Node&) const = default;
};

struct NodeList {
  std::vector<Node> nodes;
  std::vector<int> outputs;
};

/// What an `Epilogue` points to.
struct Graph {
  std::string name;
  std::vector<std::string> inputs;
  std::vector<Value> outputs;
  NodeList written;
  /// With every composed function replaced by its primitives.
  NodeList expanded;
  /// Whether each input is read at the product's positions, as a seed or an initial value is not.
  std::vector<bool> input_is_used;
  std::vector<std::string> activations;
  std::vector<QuantizedOutput> quantized_outputs;
  std::string text;
  /// Whether no single pass over the product can compute it. A recipe then divides it into epilogues that one can.
  bool has_passes = false;
  /// Whether that is because it takes the parts of a concat.
  bool has_parts = false;
};

/// The operands of `node` that it reads position by position: all but a seed, an initial value and scales of blocks.
std::span<const int> elementwise_operands(const Node& node);

/// A new expression. It checks nothing but its depth.
Value make_value(Operation operation, std::vector<Value> operands = {});

/// Words of the text form, which cannot name an input.
bool is_reserved(std::string_view name);

/// The canonical text form.
std::string print(const NodeList& list, const std::vector<std::string>& inputs);

}  // namespace gemmsmith::epilogue
