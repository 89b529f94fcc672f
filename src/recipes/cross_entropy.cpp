// A linear layer and the cross-entropy of its logits, which exist for only one chunk of tokens at a time.
//
// A token's gradient is known, but for the factor that its cotangent is, as soon as its logits are. So the forward pass
// finds the gradients while it has the chunk, and the backward pass only scales them: three products in all. That fails
// where tokens have cotangents of their own and a gradient sums over tokens. There a batch of one chunk keeps its
// logits, and a longer one finds them again in the backward pass.

#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "gradient/multiply.hpp"
#include "gradient/tape.hpp"
#include "recipes/loss.hpp"

namespace gemmsmith::recipes {
namespace {

enum class LossReduction : std::uint8_t { mean, sum, none };

/// A chunk has enough tokens to fill a GPU in each product, or more if their logits stay within these bytes.
constexpr std::int64_t least_chunk_tokens = 4096, small_chunk_bytes = std::int64_t{1} << 28;
/// Each has jobs and temporaries of its own, so beyond this number they grow.
constexpr std::int64_t most_chunks = 256;
/// From this many logits on, a pass over them costs more than the few small jobs of `find_odds`.
constexpr std::int64_t many_logits = std::int64_t{1} << 24;
/// What 1 becomes in a float16 gradient of the logits, so that small probabilities do not vanish.
constexpr double float16_unit = 16384;

struct LossOptions {
  explicit LossOptions(Fields& fields)
      : reduction(static_cast<LossReduction>(choice_in(fields, "reduction", {"mean", "sum", "none"}))),
        ignore_index(fields.number("ignore_index", INT32_MIN, INT32_MAX).value_or(-100)),
        smoothing(real_in(fields, "label_smoothing").value_or(0)),
        softcap(real_in(fields, "softcap")),
        chunk_tokens(fields.number("chunk_tokens", 1, INT32_MAX)),
        has_dynamic_sizes(flag_in(fields, "dynamic_sizes")) {
    if (!(smoothing >= 0 && smoothing <= 1)) fail("'label_smoothing' is {}, but must be from 0 to 1.", smoothing);
    if (softcap && !(*softcap >= std::numeric_limits<float>::min() && *softcap <= std::numeric_limits<float>::max()))
      fail("'softcap' is {}, but must be positive and finite. Leave it out for no cap.", *softcap);
  }

  /// For `x` as a matrix. `needs_partial` says that several chunks would need float32 memory for the weight's gradient.
  std::int64_t chunk_length(const Dims& x, DType dtype, std::int64_t classes, bool needs_partial) const {
    const std::int64_t tokens = x[0], least = ceil_div(tokens, most_chunks), bytes = size_of(dtype);
    if (chunk_tokens) return std::max<std::int64_t>(*chunk_tokens, least);
    const std::int64_t most = std::max(least_chunk_tokens, small_chunk_bytes / (bytes * classes) / 128 * 128);
    if (tokens <= most + (needs_partial ? x[1] * size_of(DType::float32) / bytes : 0))
      return std::max<std::int64_t>(tokens, 1);
    return round_up(std::max(ceil_div(tokens, ceil_div(tokens, most)), least), 128);
  }

  LossReduction reduction;
  int ignore_index;
  double smoothing;
  std::optional<double> softcap;
  std::optional<int> chunk_tokens;
  /// Whether the extents of the results must hold for other sizes, which rules out keeping logits only where they fit.
  bool has_dynamic_sizes;
};

/// The gradients that a pass over the chunks finds. Those of `x` and `bias` are plain memory, and x's is a matrix.
struct HeadGradients {
  std::optional<TensorView> x = {}, weight = {}, bias = {};
  /// The gradient of the logits is multiplied by these: a value for each token before it is rounded, and one after.
  std::optional<TensorView> by_token = {}, scale = {};
};

void check_head(const Argument& x, const Argument& weight, const Argument& target, const Argument& bias) {
  const DType dtype = x.tensor().dtype;
  if (dtype != DType::bfloat16 && dtype != DType::float16 && dtype != DType::float32)
    fail<InvalidType>("'x' is {}, but must be bfloat16, float16 or float32.", to_string(dtype));
  check_weight(weight, bias);
  if (weight.operand().continuation() != nullptr) fail<InvalidType>("'weight' is a concat, but must be one matrix.");
  if (const DType own = weight.operand().values().dtype; own != dtype && size_of(own) != 1) {
    fail<InvalidType>("'x' is {} and 'weight' is {}, but they must have one type. Convert one, or use autocast.",
                      to_string(dtype), to_string(own));
  }
  check_features(x, weight);
  if (weight.sizes[0].value == 0) fail("'weight' has no rows, but needs one for each class.");
  if (const DType own = target.tensor().dtype; own != DType::int64 && own != DType::int32)
    fail<InvalidType>("'target' is {}, but must hold the indices of classes, as int64 or int32.", to_string(own));
  if (const Dims tokens = shape_of(Sizes(x.sizes.begin(), x.sizes.end() - 1)); target.tensor().shape != tokens) {
    fail("'target' is {}, but must be {}: one class for each token of 'x'.", to_string(target.tensor().shape),
         to_string(tokens));
  }
}

/// The jobs of both passes. What each token has one of is a matrix of one column.
class Head {
 public:
  Head(const Call& call, const LossOptions& options)
      : builder_(call.builder),
        options_(options),
        x_(builder_.reshape(call.arguments[0].tensor(), as_rows(call.arguments[0].tensor().shape))),
        weight_(call.arguments[1].operand()),
        bias_(call.arguments[3].optional_tensor()),
        tokens_(x_.shape[0]),
        classes_(weight_.shape()[0]),
        cap_{options.softcap},
        labels_(builder_.empty(DType::int32, {tokens_, 1})),
        count_(builder_.empty(DType::float32, {})) {
    LossJob job = alone({tokens_, 1});
    const Value target = job.take("target", builder_.reshape(call.arguments[2].tensor(), {tokens_, 1}));
    const Value counts = target != options.ignore_index;
    job.store(where(counts, where((target >= 0) & (target < classes_), target, bad_label), ignored_label), labels_);
    if (options.reduction == LossReduction::mean) job.store(sum(where(counts, 1.0, 0.0)), count_);
    job.run(builder_);
  }

  TensorView per_token() const { return builder_.empty(DType::float32, {tokens_, 1}); }

  /// Makes the batch one chunk, whose logits go from the forward pass to the backward pass in these padded rows.
  void keep_logits(const TensorView& memory) { kept_logits_ = sliced(memory, 1, 0, classes_); }

  /// Writes the `loss`, each token's logsumexp, and the gradients for a cotangent of 1.
  void forward(const TensorView& loss, const TensorView& normalizers, HeadGradients gradients) {
    const bool is_mean = options_.reduction == LossReduction::mean;
    if (is_mean || unit() != 1) {
      LossJob job = alone({});
      job.store(Value(1 / unit()) / (is_mean ? maximum(job.take("count", count_), 1.0) : 1.0),
                gradients.scale.emplace(builder_.empty(DType::float32, {})));
      job.run(builder_);
    }
    const TensorView expected = per_token();
    for_chunks(gradients, [&](const Chunk& chunk) -> LogitGradient {
      if (takes_odds(gradients)) {
        return find_odds(builder_, {chunk.of(x_), weight_.values(), chunk.of(labels_), chunk.of(normalizers),
                                    chunk.of(expected), cap_});
      }
      auto [job, z] = logits(chunk);
      if (kept_logits_) job.store(z, *kept_logits_);
      std::optional<TensorView> stored;
      if (gradients.x || gradients.weight || gradients.bias) job.store(z, stored.emplace(for_logits(chunk)));
      const Value label = job.take("label", chunk.of(labels_)), score = cap_.of(z);
      const ReductionOptions by_row{{-1}, true};
      job.store(logsumexp(score, by_row), chunk.of(normalizers));
      // A class that is masked by -inf must not meet a weight of 0.
      job.store(sum(options_.smoothing == 0 ? where(column() == label, score, 0.0) : score * truth(label), by_row),
                chunk.of(expected));
      job.run(builder_);
      if (!stored) return {};
      auto [pass, rounded] = reading(*stored);
      const TensorView dz = builder_.is_taped ? for_logits(chunk) : *stored;
      differentiate(pass, rounded, chunk, normalizers, gradients, dz);
      return {dz};
    });

    if (is_mean && tokens_ == 0) return builder_.map("nan", {}, loss);
    LossJob job = alone({tokens_, 1});
    const Value label = job.take("label", labels_), normalizer = job.take("normalizer", normalizers);
    const Value each = of_counted(label, normalizer - job.take("expected", expected));
    job.store(options_.reduction == LossReduction::none ? each : sum(is_mean ? each / job.take("count", count_) : each),
              loss);
    job.run(builder_);
  }

  /// Logits that were not kept are found again, and their gradient is then the product's epilogue.
  void backward(const TensorView& normalizers, const TensorView& cotangent, HeadGradients gradients, bool consumes) {
    gradients.by_token = cotangent;
    if (unit() != 1) {
      const Value given = input("cotangent"), largest = maximum(input("largest"), 1e-30);
      const TensorView found = builder_.empty(DType::float32, {});
      builder_.map(Epilogue({given}, {gradient::largest_of(given)}, builder_.name), {cotangent}, {found},
                   cotangent.shape);
      builder_.map(Epilogue({given, input("largest")}, {given / largest}, builder_.name), {cotangent, found},
                   {gradients.by_token.emplace(per_token())}, cotangent.shape);
      builder_.map(Epilogue({input("largest")}, {largest / unit()}, builder_.name), {found},
                   {gradients.scale.emplace(builder_.empty(DType::float32, {}))}, {});
    }
    for_chunks(gradients, [&](const Chunk& chunk) {
      const TensorView dz = kept_logits_ && consumes ? *kept_logits_ : for_logits(chunk);
      auto [job, z] = kept_logits_ ? reading(*kept_logits_) : logits(chunk);
      differentiate(job, z, chunk, normalizers, gradients, dz);
      return LogitGradient{dz};
    });
  }

 private:
  struct Chunk {
    TensorView of(const TensorView& rows) const { return sliced(rows, 0, start, count); }
    std::int64_t start, count;
  };

  bool is_last(const Chunk& chunk) const { return chunk.start + chunk.count == tokens_; }
  double unit() const { return x_.dtype == DType::float16 ? float16_unit : 1; }
  LossJob alone(const Dims& shape) const { return {{.arguments = builder_.alone({}, shape, {})}}; }
  TensorView for_logits(const Chunk& chunk) const { return builder_.padded(x_.dtype, chunk.count, classes_); }
  /// `find_odds` counts a chunk's rows in float32, and a token's bits would depend on which way its batch took.
  bool takes_odds(const HeadGradients& gradients) const {
    const bool is_simple = x_.dtype == DType::bfloat16 && work::is_plain(weight_) &&
                           weight_.values().dtype == x_.dtype && !bias_ && options_.smoothing == 0;
    return (gradients.x || gradients.weight) && is_simple && tokens_ <= 1 << 24 && tokens_ * classes_ >= many_logits &&
           !builder_.is_taped && !builder_.options.batch_invariant && options_.reduction != LossReduction::none;
  }
  /// The distribution that a token should have.
  Value truth(const Value& label) const {
    const double each = options_.smoothing / static_cast<double>(classes_);
    return where(column() == label, 1 - options_.smoothing + each, each);
  }

  /// They are rounded as a linear layer's are, so that probabilities from the stored ones add up to 1.
  std::pair<LossJob, Value> logits(const Chunk& chunk) const {
    LossJob job{{.arguments = {chunk.of(x_), work::transposed(weight_)}}};
    // Logits that are found again must round alike, whatever the chunks and configs are.
    if (options_.reduction == LossReduction::none) job.options.emplace(builder_.options).batch_invariant = true;
    const Value z = cast(bias_ ? acc() + job.take("bias", *bias_) : acc(), x_.dtype);
    return {job, z};
  }

  std::pair<LossJob, Value> reading(const TensorView& stored) const {
    LossJob job = alone(stored.shape);
    const Value z = job.take("z", stored);
    return {job, z};
  }

  /// Runs a `job` that has the logits `z`, so that it stores their gradient and adds to the bias's.
  void differentiate(LossJob& job, const Value& z, const Chunk& chunk, const TensorView& normalizers,
                     const HeadGradients& gradients, const TensorView& dz) {
    const Value label = job.take("label", chunk.of(labels_)), score = cap_.of(z);
    const Value probability = exp(score - job.take("normalizer", chunk.of(normalizers)));
    Value value = cap_.pull_back(score, probability - truth(label));
    if (gradients.by_token) value = value * job.take("cotangent", chunk.of(*gradients.by_token));
    value = of_counted(label, value);
    if (gradients.x || gradients.weight) job.store(unit() == 1 ? value : value * unit(), dz);
    if (gradients.bias) {
      if (gradients.scale) value = value * (job.take("scale", *gradients.scale) * unit());
      ReductionOptions by_class{{-2}};
      if (bias_total_) by_class.initial = job.take("total", *bias_total_);
      bias_total_ = is_last(chunk) ? *gradients.bias : builder_.empty(DType::float32, {classes_});
      job.store(sum(value, by_class), *bias_total_);
    }
    job.run(builder_);
  }

  /// Multiplies the gradient of each chunk's logits, which `find` gives, into those of x and the weight.
  template <class Find>
  void for_chunks(const HeadGradients& gradients, const Find& find) const {
    const bool needs_partial = gradients.weight && gradients.weight->dtype != DType::float32;
    const std::int64_t length = kept_logits_ ? std::max<std::int64_t>(tokens_, 1)
                                             : options_.chunk_length(x_.shape, x_.dtype, classes_, needs_partial);
    const Operand weight = builder_.dense(weight_);
    std::optional<TensorView> partial;
    for (std::int64_t start = 0; start == 0 || start < tokens_; start += length) {
      const Chunk chunk{start, std::min(length, tokens_ - start)};
      const auto [dz, factors] = find(chunk);
      if (const std::optional<TensorView>& target = gradients.weight) {
        TensorView x = chunk.of(x_);
        if (factors) {
          // The memory of x's gradient is free until the product below.
          x = gradients.x && gradients.x->dtype == x_.dtype ? chunk.of(*gradients.x)
                                                            : builder_.empty(x_.dtype, x.shape);
          builder_.map("x * factor", {chunk.of(x_), *factors}, x);
        }
        if (needs_partial && !is_last(chunk) && !partial)
          builder_.root(partial.emplace(builder_.empty(DType::float32, target->shape))).is_gradient = true;
        if (partial && is_last(chunk)) {
          gradient::multiply(builder_, Epilogue::parse("acc + earlier", builder_.name),
                             {dz.transposed(), x, {*partial}, {builder_.place_for(*target, target->shape)}},
                             gradients.scale);
        } else {
          gradient::multiply(builder_, dz.transposed(), x, gradients.scale, partial.value_or(*target));
        }
      }
      if (!gradients.x) continue;
      Pass pass;
      const Value factor = factors ? pass.take("factor", *factors) : Value(1);
      // An ignored token's odds may be NaN.
      pass.store(factors ? where(factor == 0, 0.0, acc() * factor) : acc(), chunk.of(*gradients.x));
      pass.run(builder_, dz, weight, gradients.scale);
    }
  }

  Builder& builder_;
  const LossOptions& options_;
  TensorView x_;
  Operand weight_;
  std::optional<TensorView> bias_;
  std::int64_t tokens_, classes_;
  Softcap cap_;
  TensorView labels_;
  /// Of the tokens that are not ignored. Only a mean has it.
  TensorView count_;
  std::optional<TensorView> kept_logits_;
  /// The bias's gradient from the chunks so far.
  std::optional<TensorView> bias_total_;
};

class CrossEntropy final : public Rule {
 public:
  explicit CrossEntropy(Fields& fields) : options_(fields) {
    parameters = {{"x", true}, {"weight", true}, {"target"}, {"bias"}};
  }

  void forward(Call& call) const override {
    const Argument &x = call.arguments[0], &weight = call.arguments[1], &bias = call.arguments[3];
    check_head(x, weight, call.arguments[2], bias);
    Kept kept{.x = x.is_wanted(), .weight = weight.is_wanted(), .bias = bias.is_wanted()};
    if (is_per_token() && (kept.weight || kept.bias)) {
      const Dims rows = as_rows(x.tensor().shape);
      const DType dtype = x.tensor().dtype;
      const bool needs_partial = kept.weight && dtype != DType::float32;
      const bool fits = rows[0] <= options_.chunk_length(rows, dtype, weight.sizes[0].value, needs_partial);
      kept = {.normalizers = true, .logits = fits && !options_.has_dynamic_sizes};
    }
    evaluate(call, kept);
  }

  void backward(Call& call) const override {
    if (const std::optional<TensorView>& given = call.cotangents[0]) {
      const TensorView cotangent =
          is_per_token() ? call.builder.reshape(*given, {element_count(given->shape), 1}) : *given;
      kept_in(call.results).normalizers ? from_logits(call, cotangent) : scale_kept(call, cotangent);
    }
    if (std::any_of(call.cotangents.begin() + 1, call.cotangents.end(), [](const auto& x) { return x.has_value(); }))
      by_tape(call);
  }

 private:
  /// The kept results are each token's logsumexp and perhaps its logits, or else three gradients, with an empty vector
  /// for one that is left out.
  struct Kept {
    bool normalizers = false, logits = false, x = false, weight = false, bias = false;
  };
  static Kept kept_in(const std::vector<TensorView>& results) {
    const auto has = [&](int i) { return results[i].shape != Dims{0}; };
    return results.size() < 4 ? Kept{true, results.size() == 3} : Kept{false, false, has(1), has(2), has(3)};
  }

  bool is_per_token() const { return options_.reduction == LossReduction::none; }

  void evaluate(Call& call, const Kept& kept) const {
    const Argument &x = call.arguments[0], &weight = call.arguments[1], &bias = call.arguments[3];
    const Size tokens = count_of(x.sizes, 1);
    const Sizes sizes = is_per_token() ? Sizes(x.sizes.begin(), x.sizes.end() - 1) : Sizes();
    const TensorView loss = call.layer_result(DType::float32, sizes);
    if (loss.shape != shape_of(sizes))
      fail("'out' is {}, but the result is {}.", to_string(loss.shape), to_string(shape_of(sizes)));
    const std::optional<TensorView> out = is_per_token() ? reshaped(loss, {tokens.value, 1}) : loss;
    if (!out) fail("'out' has strides {}, but its axes must be viewable as one.", to_string(loss.strides));

    Head head(call, options_);
    if (kept.normalizers) {
      const TensorView normalizers = call.kept(DType::float32, {tokens, 1});
      if (kept.logits) head.keep_logits(call.kept(x.tensor().dtype, {tokens, weight.sizes[0].blocks(64, 64)}));
      return head.forward(*out, normalizers, {});
    }
    if (!kept.x && !kept.weight && !kept.bias) return head.forward(*out, head.per_token(), {});
    // float16 has too little range for a gradient that is yet to be scaled.
    const DType dtype = x.tensor().dtype == DType::bfloat16 ? DType::bfloat16 : DType::float32;
    const auto keep = [&](bool is_kept, DType type, const Sizes& own) {
      const TensorView result = call.kept(type, is_kept ? own : Sizes{0});
      if (!is_kept) call.builder.fill_zeros(result);  // Every result needs a job.
      return is_kept ? std::optional(result) : std::nullopt;
    };
    const HeadGradients gradients{keep(kept.x, dtype, {tokens, x.sizes.back()}), keep(kept.weight, dtype, weight.sizes),
                                  keep(kept.bias, DType::float32, bias.sizes)};
    if (gradients.weight) call.builder.root(*gradients.weight).is_gradient = true;
    head.forward(*out, head.per_token(), gradients);
  }

  /// The kept results have cotangents in a second derivative.
  void by_tape(const Call& call) const {
    gradient::Tape tape(call.builder);
    Call again{call.builder, call.stage, call.arguments};
    for (Argument& argument : again.arguments) {
      if (argument.is_wanted()) argument.value = tape.source(argument.tensor());
    }
    const std::vector<Output> outputs = tape.record([&] {
      evaluate(again, kept_in(call.results));
      return again.outputs;
    });
    for (std::size_t i = 1; i < outputs.size(); ++i) {
      if (const std::optional<TensorView>& cotangent = call.cotangents[i])
        tape.seed(outputs[i].tensor.value(), *cotangent);
    }
    tape.pull_back();
    for (const Argument& argument : again.arguments) {
      const std::optional<TensorView>& target = argument.gradient();
      const std::optional<TensorView> found = target ? tape.gradient(argument.tensor()) : std::nullopt;
      if (target && found) call.builder.contribute(*target, *found);
    }
  }

  static void scale_kept(const Call& call, const TensorView& cotangent) {
    // Ignored tokens give zeros whatever the cotangent is, as when a sum of no tokens is divided by their number.
    constexpr std::string_view scaled = "y = kept * cotangent; where((kept != 0) | (abs(cotangent) < inf), y, 0.0)";
    for (int i = 1; const int argument : {0, 1, 3}) {
      const TensorView& kept = call.results[i++];
      if (const std::optional<TensorView>& target = call.arguments[argument].gradient())
        call.builder.map(scaled, {kept, cotangent}, call.builder.place_for(*target, kept.shape));
    }
  }

  void from_logits(const Call& call, const TensorView& cotangent) const {
    Builder& builder = call.builder;
    const std::optional<TensorView>&dx = call.arguments[0].gradient(), &dbias = call.arguments[3].gradient();
    const std::optional<TensorView> rows =
        dx && !builder.adds_to(*dx) ? reshaped(*dx, as_rows(dx->shape)) : std::nullopt;
    HeadGradients gradients{rows, call.arguments[1].gradient()};
    if (dx && !rows) gradients.x = builder.empty(DType::float32, as_rows(dx->shape));
    if (dbias) gradients.bias = builder.empty(DType::float32, dbias->shape);
    Head head(call, options_);
    if (kept_in(call.results).logits) head.keep_logits(call.results[2]);
    head.backward(call.results[1], cotangent, gradients, call.consumes);
    if (dx && !rows) builder.contribute(*dx, gradients.x.value());
    if (dbias) builder.contribute(*dbias, gradients.bias.value());
  }

  LossOptions options_;
};

}  // namespace

RulePointer cross_entropy_rule(Fields& fields) { return std::make_unique<CrossEntropy>(fields); }

}  // namespace gemmsmith::recipes
