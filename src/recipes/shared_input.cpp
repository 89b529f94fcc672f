#include "recipes/shared_input.hpp"

#include <algorithm>
#include <charconv>
#include <ranges>

#include "core/fail.hpp"
#include "core/formats.hpp"

namespace gemmsmith::recipes {
namespace {

constexpr std::array extra_names = {"lora_a", "lora_b", "lora_scale", "keep", "input_scale", "input_zero_point"};

/// Up to this many tokens a product is a read of its weight in either type, so quantizing would only add launches.
constexpr std::int64_t most_unquantized_tokens = 64;

/// One entry of `quantize_inputs`.
std::optional<QuantizeOptions> quantizing_in(std::string_view entry) {
  if (entry.empty()) return std::nullopt;
  std::string_view span = entry;
  const auto has_mark = [&](std::string_view mark) {
    const bool has = span.ends_with(mark);
    if (has) span.remove_suffix(mark.size());
    return has;
  };
  QuantizeOptions options;
  options.symmetric = !has_mark(":zero_point");
  options.power_of_two = has_mark(":power_of_two");
  if (span == "tensor") return options;
  Block& block = options.block.emplace(1, -1);
  const char* end = std::from_chars(span.data(), span.data() + span.size(), block.columns).ptr;
  if (span == "row" || (end == span.data() + span.size() && block.columns > 0 && block.columns % 128 == 0))
    return options;
  fail(
      "'quantize_inputs' has {}, but an entry is empty, or is tensor, row or a multiple of 128, perhaps with "
      ":power_of_two and :zero_point.",
      quoted_text(entry));
}

/// Whether `pass` can quantize a layer's input as it makes it. Any other is better read again in 16 bits.
bool fits_in_pass(const LinearLayer& layer, const Pass& pass) {
  if (layer.input_scale) return !layer.input_zero_point;
  const QuantizeOptions& options = layer.quantizes.value();
  const bool is_product = pass.arguments.a.values().data != nullptr;
  return is_product && options.symmetric && options.block == Block{1, 128};
}

std::vector<Recipe::Parameter>& with_extras(std::vector<Recipe::Parameter>& parameters,
                                            std::initializer_list<std::string_view> names) {
  for (const std::string_view layer : names) {
    for (const char* extra : extra_names) parameters.push_back({fmt::format("{}_{}", layer, extra)});
  }
  return parameters;
}

}  // namespace

Extras::Extras(Fields& fields, std::vector<Recipe::Parameter>& parameters,
               std::initializer_list<std::string_view> names)
    : first_(parameters.size()), fp8_(fields, with_extras(parameters, names)) {
  const std::string text = fields.has("quantize_inputs") ? fields.text("quantize_inputs") : "";
  for (const auto entry : std::views::split(text, ','))
    quantizes_.push_back(quantizing_in({entry.begin(), entry.end()}));
  if (quantizes_.size() > names.size())
    fail("'quantize_inputs' has {} entries, but the recipe has {} layers.", quantizes_.size(), names.size());
  quantizes_.resize(names.size());
}

std::span<Argument> Extras::of(Call& call, std::size_t index) const {
  return std::span(call.arguments).subspan(first_ + index * extra_names.size(), extra_names.size());
}

LinearLayer Extras::layer(Call& call, std::size_t index, const Argument& weight, const Argument& bias) const {
  const std::span<const Argument> own = of(call, index);
  const Argument &scale = own[4], &zero_point = own[5];
  const std::optional<QuantizeOptions>& options = quantizes_[index];
  for (const Argument& extra : own) {
    if (extra && !weight) fail("{} is given, but {} is not.", extra.name, weight.name);
  }
  if (options && (!weight || work::kind_of(weight.operand()) != "quantized" ||
                  has_groups(weight.operand().quantized()->format()))) {
    fail<InvalidType>("'quantize_inputs' has an entry for {}, which must then be a Quantized of fp8 or int8.",
                      weight.name);
  }
  if (scale && (!options || options->block))
    fail("{} is given, so the entry of {} in 'quantize_inputs' must be tensor.", scale.name, weight.name);
  if (static_cast<bool>(zero_point) != (scale && options && !options->symmetric))
    fail("{} is needed with {} and the mark :zero_point, and only then.", zero_point.name, scale.name);
  const auto number = [](const Argument& given) {
    if (given && (element_count(given.tensor().shape) != 1 || given.is_wanted()))
      fail("{} must be a tensor of one element that needs no gradient.", given.name);
    return given ? reshaped(given.tensor(), {}) : std::nullopt;
  };
  return {weight, bias, {own[0], own[1], own[2], own[3]}, options, number(scale), number(zero_point), &fp8_};
}

SharedInput::SharedInput(Builder& builder, std::vector<LinearLayer> layers, const Sizes& sizes, DType dtype,
                         Keeper& keeper, Keeps keeps)
    : builder_(builder), layers_(std::move(layers)), shape_(as_rows(shape_of(sizes))), dtype_(dtype) {
  // Beside float32 a narrow weight would be expanded in each call.
  const bool skips = shape_[0] <= most_unquantized_tokens && size_of(dtype) == 2 && !builder.options.batch_invariant;
  form_of_.resize(layers_.size());
  for (std::size_t i = 0; const LinearLayer& layer : layers_) {
    if ((layer.adapter || layer.quantizes) && !is_plain_float(dtype))
      fail<InvalidType>("the input of {} is {}, so it can be neither adapted nor quantized.", layer.weight.name,
                        to_string(dtype));
    if (layer.adapter || !layer.weight) {
      layer.adapter.check(shape_of(sizes), (layer.weight ? layer.weight.sizes.front() : layer.bias.sizes.back()).value);
      adapters_.emplace_back(Adapter(builder, layer.adapter, dtype, count_of(sizes, 1), keeper), i);
    }
    if (layer.quantizes && !skips) add_form(i, layer.weight.operand().quantized()->format());
    ++i;
  }
  if (std::ranges::all_of(layers_, [](const LinearLayer& layer) { return layer.weight.master.has_value(); }))
    prepare_fp8(keeper, keeps);
}

void SharedInput::prepare_fp8(Keeper& keeper, Keeps keeps) {
  const Fp8& fp8 = *layers_.front().fp8;
  std::vector<TensorView> masters;
  std::int64_t outputs = 0;
  for (const LinearLayer& layer : layers_)
    outputs += masters.emplace_back(layer.weight.master.value().values().transposed()).shape[1];
  const Fp8Weights weights(builder_, fp8, masters, keeper);
  if (!fp8.takes(keeper.call(), shape_[0], outputs, shape_[1])) return;
  fp8_weights_.emplace(weights);
  const bool is_forward = keeper.call().results.empty();
  const bool is_kept = keeps == Keeps::fp8_input && fp8.knows_sizes() && !has_adapters() &&
                       (is_forward ? needs_input() : keeper.has_next(DType::float8_e4m3fn));
  for (LinearLayer& layer : layers_) layer.quantizes = fp8.row_options();
  if (!is_kept) {
    for (std::size_t i = 0; i < layers_.size(); ++i) add_form(i, Format::float8_e4m3fn);
    return;
  }
  const std::vector parts = {TensorView(nullptr, dtype_, shape_)};
  Fp8Copies& input = fp8_input_.emplace(builder_, fp8, Fp8Copies::Kind::activation, parts, Fp8Copies::Rows());
  input.place_rows().place_columns(
      [&](DType dtype, const Dims& shape) { return keeper.next(dtype, Sizes(shape.begin(), shape.end())).tensor; });
}

void SharedInput::add_form(std::size_t index, Format format) {
  const LinearLayer& layer = layers_[index];
  const QuantizeOptions& options = layer.quantizes.value();
  const auto found = std::ranges::find_if(forms_, [&](const Form& form) {
    const LinearLayer& other = layers_[form.layer];
    const auto& [block, power_of_two, symmetric] = other.quantizes.value();
    return !layer.input_scale && !other.input_scale && form.tensor.format() == format && block == options.block &&
           power_of_two == options.power_of_two && symmetric == options.symmetric;
  });
  form_of_[index] = found - forms_.begin();
  if (found != forms_.end()) return;
  const auto found_part = [&](DType dtype) {
    const auto [sizes, kind] = quantized_layout({shape_[0], shape_[1]}, format, options.block, 1);
    return builder_.empty(dtype, shape_of(sizes), kind.is_column_major);
  };
  Quantized tensor{builder_.padded(dtype_of(format), shape_[0], shape_[1]),
                   layer.input_scale ? *layer.input_scale : found_part(DType::float32), options.block,
                   layer.input_zero_point};
  if (!options.symmetric && !layer.input_scale) tensor.zero_point = found_part(DType::int32);
  forms_.push_back({tensor, index});
}

bool SharedInput::quantizes() const {
  return std::ranges::any_of(layers_, [](const LinearLayer& layer) { return layer.quantizes || layer.weight.master; });
}

bool SharedInput::takes_factor() const {
  // Without its factor an input may overflow or vanish in float16.
  return dtype_ != DType::float16 &&
         std::ranges::all_of(forms_, [](const Form& form) { return form.tensor.block.has_value(); });
}

void SharedInput::feed(Pass& pass, const Value& value, const std::function<void()>& run, RowFactor factor) {
  factor_ = std::move(factor);
  bool needs_plain = has_adapters() || std::ranges::any_of(form_of_, [](const auto& place) { return !place; });
  for (const auto& [tensor, index] : forms_) {
    const LinearLayer& layer = layers_[index];
    if (!fits_in_pass(layer, pass)) {
      needs_plain = true;
    } else if (layer.input_scale) {
      const Value scale = pass.take("input_scale", tensor.scales);
      pass.store(quantize(value, tensor.format(), scale), tensor.values);
    } else {
      const std::vector<Value> parts = quantize(value, tensor.format(), layer.quantizes.value());
      pass.store(parts[0], tensor.values), pass.store(parts[1], tensor.scales);
    }
  }
  if (needs_plain) pass.store(value, plain_ = builder_.empty(dtype_, shape_));
  run();
  for (const Form& form : forms_) {
    if (!fits_in_pass(layers_[form.layer], pass)) quantize_plain(form);
  }
}

void SharedInput::feed(const TensorView& x) {
  plain_ = x;
  if (fp8_input_) fp8_input_->fill({x});
  for (const Form& form : forms_) quantize_plain(form);
}

void SharedInput::quantize_plain(const Form& form) {
  const LinearLayer& layer = layers_[form.layer];
  const Scaling scaling = layer.input_scale                      ? Scaling::given
                          : layer.quantizes.value().power_of_two ? Scaling::power_of_two
                                                                 : Scaling::fitted;
  builder_.add({ops::quantizing(plain_, form.tensor, scaling, builder_.options)});
}

Operand SharedInput::operand(std::size_t index) const {
  if (fp8_input_) return fp8_input_->by_rows();
  const std::optional<std::size_t>& place = form_of_[index];
  return place ? Operand(forms_[*place].tensor) : Operand(plain_);
}

std::vector<Operand> SharedInput::weights() {
  if (fp8_weights_) return fp8_weights_->forward();
  std::vector<Operand> all;
  for (const LinearLayer& layer : layers_) {
    if (layer.weight) all.push_back(work::transposed(layer.weight.operand()));
  }
  return all;
}

bool SharedInput::is_one_product() const {
  return !has_adapters() && std::ranges::count(form_of_, form_of_.front()) == std::ssize(form_of_);
}

void SharedInput::for_adapters(const std::function<void(Adapter&, std::size_t)>& strand) {
  builder_.side_by_side(static_cast<int>(adapters_.size()),
                        [&](int i) { strand(adapters_[i].first, adapters_[i].second); });
}

std::vector<Sum> SharedInput::products() {
  builder_.side_by_side(2 * static_cast<int>(adapters_.size()), [&](int i) {
    Adapter& adapter = adapters_[i / 2].first;
    i % 2 == 0 ? adapter.convert_a() : adapter.convert_b();
  });
  std::vector<std::vector<Addend>> small(layers_.size());
  for_adapters([&](Adapter& adapter, std::size_t index) { small[index] = {adapter.forward(plain_, factor_)}; });
  const std::vector<Operand> all = weights();
  std::vector<Sum> sums;
  builder_.side_by_side(static_cast<int>(layers_.size()), [&](int i) {
    std::vector<Addend> large;
    if (layers_[i].weight) large.push_back({operand(i), all[i]});
    Sum& sum = sums.emplace_back(sum_of(builder_, small[i], large, dtype_, false));
    sum.value = scaled(sum.pass, sum.value);
  });
  return sums;
}

Sum SharedInput::pull_to_input(const std::vector<gradient::Narrowed>& dz) {
  std::vector<std::int64_t> starts = {0};
  for (const auto& [adapter, index] : adapters_) starts.push_back(starts.back() + adapter.rank());
  // Without dropout, the terms of several adapters are one product over all their ranks.
  const bool joins = adapters_.size() > 1 &&
                     std::ranges::none_of(layers_, [](const LinearLayer& layer) { return !!layer.adapter.keep; });
  const TensorView lows = builder_.padded(dtype_, shape_[0], starts.back());
  const TensorView factors = builder_.empty(dtype_, {starts.back(), shape_[1]});
  builder_.side_by_side(2 * static_cast<int>(adapters_.size()), [&](int i) {
    Adapter& adapter = adapters_[i / 2].first;
    const TensorView place = sliced(factors, 0, starts[i / 2], adapter.rank());
    i % 2 == 0 ? adapter.convert_a(joins ? std::optional(place) : std::nullopt) : adapter.convert_b();
  });
  std::vector<Addend> small, large;
  for_adapters([&](Adapter& adapter, std::size_t index) {
    small.push_back(adapter.backward(dz[index], sliced(lows, 1, starts[small.size()], adapter.rank())));
  });
  if (joins) small = {{lows, factors}};
  if (is_in_fp8()) large = {fp8_input_gradient(dz)};
  for (std::size_t i = 0; i < layers_.size() && !is_in_fp8(); ++i) {
    if (layers_[i].weight) large.push_back({dz[i].values, layers_[i].weight.operand(), dz[i].scale});
  }
  return sum_of(builder_, small, large, gradient_type(dtype_), true);
}

Addend SharedInput::fp8_input_gradient(const std::vector<gradient::Narrowed>& dz) {
  const bool share_scale =
      std::ranges::all_of(dz, [&](const auto& own) { return is_same_scale(own.scale, dz.front().scale); });
  std::vector<TensorView> parts;
  for (const auto& [values, scale] : dz) {
    const bool is_scaled = scale && !share_scale;
    parts.push_back(is_scaled ? builder_.empty(DType::float32, values.shape) : values);
    if (is_scaled) builder_.map("x * scale", {values, *scale}, parts.back());
  }
  if (share_scale) fp8_dz_scale_ = dz.front().scale;
  Fp8Copies& copies =
      fp8_dz_.emplace(builder_, *layers_.front().fp8, Fp8Copies::Kind::gradient, parts, Fp8Copies::Rows());
  if (std::ranges::any_of(layers_, [](const LinearLayer& layer) { return layer.weight.is_wanted(); }))
    copies.place_columns();
  return {copies.place_rows().fill().by_rows(), fp8_weights_.value().backward(), fp8_dz_scale_};
}

std::vector<TensorView> SharedInput::kept_overlaps() const {
  std::vector<TensorView> overlaps;
  for (const auto& [adapter, index] : adapters_) {
    const auto& [low, cotangent] = adapter.kept().value();
    if (!cotangent) continue;
    Pass pass;
    const Value own = pass.take("low", low);
    pass.store(sum(own * pass.take("cotangent", *cotangent), {.axis = {-1}, .keepdims = true}),
               overlaps.emplace_back(builder_.empty(DType::float32, {shape_[0], 1})));
    pass.map(builder_, low.shape);
  }
  return overlaps;
}

bool SharedInput::needs_input() const {
  return std::ranges::any_of(
      layers_, [](const LinearLayer& layer) { return layer.weight.is_wanted() || layer.adapter.a.is_wanted(); });
}

void SharedInput::pull_to_weights(const std::vector<gradient::Narrowed>& dz, const TensorView& x) {
  for_adapters([&](Adapter& adapter, std::size_t /*index*/) { adapter.pull_to_a(x); });
  for_adapters([&](Adapter& adapter, std::size_t index) { adapter.pull_to_b(dz[index]); });
  if (is_in_fp8() && !fp8_input_)
    fp8_input_.emplace(builder_, *layers_.front().fp8, Fp8Copies::Kind::activation, std::vector{x}, Fp8Copies::Rows())
        .place_columns()
        .fill();
  const auto of_weight = [&](int i) {
    const std::optional<TensorView>& target = layers_[i].weight.gradient();
    if (!target) return;
    if (!fp8_dz_) return gradient::multiply(builder_, dz[i].values.transposed(), x, dz[i].scale, *target);
    gradient::multiply(builder_, fp8_dz_->by_columns(i), work::transposed(fp8_input_.value().by_columns(0)),
                       fp8_dz_scale_, *target);
  };
  // The weights of K and V have too few tiles to fill a GPU, where those of a gate and an up have many.
  if (layers_.size() == 3) return builder_.side_by_side(3, of_weight);
  for (int i = 0; i < std::ssize(layers_); ++i) of_weight(i);
}

}  // namespace gemmsmith::recipes
