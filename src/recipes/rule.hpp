#pragma once

// What a kind of recipe consists of. To add one, write its `Rule` and give it a row in recipe.cpp.

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/mutex.hpp"
#include "gemmsmith/activation.hpp"
#include "gemmsmith/work.hpp"
#include "problem/problem_list.hpp"
#include "work/arguments.hpp"
#include "work/builder.hpp"

namespace gemmsmith {
namespace recipes {

using work::Argument;
using work::Builder;
using work::Size;
using work::Sizes;

/// A result, as a rule has made it.
struct Output {
  struct Kind {
    bool is_column_major = false;
    bool is_differentiable = false;
    bool is_kept = false;
  };
  /// With its quotes.
  std::string name;
  /// None for a gradient that is not wanted.
  std::optional<TensorView> tensor = {};
  Sizes sizes = {};
  Kind kind = {};
  /// The leaves that a caller may pass as this output too.
  std::vector<int> in_place = {};
};

/// One application of a rule.
struct Call {
  /// Adds the next result: the caller's tensor, or else a new one. The recipe's `out_dtype` overrides `dtype` if the
  /// result `takes_out_dtype`. It is up to the jobs to check the shape of the caller's.
  TensorView result(const std::string& name, DType dtype, const Sizes& sizes, Output::Kind kind = {},
                    bool takes_out_dtype = false);
  /// The only result of a layer.
  TensorView layer_result(DType dtype, const Sizes& sizes) {
    return result("'out'", dtype, sizes, {false, true}, true);
  }
  /// A result that only the backward pass needs.
  TensorView kept(DType dtype, const Sizes& sizes) {
    return result("a kept result", dtype, sizes, {false, is_differentiable(dtype), true});
  }
  /// A kept result if there will be a backward pass, and otherwise scratch memory.
  TensorView for_backward(DType dtype, const Sizes& sizes) {
    return is_training() ? kept(dtype, sizes) : builder.empty(dtype, shape_of(sizes));
  }
  bool is_training() const { return std::ranges::any_of(arguments, &Argument::is_wanted); }

  Builder& builder;
  const work::Stage& stage;
  std::vector<Argument> arguments;
  /// The caller's outputs.
  Tensors given = {};
  std::vector<Output> outputs = {};

  // Only for a backward pass.
  std::vector<TensorView> results = {};
  Tensors cotangents = {};
  /// Whether it may overwrite the kept results.
  bool consumes = false;
  /// Whether it has a derivative in turn, whose epilogues need about twice the inputs of its own.
  bool is_differentiated = false;
};

/// Its constructor takes its own fields from the recipe's text.
class Rule {
 public:
  virtual ~Rule() = default;
  virtual void forward(Call& call) const = 0;
  /// Contributes to the arguments' `gradients`.
  virtual void backward(Call& /*call*/) const {}

  std::vector<Recipe::Parameter> parameters;
  bool has_backward = true;
};

using Fields = problem::Fields;
using RulePointer = std::unique_ptr<const Rule>;

using MakeRule = RulePointer(Fields& fields);
MakeRule product_rule, matmul_rule, linear_rule, lora_rule, mlp_rule, moe_rule, route_rule, sort_rule, combine_rule,
    quantize_rule, dequantize_rule, pack_rule, sparse24_rule, to_dense_rule;
MakeRule cross_entropy_rule, fp8_linear_rule;
MakeRule rms_norm_rule, norm_linear_rule, norm_mlp_rule, residual_linear_rule, rope_tables_rule;

/// The position of a field's value among `words`, or 0 if there is no such field.
int choice_in(Fields& fields, const std::string& name, std::initializer_list<std::string_view> words);
inline bool flag_in(Fields& fields, const std::string& name) { return fields.number(name, 0, 1) == 1; }
std::optional<double> real_in(Fields& fields, const std::string& name);
std::optional<Format> format_in(Fields& fields, const std::string& name);
/// An activation of one argument, of the gate and times up. A gated one stays as it is.
Activation with_gate(const Activation& activation);
/// From `activation`, a name, or from `epilogue`, its text; and `with_gate` if the flag `gated` is set.
std::optional<Activation> activation_in(Fields& fields);
inline GateLayout gate_layout_in(Fields& fields) {
  return static_cast<GateLayout>(choice_in(fields, "gate_layout", {"halves", "pairs"}));
}

/// The layout of one part of a quantized result whose real values have `sizes`: 0 is its values, and the others its
/// scales and zero points.
std::pair<Sizes, Output::Kind> quantized_layout(Sizes sizes, Format format, const std::optional<Block>& block,
                                                int part);

}  // namespace recipes

/// What a `Recipe` points to: a forward pass, or the backward pass of another stage.
struct work::Stage {
  std::string text;
  std::string kind;
  std::string name;
  /// No other stage of the process has it.
  std::int64_t serial = 0;
  std::shared_ptr<const recipes::Rule> rule = {};
  Options options = {};
  /// One for all the results, or one each.
  std::vector<std::optional<DType>> out_dtypes = {};
  /// By leaf, as are the other lists of flags. They may stop early.
  std::vector<bool> wanted = {};
  /// If it is not empty, the results are kept for these gradients. Those that are `wanted` then come from a tape.
  std::vector<bool> kept_for = {};

  // Only for a backward pass.
  std::optional<Recipe> inner = {};
  int inner_results = 0;
  std::vector<bool> column_major = {};
  std::vector<bool> accumulates = {};
  bool consumes = false;

  mutable Mutex mutex = {};
  /// By what is wanted.
  mutable std::map<std::vector<bool>, Recipe> trainings = {};
};

namespace recipes {

inline bool is_set(const std::vector<bool>& flags, std::size_t index) { return index < flags.size() && flags[index]; }
/// "0110".
std::string to_text(const std::vector<bool>& flags);

}  // namespace recipes
}  // namespace gemmsmith
