// A norm and up to three linear layers on its result, as before attention. The first two projections may be followed by
// a norm of their heads, and by a rotation of each head's halves.

#include <bit>

#include "core/fail.hpp"
#include "recipes/norm.hpp"
#include "recipes/rotation.hpp"

namespace gemmsmith::recipes {
namespace {

/// Up to this many tokens, a product for each head reads its operands no more often than one for all heads does.
constexpr std::int64_t most_tokens_by_heads = 256;

struct NormLinearFields {
  explicit NormLinearFields(Fields& fields)
      : norm(fields),
        head_dim(fields.number("head_dim", 1, 1 << 20).value_or(0)),
        kv_heads(fields.number("kv_heads", 1, 1 << 20).value_or(0)),
        has_half_tables(flag_in(fields, "half_tables")),
        returns_x(flag_in(fields, "returns_x")),
        has_writable_results(flag_in(fields, "writable_results")) {}

  NormFields norm;
  std::int64_t head_dim, kv_heads;
  bool has_half_tables, returns_x, has_writable_results;
};

/// The places of the arguments, as `own_parameters` lists them.
namespace place {
constexpr std::size_t x = 0, norm_weight = 1, epsilon = 2, cos = 9, sin = 10, head_epsilon = 13;
constexpr std::size_t weight(std::size_t layer) { return 3 + 2 * layer; }
constexpr std::size_t bias(std::size_t layer) { return weight(layer) + 1; }
constexpr std::size_t head_weight(std::size_t projection) { return 11 + projection; }
}  // namespace place

/// One result: Q, K or V.
struct Projection {
  /// Its layer, and where it starts among that layer's columns.
  std::size_t layer;
  std::int64_t first;
  Size columns;
  bool is_rotated = false;
  /// Null unless its heads have a norm. It then keeps the layer's result, and that norm's squares.
  const Argument* head_weight = nullptr;
  Kept z = {}, squares = {};
  TensorView result = {};
};

/// The columns of each head of a projection that one pass takes: those that are rotated, or the others.
struct HeadPiece {
  std::size_t projection;
  std::int64_t first, width;
  bool is_rotated;
};

/// A call, checked, with what both passes need. Its kept results are x's squares, those of the projections, and those
/// of the adapters.
class Projections {
 public:
  Projections(Call& call, const NormLinearFields& fields, const Extras& extras)
      : call_(call),
        builder_(call.builder),
        fields_(fields),
        x_(call.arguments[place::x]),
        cos_(call.arguments[place::cos]),
        sin_(call.arguments[place::sin]),
        rows_(stream_rows(builder_, x_)),
        dtype_(fields.norm.product_type(x_, call.arguments[place::weight(0)])),
        tokens_(count_of(x_.sizes, 1)) {
    std::vector<LinearLayer> layers = layers_in(extras);
    find_projections(layers);
    if (cos_ || sin_) find_pieces();
    for (std::size_t i = 0; i < projections_.size(); ++i)
      projections_[i].result = call.results.empty() ? add_result(projections_[i]) : call.results[i];
    if (fields.returns_x && call.results.empty()) same_x_ = call.result("'out'", rows_.dtype, x_.sizes, {false, true});

    Keeper keeper(call, projections_.size() + (fields.returns_x ? 1 : 0));
    if (const Argument& weight = call.arguments[place::norm_weight]) {
      squares_ = keeper.next(DType::float32, {tokens_, 1});
      norm_.emplace(fields.norm, weight, call.arguments[place::epsilon], rows_, squares_.tensor);
    } else if (fields.returns_x) {
      fail("'returns_x' is set, but there is no 'norm_weight'.");
    }
    for (Projection& own : projections_) {
      if (own.head_weight == nullptr) continue;
      own.z = keeper.next(dtype_, {tokens_, own.columns});
      own.squares = keeper.next(DType::float32, {tokens_, spans_heads(own) ? 1 : own.columns.blocks(fields.head_dim)});
    }
    input_.emplace(builder_, std::move(layers), x_.sizes, dtype_, keeper);
  }

  void forward() {
    SharedInput& input = input_.value();
    if (norm_) {
      Pass pass;
      const Value x = pass.take("x", rows_);
      if (same_x_) pass.store(x, token_rows(*same_x_, x_, x_.sizes.back()));
      norm_->fold(builder_, input, pass, x, [&] { pass.map(builder_, rows_.shape); });
    } else {
      input.feed(plain_input());
    }
    if (rotate_in_products()) return;

    std::vector<Sum> sums = input.products();
    std::vector<TensorView> z;
    builder_.side_by_side(static_cast<int>(sums.size()), [&](int i) {
      const Projection& own = projections_[i];
      const LinearLayer& layer = input.layers()[i];
      const Dims shape = {tokens_.value, layer.weight.sizes[0].value};
      z.push_back(own.head_weight != nullptr ? own.z.tensor
                  : own.is_rotated           ? builder_.empty(dtype_, shape)
                                             : writable(own.result, shape));
      sums[i].add_bias(layer.bias);
      sums[i].pass.store(sums[i].value, z.back());
      sums[i].run(builder_);
    });
    builder_.side_by_side(static_cast<int>(pieces_.size()), [&](int i) {
      const Projection& own = projections_[pieces_[i].projection];
      if (projections_[own.layer].is_rotated) finish(pieces_[i], sliced(z[own.layer], 1, own.first, own.columns.value));
    });
  }

  void backward() {
    SharedInput& input = input_.value();
    std::vector<TensorView> overlaps;
    const std::vector<gradient::Narrowed> dz = pieces_.empty() ? given_gradients() : pull_to_products(overlaps);
    Sum d = input.pull_to_input(dz);
    const std::optional<TensorView>& target = x_.gradient();
    const std::optional<TensorView> dx =
        target ? std::optional(builder_.place_for(*target, rows_.shape)) : std::nullopt;
    if (!norm_) {
      if (dx) d.pass.store(d.value, *dx);
      d.run(builder_);
      return input.pull_to_weights(dz, plain_input());
    }
    Tensors others;
    if (const auto& own = fields_.returns_x ? call_.cotangents[projections_.size()] : std::nullopt)
      others.emplace_back(builder_.reshape(*own, rows_.shape));
    input.pull_to_weights(dz, norm_->pull_through(builder_, input, d, {overlaps, squares_.cotangent, others, dx}));
  }

 private:
  std::vector<LinearLayer> layers_in(const Extras& extras) const {
    std::vector<LinearLayer> layers;
    for (std::size_t i = 0; i < 3; ++i) {
      const Argument &weight = call_.arguments[place::weight(i)], &bias = call_.arguments[place::bias(i)];
      extras.fp8().adopt(call_, place::weight(i), dtype_);
      const LinearLayer layer = extras.layer(call_, i, weight, bias);
      if (i > 0 && !weight && !bias) continue;
      if (layers.size() != i) fail("{} is given, but the weight before it is not.", weight.name);
      check_layer(x_, dtype_, "the normalized 'x'", weight, bias);
      if (fields_.head_dim != 0 && weight.sizes[0].value % fields_.head_dim != 0)
        fail("{} has {} rows, which is no multiple of 'head_dim', {}.", weight.name, weight.sizes[0].value,
             fields_.head_dim);
      layers.push_back(layer);
    }
    return layers;
  }

  void find_projections(const std::vector<LinearLayer>& layers) {
    if ((cos_ || sin_) && fields_.head_dim == 0) fail("'cos' and 'sin' need the field 'head_dim'.");
    for (std::size_t i = 0; i < layers.size(); ++i) projections_.push_back({i, 0, layers[i].weight.sizes[0]});
    if (const std::int64_t keys = fields_.kv_heads * fields_.head_dim; fields_.kv_heads != 0) {
      const Size queries = projections_[0].columns + -2 * keys;
      if (layers.size() != 1 || !cos_ || queries.value <= 0)
        fail("'kv_heads' needs 'cos' and 'sin', and one weight that has the heads of Q, K and V.");
      projections_ = {{0, 0, queries}, {0, queries.value, keys}, {0, queries.value + keys, keys}};
    }
    for (std::size_t i = 0; i < 2; ++i) {
      const Argument& weight = call_.arguments[place::head_weight(i)];
      if (weight && (!cos_ || i >= layers.size() || fields_.kv_heads != 0))
        fail("{} is given, but needs 'cos' and 'sin', and a projection with a weight of its own.", weight.name);
      if (weight) projections_[i].head_weight = &weight;
      if (i < projections_.size()) projections_[i].is_rotated = cos_ || sin_;
    }
  }

  void find_pieces() {
    const Dims &tokens = x_.tensor().shape, &table = cos_.tensor().shape;
    if (tokens.size() != 3) fail("'x' is {}, but a rotation needs (batch, length, features).", to_string(tokens));
    const std::int64_t whole = fields_.head_dim,
                       width = table.empty() ? 0 : table[-1] * (fields_.has_half_tables ? 2 : 1);
    for (const Argument* each : {&cos_, &sin_}) {
      const Dims& own = each->tensor().shape;
      const bool fits = own.size() == 3 && (own[0] == tokens[0] || own[0] == 1) && own[1] == tokens[1];
      if (!fits || own[2] != table[-1] || width == 0 || width > whole || width % 2 != 0) {
        fail("{} is {}, but must be ({} or 1, {}, width), for an even part of a head of {}.", each->name,
             to_string(own), tokens[0], tokens[1], whole);
      }
      if (each->is_wanted()) fail("the gradient of {} is wanted, but it has none. Detach it.", each->name);
    }
    for (std::size_t i = 0; i < projections_.size(); ++i) {
      const Projection& own = projections_[i];
      const std::int64_t turned = own.is_rotated ? width : 0;
      if (own.head_weight != nullptr && turned != whole)
        fail("{} is given, but then the tables must cover a whole head.", own.head_weight->name);
      if (turned != 0) pieces_.push_back({i, 0, turned, true});
      if (turned != whole) pieces_.push_back({i, turned, whole - turned, false});
    }
  }

  TensorView add_result(const Projection& projection) {
    const std::int64_t width = fields_.head_dim;
    Sizes sizes = with_last(x_.sizes, width == 0 ? projection.columns : projection.columns.blocks(width));
    if (width != 0) sizes.emplace_back(width);
    const bool is_promoted = projection.is_rotated && cos_.tensor().dtype != dtype_;
    const TensorView out = call_.layer_result(is_promoted ? DType::float32 : dtype_, sizes);
    if (out.shape != shape_of(sizes))
      fail("'out' is {}, but the result is {}. Pass a tensor of that shape.", to_string(out.shape),
           to_string(shape_of(sizes)));
    return out;
  }

  static TensorView writable(const TensorView& out, const Dims& shape) {
    if (const std::optional<TensorView> view = reshaped(out, shape)) return *view;
    fail("'out' is {} with strides {}, but must be viewable as {}. Write to a dense tensor.", to_string(out.shape),
         to_string(out.strides), to_string(shape));
  }

  TensorView plain_input() { return gradient::widened(builder_, rows_, dtype_).values(); }
  const Argument& bias_of(const Projection& own) const { return input_.value().layers()[own.layer].bias; }
  HeadAxes axes_of(const Projection& own) const { return {x_.tensor().shape, own.columns.value / fields_.head_dim}; }

  /// Whether its norm is one over all heads together.
  bool spans_heads(const Projection& own) const {
    return own.columns.value != fields_.head_dim && own.head_weight->tensor().shape == Dims{own.columns.value};
  }

  /// Of a tensor with a value for each of the projection's columns and tokens.
  TensorView piece_of(const HeadPiece& piece, const TensorView& tensor) {
    const TensorView heads = axes_of(projections_[piece.projection]).by_head(builder_, tensor, fields_.head_dim);
    return sliced(heads, -1, piece.first, piece.width);
  }

  Rotation rotation_of(const Projection& own) const {
    return {axes_of(own).by_position(cos_.tensor()), axes_of(own).by_position(sin_.tensor()), fields_.has_half_tables};
  }

  TensorView squares_view(const Projection& own, const TensorView& squares) {
    return spans_heads(own) ? axes_of(own).by_token(builder_, squares) : axes_of(own).by_head(builder_, squares, 1);
  }

  Norm head_norm(const Projection& own) {
    return {fields_.norm,
            *own.head_weight,
            call_.arguments[place::head_epsilon],
            axes_of(own).by_head(builder_, own.z.tensor, fields_.head_dim),
            squares_view(own, own.squares.tensor),
            spans_heads(own) ? std::optional(axes_of(own).axis()) : std::nullopt};
  }

  /// With few tokens each head is a product of a batch, whose epilogue rotates it. Returns whether that could be done.
  bool rotate_in_products() {
    const SharedInput& input = input_.value();
    // Other heads leave tiles partly empty: with 96 features Phi-3's product took 31 µs, and 22 without the rotation.
    if (!std::has_single_bit(static_cast<std::uint64_t>(fields_.head_dim))) return false;
    // Another view of a weight may be summed in another order.
    if (pieces_.size() != projections_.size() || tokens_.value > most_tokens_by_heads || input.has_adapters() ||
        input.is_in_fp8() || builder_.options.batch_invariant)
      return false;
    const auto by_token = [&](const TensorView& table) {
      return reshaped(expanded(table, shape_of(with_last(x_.sizes, table.shape[2]))), {tokens_.value, table.shape[2]});
    };
    const std::optional<TensorView> cos = by_token(cos_.tensor()), sin = by_token(sin_.tensor());
    if (!cos || !sin) return false;
    const std::int64_t width = fields_.head_dim;
    std::vector<std::pair<TensorView, TensorView>> products;
    for (const Projection& own : projections_) {
      const Operand& whole = input.layers()[own.layer].weight.operand();
      const std::int64_t heads = own.columns.value / width;
      // The kernel for narrow weights takes longer over this epilogue than a pass does.
      if (!work::is_plain(whole) || size_of(whole.values().dtype) == 1 || own.head_weight != nullptr || heads == 0)
        return false;
      const TensorView rows = sliced(whole.values(), 0, own.first, own.columns.value);
      const std::optional<TensorView> out = reshaped(own.result, {tokens_.value, heads, width});
      if (!out) return false;
      products.emplace_back(reshaped(rows, {heads, width, rows.shape[1]}).value().transposed(),
                            permuted(*out, {1, 0, 2}));
    }
    builder_.side_by_side(static_cast<int>(products.size()), [&](int i) {
      const Projection& own = projections_[i];
      const auto& [weight, out] = products[i];
      Pass pass;
      Value value = input.scaled(pass, acc());
      if (const Argument& bias = bias_of(own)) {
        const TensorView part = sliced(bias.tensor(), 0, own.first, own.columns.value);
        value = value + pass.take("bias", builder_.reshape(part, {out.shape[0], 1, width}));
      }
      pass.store(own.is_rotated ? Rotation{*cos, *sin, fields_.has_half_tables}.apply(pass, value) : value, out);
      pass.multiply(builder_, input.operand(own.layer), weight);
    });
    return true;
  }

  /// From `z`, the projection's columns of its layer's result.
  void finish(const HeadPiece& piece, const TensorView& z) {
    const Projection& own = projections_[piece.projection];
    const TensorView out = piece_of(piece, own.result);
    Pass pass;
    const Value x =
        own.head_weight != nullptr ? head_norm(own).measured_terms(pass).result() : pass.take("z", piece_of(piece, z));
    pass.store(piece.is_rotated ? rotation_of(own).apply(pass, x) : x, out);
    pass.map(builder_, out.shape);
  }

  /// The gradient of each layer's result, where nothing follows those.
  std::vector<gradient::Narrowed> given_gradients() {
    std::vector<gradient::Narrowed> gradients;
    for (std::size_t i = 0; const Projection& own : projections_) {
      const TensorView dz = builder_.reshape(cotangent_of(call_, i++), {tokens_.value, own.columns.value});
      if (const auto& target = bias_of(own).gradient()) builder_.contribute(*target, dz);
      gradients.push_back(gradient::narrowed(builder_, dz, dtype_));
    }
    return gradients;
  }

  /// The same through the heads' passes, as neighbouring columns of one matrix. Those passes also find the `overlaps`,
  /// unless a quantized input would make them inexact, or wider results would have to be saved for them.
  std::vector<gradient::Narrowed> pull_to_products(std::vector<TensorView>& overlaps) {
    const bool finds_overlaps =
        norm_ && x_.is_wanted() && !fields_.has_writable_results && !call_.is_differentiated &&
        !input_.value().quantizes() &&
        std::ranges::all_of(projections_, [&](const auto& own) { return own.result.dtype == dtype_; });
    std::vector<std::int64_t> starts = {0};
    std::vector<TensorView> given;
    for (const Projection& own : projections_) {
      starts.push_back(starts.back() + own.columns.value);
      given.push_back(cotangent_of(call_, given.size()));
    }
    const TensorView whole = builder_.empty(gradient_type(dtype_), {tokens_.value, starts.back()});
    // A norm's pass takes many registers, which would leave the others in its launch too few threads.
    for (const bool has_norm : {true, false}) {
      builder_.side_by_side(static_cast<int>(pieces_.size()), [&](int i) {
        const std::size_t index = pieces_[i].projection;
        if ((projections_[index].head_weight != nullptr) != has_norm) return;
        if (finds_overlaps) overlaps.push_back(builder_.empty(DType::float32, {tokens_.value, 1}));
        pull_back(pieces_[i], given[index], sliced(whole, 1, starts[index], projections_[index].columns.value),
                  finds_overlaps ? std::optional(overlaps.back()) : std::nullopt);
      });
    }

    const std::vector<LinearLayer>& layers = input_.value().layers();
    const auto of_layer = [&](const TensorView& all, std::size_t i) {
      return sliced(all, 1, starts[i], layers[i].weight.sizes[0].value);
    };
    builder_.side_by_side(static_cast<int>(layers.size()), [&](int i) {
      if (const auto& target = layers[i].bias.gradient()) builder_.contribute(*target, of_layer(whole, i));
    });
    const auto [values, scale] = gradient::narrowed(builder_, whole, dtype_);
    std::vector<gradient::Narrowed> gradients(layers.size());
    for (std::size_t i = 0; i < layers.size(); ++i) gradients[i] = {of_layer(values, i), scale};
    return gradients;
  }

  /// Writes a piece of `dz` and the gradient of its norm's weight, and perhaps its Σ (z − bias)·dz for each token.
  void pull_back(const HeadPiece& piece, const TensorView& given, const TensorView& dz,
                 const std::optional<TensorView>& overlap) {
    const Projection& own = projections_[piece.projection];
    const HeadAxes axes = axes_of(own);
    Pass pass;
    const Value dy = pass.take("dy", piece_of(piece, given));
    Value value = piece.is_rotated ? rotation_of(own).apply_back(pass, dy) : dy;
    std::optional<Value> z;
    if (own.head_weight != nullptr) {
      const Norm norm = head_norm(own);
      const Norm::Terms terms = norm.terms(pass);
      const std::optional<TensorView>& of_squares = own.squares.cotangent;
      norm.store_weight_gradient(builder_, pass, terms, value);
      value = norm.pull_back(pass, terms, value, norm.found_overlap(builder_, pass, terms, value),
                             of_squares ? std::optional(squares_view(own, *of_squares)) : std::nullopt);
      if (own.z.cotangent) value = value + pass.take("dz", piece_of(piece, *own.z.cotangent));
      z = terms.x;
    }
    const TensorView out = piece_of(piece, dz);
    pass.store(value, out);
    if (overlap) {
      // A rotation is linear, so z·dz has the sum of y·dy, and attention has saved y in any case.
      Value products = z ? *z * value : pass.take("y", piece_of(piece, own.result)) * dy;
      if (const Argument& bias = bias_of(own)) {
        const TensorView part =
            axes.by_feature(builder_, sliced(bias.tensor(), 0, own.first, own.columns.value), fields_.head_dim);
        products = products - pass.take("bias", sliced(part, -1, piece.first, piece.width)) * value;
      }
      pass.store(sum(products, {.axis = {axes.axis(), -1}, .keepdims = true}), axes.by_token(builder_, *overlap));
    }
    pass.map(builder_, out.shape);
  }

  Call& call_;
  Builder& builder_;
  const NormLinearFields& fields_;
  const Argument &x_, &cos_, &sin_;
  TensorView rows_;
  DType dtype_;
  Size tokens_;
  std::vector<Projection> projections_;
  /// Empty unless there are tables.
  std::vector<HeadPiece> pieces_;
  std::optional<TensorView> same_x_;
  Kept squares_;
  std::optional<Norm> norm_;
  std::optional<SharedInput> input_;
};

class NormLinear final : public Rule {
 public:
  explicit NormLinear(Fields& fields)
      : fields_(fields), extras_(fields, parameters = own_parameters(), {"q", "k", "v"}) {}

  void forward(Call& call) const override { Projections(call, fields_, extras_).forward(); }
  void backward(Call& call) const override {
    drop_unreached(call);
    Projections(call, fields_, extras_).backward();
  }

 private:
  /// What only leads to results that have no cotangent gets no gradient, which to an optimizer is not one of zeros.
  void drop_unreached(Call& call) const {
    std::vector<Argument>& all = call.arguments;
    const std::size_t count =
        fields_.kv_heads != 0 ? 3 : 1 + (all[place::weight(1)] ? 1 : 0) + (all[place::weight(2)] ? 1 : 0);
    const auto has_any = [&](std::size_t first, std::size_t end) {
      return std::ranges::any_of(std::span(call.cotangents).subspan(first, end - first), std::identity(),
                                 &std::optional<TensorView>::has_value);
    };
    if (has_any(count + (fields_.returns_x ? 1 : 0), call.cotangents.size())) return;
    const auto drop = [](Argument& argument) { std::ranges::fill(argument.gradients, std::nullopt); };
    if (!has_any(0, count)) drop(all[place::norm_weight]);
    for (std::size_t i = 0; i < count; ++i) {
      if (fields_.kv_heads != 0 ? has_any(0, count) : has_any(i, i + 1)) continue;
      drop(all[place::weight(i)]), drop(all[place::bias(i)]);
      if (i < 2) drop(all[place::head_weight(i)]);
      std::ranges::for_each(extras_.of(call, i), drop);
    }
  }

  static std::vector<Recipe::Parameter> own_parameters() {
    return {{"x"},
            {"norm_weight"},
            {"epsilon"},
            {"q_weight", true},
            {"q_bias"},
            {"k_weight", true},
            {"k_bias"},
            {"v_weight", true},
            {"v_bias"},
            {"cos"},
            {"sin"},
            {"q_norm_weight"},
            {"k_norm_weight"},
            {"head_epsilon"}};
  }

  NormLinearFields fields_;
  Extras extras_;
};

}  // namespace

RulePointer norm_linear_rule(Fields& fields) { return std::make_unique<NormLinear>(fields); }

}  // namespace gemmsmith::recipes
