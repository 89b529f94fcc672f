#pragma once

// The linear layers of a recipe that read one input. Each may have an adapter, and may quantize that input, or all
// may train in fp8.

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gemmsmith/quantize.hpp"
#include "recipes/adapter.hpp"
#include "recipes/fp8.hpp"

namespace gemmsmith::recipes {

struct LinearLayer {
  const Argument &weight, &bias;
  AdapterArguments adapter;
  /// Set if it quantizes its input, which is to its weight's format.
  std::optional<QuantizeOptions> quantizes = {};
  /// With these, no scale is found.
  std::optional<TensorView> input_scale = {}, input_zero_point = {};
  const Fp8* fp8 = nullptr;
};

/// What a recipe's layers may have besides a weight and a bias: its last parameters, `quantize_inputs` and `Fp8`.
class Extras {
 public:
  /// `names` are those of the layers. It adds to `parameters`.
  Extras(Fields& fields, std::vector<Recipe::Parameter>& parameters, std::initializer_list<std::string_view> names);

  /// That with the name at `index`.
  LinearLayer layer(Call& call, std::size_t index, const Argument& weight, const Argument& bias) const;
  /// Its extra arguments.
  std::span<Argument> of(Call& call, std::size_t index) const;

  const Fp8& fp8() const { return fp8_; }

 private:
  std::size_t first_;
  std::vector<std::optional<QuantizeOptions>> quantizes_;
  Fp8 fp8_;
};

class SharedInput {
 public:
  /// An input that nothing else saves or recomputes is better kept in fp8, if its layers multiply in that.
  enum class Keeps : std::uint8_t { adapters, fp8_input };

  /// `sizes` are those of the input, and `dtype` is the type in which it meets the weights.
  SharedInput(Builder& builder, std::vector<LinearLayer> layers, const Sizes& sizes, DType dtype, Keeper& keeper,
              Keeps keeps = Keeps::adapters);

  const std::vector<LinearLayer>& layers() const { return layers_; }
  DType dtype() const { return dtype_; }
  bool has_adapters() const { return !adapters_.empty(); }
  /// Whether any layer does at some number of tokens.
  bool quantizes() const;
  bool is_in_fp8() const { return fp8_weights_.has_value(); }

  /// Whether a scale for each row can be left to the products.
  bool takes_factor() const;
  /// The input is `value` times `factor`. It has `pass` store what the layers read, and `run` run that.
  void feed(Pass& pass, const Value& value, const std::function<void()>& run, RowFactor factor = {});
  /// An input that is in memory.
  void feed(const TensorView& x);
  /// What a layer's weight is multiplied by.
  Operand operand(std::size_t index) const;
  /// The B of each layer that has a weight. In fp8 this adds the jobs that make them.
  std::vector<Operand> weights();
  /// Whether all layers can be parts of one product.
  bool is_one_product() const;
  /// The real result of such a product, or of one with `operand`, given its accumulator.
  Value scaled(Pass& pass, const Value& value) const { return factor_ ? value * factor_(pass) : value; }
  /// Each layer's result without its bias.
  std::vector<Sum> products();

  /// The input's gradient, given that of each layer's result.
  Sum pull_to_input(const std::vector<gradient::Narrowed>& dz);
  /// What the adapters' kept results add to `Norm::store_overlap`. Only a second derivative has any.
  std::vector<TensorView> kept_overlaps() const;
  /// Whether `pull_to_weights` reads the input.
  bool needs_input() const;
  /// The gradients of the weights and the adapters. It follows `pull_to_input`.
  void pull_to_weights(const std::vector<gradient::Narrowed>& dz, const TensorView& x);

 private:
  /// An 8-bit form of the input.
  struct Form {
    Quantized tensor;
    /// The first that reads it.
    std::size_t layer;
  };

  void add_form(std::size_t index, Format format);
  void prepare_fp8(Keeper& keeper, Keeps keeps);
  Addend fp8_input_gradient(const std::vector<gradient::Narrowed>& dz);
  void quantize_plain(const Form& form);
  void for_adapters(const std::function<void(Adapter&, std::size_t)>& strand);

  Builder& builder_;
  std::vector<LinearLayer> layers_;
  Dims shape_;
  DType dtype_;
  /// With the index of its layer.
  std::vector<std::pair<Adapter, std::size_t>> adapters_ = {};
  std::vector<Form> forms_ = {};
  /// For each layer, its place among those.
  std::vector<std::optional<std::size_t>> form_of_ = {};
  TensorView plain_ = {};
  RowFactor factor_ = {};
  std::optional<Fp8Weights> fp8_weights_ = {};
  /// The input if it is kept, and the gradients of the layers' results.
  std::optional<Fp8Copies> fp8_input_ = {}, fp8_dz_ = {};
  /// What the latter are to be multiplied by.
  std::optional<TensorView> fp8_dz_scale_ = {};
};

}  // namespace gemmsmith::recipes
