#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gemmsmith/export.hpp"
#include "gemmsmith/quantized.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith {

namespace epilogue {
struct Expression;
struct Graph;
}  // namespace epilogue

/// One value of an epilogue, at every position of the result. Operators and the functions below build new ones.
class GEMMSMITH_API Value {
 public:
  /// A constant. Integers stay integers until they meet a float.
  Value(std::floating_point auto number) : Value(DType::float32, static_cast<double>(number), 0) {}
  template <std::integral Integer>
  Value(Integer number)
      : Value(std::same_as<Integer, bool> ? DType::boolean : DType::int64, static_cast<double>(number),
              static_cast<std::uint64_t>(number)) {}

  /// For the library's own use.
  explicit Value(std::shared_ptr<const epilogue::Expression> expression) : expression_(std::move(expression)) {}
  const epilogue::Expression& expression() const { return *expression_; }

 private:
  Value(DType dtype, double number, std::uint64_t bits);
  std::shared_ptr<const epilogue::Expression> expression_;
};

/// The product A·B of the operands' real values, summed in fp32. Of two int8 operands with no scales it is an integer.
GEMMSMITH_API Value acc();
/// A tensor or number that each call supplies. It broadcasts against the value that it meets.
GEMMSMITH_API Value input(std::string_view name);
/// The index of the row, and of the column, within one matrix of the result.
GEMMSMITH_API Value row();
GEMMSMITH_API Value column();

/// A function that `call`, epilogue text and Python know by name.
struct FunctionInfo {
  struct Parameter {
    std::string_view name;
    std::optional<double> default_value = {};
  };
  std::string_view name;
  std::string_view summary;
  /// How many leading parameters are positional. Python takes the others by keyword only.
  int positional = 1;
  std::vector<Parameter> parameters;
  bool is_activation = false;
};

/// Every named elementwise function and activation.
GEMMSMITH_API const std::vector<FunctionInfo>& functions();
/// Applies one of `functions()`, or an operator by its symbol, such as "+" or "<=". Defaults fill missing arguments.
GEMMSMITH_API Value call(std::string_view function, std::vector<Value> arguments);

inline Value operator+(const Value& a, const Value& b) { return call("+", {a, b}); }
inline Value operator-(const Value& a, const Value& b) { return call("-", {a, b}); }
inline Value operator*(const Value& a, const Value& b) { return call("*", {a, b}); }
/// True division, of integers too. `floor_divide` and `%` are for integers, and round down as Python's do.
inline Value operator/(const Value& a, const Value& b) { return call("/", {a, b}); }
inline Value floor_divide(const Value& a, const Value& b) { return call("//", {a, b}); }
inline Value operator%(const Value& a, const Value& b) { return call("%", {a, b}); }
inline Value pow(const Value& a, const Value& b) { return call("**", {a, b}); }
inline Value operator-(const Value& a) { return call("-", {a}); }
inline Value operator<(const Value& a, const Value& b) { return call("<", {a, b}); }
inline Value operator<=(const Value& a, const Value& b) { return call("<=", {a, b}); }
inline Value operator>(const Value& a, const Value& b) { return call(">", {a, b}); }
inline Value operator>=(const Value& a, const Value& b) { return call(">=", {a, b}); }
inline Value operator==(const Value& a, const Value& b) { return call("==", {a, b}); }
inline Value operator!=(const Value& a, const Value& b) { return call("!=", {a, b}); }
inline Value operator&(const Value& a, const Value& b) { return call("&", {a, b}); }
inline Value operator|(const Value& a, const Value& b) { return call("|", {a, b}); }
inline Value operator^(const Value& a, const Value& b) { return call("^", {a, b}); }
inline Value operator~(const Value& a) { return call("~", {a}); }

inline Value exp(const Value& x) { return call("exp", {x}); }
inline Value log(const Value& x) { return call("log", {x}); }
inline Value tanh(const Value& x) { return call("tanh", {x}); }
inline Value erf(const Value& x) { return call("erf", {x}); }
inline Value sigmoid(const Value& x) { return call("sigmoid", {x}); }
inline Value sqrt(const Value& x) { return call("sqrt", {x}); }
inline Value rsqrt(const Value& x) { return call("rsqrt", {x}); }
inline Value abs(const Value& x) { return call("abs", {x}); }
inline Value minimum(const Value& a, const Value& b) { return call("minimum", {a, b}); }
inline Value maximum(const Value& a, const Value& b) { return call("maximum", {a, b}); }
inline Value clamp(const Value& x, const Value& min, const Value& max) { return call("clamp", {x, min, max}); }
inline Value where(const Value& condition, const Value& a, const Value& b) { return call("where", {condition, a, b}); }

inline Value relu(const Value& x) { return call("relu", {x}); }
inline Value relu_sq(const Value& x) { return call("relu_sq", {x}); }
inline Value gelu(const Value& x) { return call("gelu", {x}); }
inline Value gelu_tanh(const Value& x) { return call("gelu_tanh", {x}); }
inline Value silu(const Value& x) { return call("silu", {x}); }
inline Value glu(const Value& gate, const Value& up) { return call("glu", {gate, up}); }
inline Value reglu(const Value& gate, const Value& up) { return call("reglu", {gate, up}); }
inline Value geglu(const Value& gate, const Value& up) { return call("geglu", {gate, up}); }
inline Value swiglu(const Value& gate, const Value& up) { return call("swiglu", {gate, up}); }
inline Value swiglu_oai(const Value& gate, const Value& up, const Value& limit, const Value& alpha = 1.702) {
  return call("swiglu_oai", {gate, up, limit, alpha});
}

/// Really rounds `value` to `dtype`. An output that is a cast has that type by default.
GEMMSMITH_API Value cast(const Value& value, DType dtype);

enum class Rounding : std::uint8_t { nearest, stochastic };

/// Stochastic rounding is to a float of 16 or 8 bits, and is keyed by the position and by `seed`: an integer constant,
/// or an input that is an integer or a tensor of one int32 or int64.
GEMMSMITH_API Value cast(const Value& value, DType dtype, Rounding rounding, const std::optional<Value>& seed = {});

/// Quantizes `value`, with scales found from it. The result is the values, their float32 scales and, unless
/// `options.symmetric`, their int32 zero points. They can only be outputs, all of them and in this order. An MX
/// format has float8_e8m0fnu scales, for blocks along each row.
GEMMSMITH_API std::vector<Value> quantize(const Value& value, Format format, const QuantizeOptions& options = {});
/// The values alone, for a given `scale`: a constant, or an input that broadcasts against `value` or has an element
/// per `block`. They can only be an output.
GEMMSMITH_API Value quantize(const Value& value, Format format, const Value& scale,
                             const std::optional<Block>& block = {});

/// Where the parts of one `quantize` are among an epilogue's outputs and inputs.
struct QuantizedOutput {
  Format format = Format::float8_e4m3fn;
  std::optional<Block> block = {};
  /// Positions among the outputs.
  int values = 0;
  std::optional<int> scales = {};
  std::optional<int> zero_point = {};
  /// A given scale, in place of `scales`: the position of an input, or a constant.
  std::optional<int> scale_input = {};
  std::optional<float> scale_constant = {};
};

struct ReductionOptions {
  /// Axes of the result, as in NumPy: -1 gives a value per row and -2 one per column. Without any, all are reduced.
  std::vector<int> axis = {};
  bool keepdims = false;
  /// A constant, or an input that broadcasts against the reduced shape. It may be the output itself.
  std::optional<Value> initial = {};
  /// Reduces each group of a ragged product by itself, which adds a leading axis. `axis` then counts a matrix's axes.
  bool per_group = false;
};

/// Reductions are computed in fp32, in a fixed order, and are float32 by default. An epilogue that uses the result of
/// one again, or has `argmax` or `heads`, takes several passes: `fused` and a `Work` run it, and a `Plan` does not.
GEMMSMITH_API Value sum(const Value& value, const ReductionOptions& options = {});
GEMMSMITH_API Value amax(const Value& value, const ReductionOptions& options = {});
/// The greatest absolute value.
GEMMSMITH_API Value absmax(const Value& value, const ReductionOptions& options = {});
/// log(sum(exp(value))), with no overflow. Without `options` it gives a value per row.
GEMMSMITH_API Value logsumexp(const Value& value, const ReductionOptions& options = {.axis = {-1}});
/// The int32 index of the greatest value along one of the last two axes: the lowest of a tie, or of any NaN.
GEMMSMITH_API Value argmax(const Value& value, int axis = -1, bool keepdims = false);
/// Any of these by its name.
GEMMSMITH_API Value reduce(std::string_view name, const Value& value, const ReductionOptions& options = {});

/// The left and right halves of `value`'s columns.
GEMMSMITH_API std::pair<Value, Value> halves(const Value& value);
/// `n` values, 2 or 4, of which the i-th has columns i, i + n, i + 2n and so on.
GEMMSMITH_API std::vector<Value> pairs(const Value& value, int n = 2);
/// The inverses of `halves` and `pairs`: a value twice as wide.
GEMMSMITH_API Value join_halves(const Value& a, const Value& b);
GEMMSMITH_API Value join_pairs(const Value& a, const Value& b);
/// The columns of `acc()` that come from each of the `n` parts of `b`, a concat along N. Each output follows from one.
/// As with passes, `fused` and a `Work` run such an epilogue, and a `Plan` does not.
GEMMSMITH_API std::vector<Value> parts(const Value& product, int n);
/// `value` with its last axis as two: heads, and the `size` columns of each. `join_heads` makes them one again.
GEMMSMITH_API Value heads(const Value& value, int size);
GEMMSMITH_API Value join_heads(const Value& value);

/// What a product's result goes through before it is stored: named inputs, and one expression per output.
/// It is immutable and cheap to copy.
class GEMMSMITH_API Epilogue {
 public:
  /// Stores the product as it is.
  Epilogue();
  /// `inputs` come from `input()`, in the order in which calls supply them. `name` is the call's name in errors.
  Epilogue(const std::vector<Value>& inputs, const std::vector<Value>& outputs, std::string_view name = "fused");
  /// Reads the text form, such as "z = acc + bias; return z, gelu(z)".
  static Epilogue parse(std::string_view text, std::string_view name = "fused");

  const std::string& name() const;
  /// The canonical text form, which `parse` reads back.
  const std::string& text() const;
  const std::vector<std::string>& inputs() const;
  int output_count() const;
  /// In the order of the outputs.
  const std::vector<QuantizedOutput>& quantized_outputs() const;
  /// Whether an input is read position by position, as a seed, an initial value or the scales of blocks are not.
  bool reads_elementwise(int input) const;
  /// Whether it has no reduction, no heads, no `quantize` and no stochastic rounding, whose results depend on the axes.
  bool is_elementwise() const;

  /// Its outputs with other values in place of `acc` and of its inputs, from which to build another epilogue.
  std::vector<Value> apply(const Value& product, const std::vector<Value>& inputs) const;

  /// For the library's own use.
  const epilogue::Graph& graph() const { return *graph_; }

 private:
  std::shared_ptr<const epilogue::Graph> graph_;
};

}  // namespace gemmsmith
