#pragma once

// What the recipes of layers share.

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "recipes/rule.hpp"

namespace gemmsmith::recipes {

/// What follows a layer's product and its bias.
struct Tail {
  GateLayout layout = GateLayout::halves;
  bool accumulates = false;
  std::optional<Format> format = {};
  QuantizeOptions quantizing = {};
  std::optional<Activation> activation = {};
  /// Whether the pre-activation is a last output.
  bool keeps_z = false;
};

/// Its inputs are `bias` unless that is empty, and then `out` if it accumulates.
Epilogue layer_epilogue(std::string_view name, std::string_view bias, const Tail& tail);

/// That a weight is (out_features, in_features), and that a bias has a value for each of its rows.
void check_weight(const Argument& weight, const Argument& bias);
void check_features(const Argument& x, const Argument& weight);

/// That a weight can meet `x`, whose type is `dtype`.
void check_type(DType dtype, std::string_view x, const Argument& weight);

/// Those three, for a weight that must be one matrix. `name` is what errors call x as it meets the weight.
void check_layer(const Argument& x, DType dtype, std::string_view name, const Argument& weight, const Argument& bias);

inline bool is_plain_float(DType dtype) {
  return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
}
void check_floats(const Argument& x);
/// The rows of an argument of floats, such as one that is normalized or is added to a product.
TensorView stream_rows(Builder& builder, const Argument& x);
/// The type of a gradient within a layer of `dtype`. float16 lacks the range.
inline DType gradient_type(DType dtype) { return dtype == DType::float16 ? DType::float32 : dtype; }

/// What a forward pass leaves for its backward pass.
struct Kept {
  TensorView tensor = {};
  /// Only a second derivative has one.
  std::optional<TensorView> cotangent = {};
};

/// Adds the kept results of a forward pass, and gives them again in that order in its backward pass.
class Keeper {
 public:
  /// They follow `results` others.
  Keeper(Call& call, std::size_t results) : call_(call), next_(results) {}

  bool keeps() const { return !call_.results.empty() || call_.is_training(); }
  /// Scratch memory unless it `keeps`.
  Kept next(DType dtype, const Sizes& sizes);
  /// In a backward pass: whether there is a next, and of that type.
  bool has_next(DType dtype) const { return next_ < call_.results.size() && call_.results[next_].dtype == dtype; }
  const Call& call() const { return call_; }

  /// How much of the call's `fp8_cache` has been given out.
  std::int64_t cached_bytes = 0;

 private:
  Call& call_;
  std::size_t next_;
};

/// An epilogue and its arguments, as they are put together. One that stores nothing does not run.
struct Pass {
  /// A new input, for `given`. A name may be used again.
  Value take(std::string_view name, const Input& given);
  void store(const Value& value, const TensorView& output);
  /// Stores a reduction that other values use, and returns it. Only `map` takes one: see problem/reuse.hpp.
  Value reuse(const Value& reduction, const TensorView& output) { return reused.emplace(reduction, output).first; }
  /// On a product of a forward pass.
  void multiply(Builder& builder, const Operand& a, const Operand& b);
  /// On a product of a backward pass.
  void run(Builder& builder, const Operand& dy, const Operand& weight, const std::optional<TensorView>& scale,
           const std::optional<TensorView>& offsets = {});
  /// By itself.
  void map(Builder& builder, const Dims& shape);

  std::vector<Value> names = {}, values = {};
  Arguments arguments = {};
  std::set<std::string> taken = {};
  std::optional<std::pair<Value, TensorView>> reused = {};
};

/// An activation between two products.
class Hidden {
 public:
  Hidden(Fields& fields, std::string_view default_activation);

  /// In which a layer of `dtype` keeps the pre-activation z.
  DType saved_type(DType dtype) const;

  using Backward = Pass;
  /// The activation of `z`, and the gradient of each of its arguments given the activation's. `cotangent` is z's own,
  /// which only a second derivative has.
  std::pair<Value, std::vector<Value>> pull_back(const Activation& function, Backward& backward, const TensorView& z,
                                                 const Value& dh, const std::optional<TensorView>& cotangent) const;
  /// The inverse of `Activation::arguments_in`.
  Value joined(const std::vector<Value>& parts) const;
  /// Memory for z's gradient: z is the largest tensor of a pass, so that takes its place where nothing will miss it.
  static TensorView place_of_gradient(const Call& call, const TensorView& z, DType dtype);

  GateLayout layout;
  /// Whether z is kept in bfloat16 whatever the activation, as a model's own layers would have rounded it.
  bool rounds_z;
  Activation activation;
};

/// A layer's result, which has x's leading axes and `columns`, as a matrix.
TensorView token_rows(const TensorView& out, const Argument& x, const Size& columns);
/// The cotangent of a layer's result as a matrix, or zeros.
TensorView cotangent_rows(const Call& call);
/// That of a result, or zeros.
TensorView cotangent_of(const Call& call, std::size_t index);

}  // namespace gemmsmith::recipes
