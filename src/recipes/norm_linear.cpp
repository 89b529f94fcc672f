// A norm and up to three linear layers on its result, as before attention. The first two may be followed by a norm over
// each head, and by a rotation of each head's halves.

#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "recipes/norm.hpp"

namespace gemmsmith::recipes {
namespace {

struct Projection {
  const Argument &weight, &bias;
  /// Null unless its heads are rotated. The weight of its heads' norm may be absent.
  const Argument* head_weight;

  bool has_head_norm() const { return head_weight != nullptr && *head_weight; }
};

struct NormLinearArguments {
  explicit NormLinearArguments(const Call& call)
      : x(call.arguments[0]),
        norm_weight(call.arguments[1]),
        epsilon(call.arguments[2]),
        cos(call.arguments[9]),
        sin(call.arguments[10]),
        head_epsilon(call.arguments[13]) {
    const std::vector<Argument>& all = call.arguments;
    for (std::size_t i = 0; i < 3; ++i) {
      const Argument &weight = all[3 + 2 * i], &bias = all[4 + 2 * i], *head_weight = i < 2 ? &all[11 + i] : nullptr;
      const bool has_head_norm = head_weight != nullptr && *head_weight;
      if (has_head_norm && !cos) fail("{} is given, but needs 'cos' and 'sin'.", head_weight->name);
      if (i > 0 && !weight && !bias && !has_head_norm) continue;
      if (projections.size() != i) fail("{} is given, but the weight before it is not.", weight.name);
      check_weight(weight, bias);
      if (weight.operand().continuation() != nullptr)
        fail<InvalidType>("{} is a concat, but must be one matrix. Pass its parts apart.", weight.name);
      check_features(x, weight);
      projections.push_back({weight, bias, cos || sin ? head_weight : nullptr});
    }
  }

  const Argument &x, &norm_weight, &epsilon, &cos, &sin, &head_epsilon;
  std::vector<Projection> projections;
};

/// The passes over each head of one projection.
class Heads {
 public:
  Heads(const NormLinearArguments& layer, const Projection& projection, std::int64_t width)
      : layer_(layer), tokens_(layer.x.tensor().shape), count_(projection.weight.sizes[0].value / width) {
    if (tokens_.size() != 3 || width % 2 != 0) {
      fail("'x' is {} and 'head_dim' is {}, but a rotation needs (batch, length, features) and an even width.",
           to_string(tokens_), width);
    }
    for (const Argument* table : {&layer.cos, &layer.sin}) {
      const Dims& own = table->tensor().shape;
      if (own != Dims{tokens_[0], tokens_[1], width} && own != Dims{1, tokens_[1], width})
        fail("{} is {}, but must be ({} or 1, {}, {}).", table->name, to_string(own), tokens_[0], tokens_[1], width);
      if (table->is_wanted()) fail("the gradient of {} is wanted, but it has none. Detach it.", table->name);
    }
  }

  /// `tensor`, with `width` values for each head, in the axes of the passes.
  TensorView view(Builder& builder, const TensorView& tensor, std::int64_t width) const {
    return ordered(builder.reshape(tensor, {tokens_[0], tokens_[1], count_, width}));
  }

  Value rotated(Builder& builder, Pass& pass, const Value& x) const {
    const auto [cos, sin] = tables(builder, pass);
    const auto [left, right] = halves(x);
    return x * cos + join_halves(-right, left) * sin;
  }

  /// The transpose of `rotated`.
  Value rotated_back(Builder& builder, Pass& pass, const Value& dy) const {
    const auto [cos, sin] = tables(builder, pass);
    const auto [left, right] = halves(dy * sin);
    return dy * cos + join_halves(right, -left);
  }

 private:
  /// A tile's rows are positions or heads, whichever there are more of.
  TensorView ordered(TensorView tensor) const {
    if (tokens_[1] > count_) {
      std::swap(tensor.shape[1], tensor.shape[2]);
      std::swap(tensor.strides[1], tensor.strides[2]);
    }
    return tensor;
  }

  std::pair<Value, Value> tables(Builder& builder, Pass& pass) const {
    const auto take = [&](std::string_view name, const TensorView& table) {
      return pass.take(name, ordered(builder.reshape(table, {table.shape[0], table.shape[1], 1, table.shape[2]})));
    };
    return {take("cosine", layer_.cos.tensor()), take("sine", layer_.sin.tensor())};
  }

  const NormLinearArguments& layer_;
  Dims tokens_;
  std::int64_t count_;
};

/// Its kept results are x's squares, and then the product and the squares of each projection whose heads have a norm.
class NormLinear final : public Rule {
 public:
  explicit NormLinear(Fields& fields) : fields_(fields), head_dim_(fields.number("head_dim", 1, 1 << 20).value_or(0)) {
    parameters = {{"x"},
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

  void forward(Call& call) const override {
    const NormLinearArguments layer(call);
    Builder& builder = call.builder;
    const TensorView x = stream_rows(builder, layer.x);
    const DType dtype = fields_.product_type(layer.x, layer.projections[0].weight);
    std::vector<TensorView> results;
    results.reserve(layer.projections.size());
    for (const Projection& projection : layer.projections) results.push_back(result_of(call, layer, projection, dtype));
    const Size tokens = count_of(layer.x.sizes, 1);
    const Norm norm(fields_, layer.norm_weight, layer.epsilon, x, call.for_backward(DType::float32, {tokens, 1}));
    const Norm::Folded folded = norm.fold(builder, dtype);

    for (std::size_t i = 0; i < results.size(); ++i) {
      const Projection& projection = layer.projections[i];
      const Size& columns = projection.weight.sizes[0];
      const Dims shape = {tokens.value, columns.value};
      const TensorView z = projection.has_head_norm()          ? call.for_backward(dtype, {tokens, columns})
                           : projection.head_weight != nullptr ? builder.empty(dtype, shape)
                                                               : writable(results[i], shape);
      Pass product;
      const Value value = folded.product(product);
      product.store(projection.bias ? value + product.take("bias", projection.bias.input()) : value, z);
      product.multiply(builder, folded.operand, work::transposed(projection.weight.operand()));
      if (projection.head_weight == nullptr) continue;

      const Heads heads(layer, projection, head_dim_);
      const TensorView by_head = heads.view(builder, z, head_dim_);
      Pass rotation;
      const auto normalized = [&] {
        const TensorView squares = call.for_backward(DType::float32, {tokens, columns.blocks(head_dim_)});
        const Norm own(fields_, *projection.head_weight, layer.head_epsilon, by_head, heads.view(builder, squares, 1));
        own.measure(builder);
        return own.terms(rotation).result();
      };
      rotation.store(
          heads.rotated(builder, rotation, projection.has_head_norm() ? normalized() : rotation.take("z", by_head)),
          heads.view(builder, results[i], head_dim_));
      rotation.map(builder, by_head.shape);
    }
  }

  void backward(Call& call) const override {
    const NormLinearArguments layer(call);
    Builder& builder = call.builder;
    const TensorView x = stream_rows(builder, layer.x);
    const DType dtype = fields_.product_type(layer.x, layer.projections[0].weight);
    const std::size_t count = layer.projections.size();
    const Norm norm(fields_, layer.norm_weight, layer.epsilon, x, call.results[count]);
    const bool wants_d = layer.x.is_wanted() || layer.norm_weight.is_wanted();

    // d, the gradient of the norm's result, is summed over the projections.
    std::vector<gradient::Narrowed> gradients;
    std::optional<TensorView> d, overlap, normalized;
    for (std::size_t i = 0, kept = count + 1; i < count; ++i) {
      const Projection& projection = layer.projections[i];
      const TensorView dz = product_gradient(call, layer, i, kept, dtype);
      if (projection.has_head_norm()) kept += 2;
      if (const auto& target = projection.bias.gradient()) builder.contribute(*target, dz);
      const auto [values, scale] = gradients.emplace_back(gradient::narrowed(builder, dz, dtype));
      if (!wants_d) continue;
      Pass pass;
      const Value total = d ? acc() + pass.take("d", *d) : acc();
      pass.store(total, d.emplace(builder.empty(DType::float32, x.shape)));
      if (i + 1 == count) {
        const Norm::Terms terms = norm.terms(pass);
        norm.store_weight_gradient(builder, pass, terms, total);
        overlap = norm.store_overlap(builder, pass, total * terms.result());
        if (std::ranges::any_of(layer.projections, [](const Projection& p) { return p.weight.is_wanted(); }))
          pass.store(terms.result(), normalized.emplace(builder.empty(dtype, x.shape)));
      }
      pass.run(builder, values, projection.weight.operand(), scale);
    }
    if (const auto& target = layer.x.gradient(); target && d && overlap) {
      Pass pass;
      const Norm::Terms terms = norm.terms(pass);
      pass.store(norm.pull_back(pass, terms, pass.take("d", *d), *overlap, call.cotangents[count]),
                 builder.place_for(*target, x.shape));
      pass.map(builder, x.shape);
    }
    if (!normalized) normalized = norm.result(builder, dtype);
    for (std::size_t i = 0; i < count; ++i) {
      if (const auto& target = layer.projections[i].weight.gradient())
        gradient::multiply(builder, gradients[i].values.transposed(), *normalized, gradients[i].scale, *target);
    }
  }

 private:
  static TensorView writable(const TensorView& out, const Dims& shape) {
    if (const std::optional<TensorView> view = reshaped(out, shape)) return *view;
    fail("'out' is {} with strides {}, but must be viewable as {}. Write to a dense tensor.", to_string(out.shape),
         to_string(out.strides), to_string(shape));
  }

  TensorView result_of(Call& call, const NormLinearArguments& layer, const Projection& projection, DType dtype) const {
    const Size& columns = projection.weight.sizes[0];
    check_type(dtype, "the normalized 'x'", projection.weight);
    if (head_dim_ == 0 && projection.head_weight != nullptr) fail("'cos' and 'sin' need the field 'head_dim'.");
    if (head_dim_ != 0 && columns.value % head_dim_ != 0)
      fail("{} has {} rows, which is no multiple of 'head_dim', {}.", projection.weight.name, columns.value, head_dim_);
    Sizes sizes = with_last(layer.x.sizes, head_dim_ == 0 ? columns : columns.blocks(head_dim_));
    if (head_dim_ != 0) sizes.emplace_back(head_dim_);
    const bool is_promoted = projection.head_weight != nullptr && layer.cos.tensor().dtype != dtype;
    const TensorView out = call.layer_result(is_promoted ? DType::float32 : dtype, sizes);
    if (out.shape != shape_of(sizes))
      fail("'out' is {}, but the result is {}. Pass a tensor of that shape.", to_string(out.shape),
           to_string(shape_of(sizes)));
    return out;
  }

  /// The gradient of projection `index` before its heads' passes, as rows. Its kept results start at `kept`.
  TensorView product_gradient(Call& call, const NormLinearArguments& layer, std::size_t index, std::size_t kept,
                              DType dtype) const {
    Builder& builder = call.builder;
    const Projection& projection = layer.projections[index];
    const Dims shape = {count_of(layer.x.sizes, 1).value, projection.weight.sizes[0].value};
    const TensorView given = cotangent_of(call, index);
    if (projection.head_weight == nullptr) return builder.reshape(given, shape);

    const Heads heads(layer, projection, head_dim_);
    const TensorView dy = heads.view(builder, given, head_dim_);
    const TensorView dz = builder.empty(dtype == DType::float16 ? DType::float32 : dtype, shape);
    Pass last;
    Value value = heads.rotated_back(builder, last, last.take("dy", dy));
    if (projection.has_head_norm()) {
      const Norm norm(fields_, *projection.head_weight, layer.head_epsilon,
                      heads.view(builder, call.results[kept], head_dim_),
                      heads.view(builder, call.results[kept + 1], 1));
      Pass sums;
      const Value d = heads.rotated_back(builder, sums, sums.take("dy", dy));
      const Norm::Terms terms = norm.terms(sums);
      norm.store_weight_gradient(builder, sums, terms, d);
      const TensorView overlap = norm.store_overlap(builder, sums, d * terms.result());
      sums.map(builder, dy.shape);
      const std::optional<TensorView>&of_z = call.cotangents[kept], &of_squares = call.cotangents[kept + 1];
      value = norm.pull_back(last, norm.terms(last), value, overlap,
                             of_squares ? std::optional(heads.view(builder, *of_squares, 1)) : std::nullopt);
      if (of_z) value = value + last.take("dz", heads.view(builder, *of_z, head_dim_));
    }
    last.store(value, heads.view(builder, dz, head_dim_));
    last.map(builder, dy.shape);
    return dz;
  }

  NormFields fields_;
  std::int64_t head_dim_;
};

}  // namespace

RulePointer norm_linear_rule(Fields& fields) { return std::make_unique<NormLinear>(fields); }

}  // namespace gemmsmith::recipes
