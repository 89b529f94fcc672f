// `pack`, and `quantize` and `sparse24` with their inverses. None has a derivative.

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "epilogue/quantize.hpp"
#include "ops/call_checks.hpp"
#include "problem/scales.hpp"
#include "problem/sparse_checks.hpp"
#include "recipes/rule.hpp"

namespace gemmsmith::recipes {
namespace {

class Conversion : public Rule {
 public:
  explicit Conversion(std::initializer_list<Recipe::Parameter> own) {
    parameters = own;
    has_backward = false;
  }
};

class Quantize final : public Conversion {
 public:
  explicit Quantize(Fields& fields)
      : Conversion({{"x"}, {"scale"}, {"zero_point"}}),
        format_(parse_format(fields.text("format"))),
        options_{fields.block("block"), flag_in(fields, "power_of_two"), !flag_in(fields, "zero_point")},
        has_global_scale_(fields.number("global_scale", 0, 1).value_or(info_of(format_).has_global_scale) == 1) {
    if (!options_.block) options_.block = default_block(format_);
    if (options_.block) epilogue::check_block("quantize", *options_.block);
  }

  void forward(Call& call) const override {
    const Argument &x = call.arguments[0], &scale = call.arguments[1];
    const bool is_given = !call.given.empty() && call.given[0];
    if (!is_given) epilogue::check_quantize_options("quantize", format_, options_);
    if (!is_given && has_groups(format_)) problem::grouped_values_spec("quantize", "'x'", x.tensor().shape, format_);
    const auto part = [&](const char* name, DType dtype, int index) {
      const auto [sizes, kind] = is_given && call.given.size() > static_cast<std::size_t>(index) && call.given[index]
                                     ? std::pair<Sizes, Output::Kind>()
                                     : quantized_layout(x.sizes, format_, options_.block, index);
      return call.result(name, dtype, sizes, kind);
    };
    Quantized out{part("'out'", dtype_of(format_), 0), {}, options_.block, call.arguments[2].optional_tensor()};
    out.scales = scale ? scale.tensor() : part("'out.scales'", info_of(format_).scales, 1);
    if (!scale && !options_.symmetric) out.zero_point = part("'out.zero_point'", DType::int32, 2);
    if (has_global_scale_) out.global_scale = call.result("'out.global_scale'", DType::float32, matrices_of(x.sizes));
    const Scaling scaling = scale ? Scaling::given : options_.power_of_two ? Scaling::power_of_two : Scaling::fitted;
    ops::Job job = ops::quantizing(x.tensor(), out, scaling, call.stage.options);
    if (out.global_scale) find_global_scale(call.builder, x.tensor(), *out.global_scale);
    call.builder.add({std::move(job)});
  }

 private:
  /// One element for each matrix of a stack, and otherwise a scalar.
  static Sizes matrices_of(Sizes sizes) {
    if (sizes.size() <= 2) return {};
    sizes.back() = sizes.end()[-2] = 1;
    return sizes;
  }

  /// It takes the greatest magnitude to the greatest value times the greatest scale.
  void find_global_scale(Builder& builder, const TensorView& x, TensorView scale) const {
    const bool is_one = element_count(scale.shape) == 1;
    if (is_one) scale = {scale.data, scale.dtype, {}, scale.device};
    const Value given = input("x");
    const Value greatest = is_one ? absmax(given) : absmax(given, {.axis = {-2, -1}, .keepdims = true});
    const TensorView found = builder.empty(DType::float32, scale.shape);
    builder.map(Epilogue({given}, {greatest}, builder.name), {x}, {found}, x.shape);
    const FormatInfo& format = info_of(format_);
    const float limit = format.largest * info_of(format_of(format.scales)).largest;
    const float floor = epilogue::quantizing_rule(format_of(format.scales), false).floor;
    builder.map(Epilogue({given}, {maximum(given, floor) / limit}, builder.name), {found}, {scale}, scale.shape);
  }

  Format format_;
  QuantizeOptions options_;
  bool has_global_scale_;
};

class Dequantize final : public Conversion {
 public:
  Dequantize() : Conversion({{"x"}}) {}

  void forward(Call& call) const override {
    const Argument& x = call.arguments[0];
    const Operand& operand = x.operand();
    if (operand.quantized() == nullptr || operand.sparse() != nullptr || operand.continuation() != nullptr)
      fail<InvalidType>("'x' must be one dense Quantized.");
    call.builder.add(
        {ops::dequantizing(*operand.quantized(), call.result("'out'", DType::float32, x.sizes, {}, true))});
  }
};

/// Copies a weight's tensors to the caller's outputs, which are laid out as `packed_layout` says.
class Pack final : public Conversion {
 public:
  explicit Pack(Fields& fields) : Conversion({{"b"}}), fragment_order_(flag_in(fields, "fragment_order")) {}

  void forward(Call& call) const override {
    const Operand& b = call.arguments[0].operand();
    if (b.sparse() != nullptr || b.continuation() != nullptr) fail<InvalidType>("'b' must be one dense weight.");
    // The caller's tensor may also have the type `other`, which loses nothing either.
    const auto copy = [&](const char* name, const TensorView& source, const PackedTensor& layout, DType other,
                          const std::optional<ops::Reordering>& reordering = {}) {
      const TensorView target = call.result(name, layout.dtype, Sizes(source.shape.begin(), source.shape.end()));
      if (target.dtype != layout.dtype && target.dtype != other)
        fail<InvalidType>("{} is {}, but here it must be {}. Convert it.", name, to_string(target.dtype),
                          to_string(layout.dtype));
      call.builder.add({ops::packing(source, target, reordering)});
    };
    const Quantized* parts = b.quantized();
    const PackedLayout layout = parts != nullptr ? packed_layout(*parts) : packed_layout(b.values());
    std::optional<ops::Reordering> reordering;
    if (fragment_order_ != (parts != nullptr && parts->fragment_order))
      reordering = {parts != nullptr ? problem::group_axis(*parts) : -1, fragment_order_};
    copy("'out'", b.values(), layout.values, layout.values.dtype, reordering);
    if (parts == nullptr) return;
    copy("'out.scales'", parts->scales, layout.scales.value(), info_of(parts->format()).scales);
    if (const auto& zero = parts->zero_point) copy("'out.zero_point'", *zero, layout.zero_point.value(), zero->dtype);
    if (const auto& global = parts->global_scale)
      copy("'out.global_scale'", *global, layout.global_scale.value(), DType::float32);
  }

 private:
  /// That of the result.
  bool fragment_order_;
};

/// Its results are the first two leaves of a sparse operand. With `meta`, `b` is CUTLASS's packed values.
class Compress final : public Conversion {
 public:
  explicit Compress(Fields& fields)
      : Conversion({{"b"}, {"meta"}}), pruning_(flag_in(fields, "prune") ? Pruning::by_magnitude : Pruning::refuse) {}

  void forward(Call& call) const override {
    const Argument &b = call.arguments[0], &meta = call.arguments[1];
    const DType dtype = b.tensor().dtype;
    Sizes sizes = b.sizes;
    if (meta && sizes.size() > 1) sizes.back() = std::exchange(sizes.end()[-2], sizes.back() * 2);
    const Sparse24Layout layout = problem::checked_sparse_layout("sparse24", b.name, shape_of(sizes), dtype);
    const Size depth = sizes.end()[-2], lines = sizes.back();
    const int unit = 16 / size_of(dtype);
    sizes.end()[-2] = lines;
    const TensorView values =
        call.result("'values'", dtype, with_last(sizes, depth.blocks(2 * std::int64_t{unit}, unit)));
    sizes.end()[-2] = depth.blocks(128, 2);
    const TensorView positions = call.result("'positions'", DType::int64, with_last(sizes, lines.blocks(2, 2)));
    if (!call.given.empty()) fail("it takes no outputs. To fill your own tensors, call sparse24.");

    const Sparse24 out{layout.values.at(values.data, values.device), positions};
    if (values.shape[-1] != depth.value / 2) call.builder.fill_zeros(values);
    if (lines.value % 2 != 0 || depth.value % 128 != 0)
      call.builder.fill_zeros(
          {positions.data, DType::int32, ops::with_last(positions.shape, 2 * positions.shape[-1]), positions.device});
    call.builder.add({meta ? ops::importing(b.tensor(), meta.tensor(), out.transposed())
                           : ops::compressing(b.tensor(), out, pruning_)});
  }

 private:
  Pruning pruning_;
};

/// Its result lies along K.
class Expand final : public Conversion {
 public:
  Expand() : Conversion({{"sparse"}}) {}

  void forward(Call& call) const override {
    const Argument& argument = call.arguments[0];
    const Sparse24* sparse = argument.operand().sparse();
    if (sparse == nullptr || argument.operand().continuation() != nullptr)
      fail<InvalidType>("'sparse' must be one Sparse24.");
    const TensorView out =
        call.result("'out'", sparse->values.dtype, argument.sizes, {.is_column_major = !sparse->is_transposed});
    call.builder.add({ops::expanding(*sparse, out)});
  }
};

}  // namespace

RulePointer quantize_rule(Fields& fields) { return std::make_unique<Quantize>(fields); }
RulePointer dequantize_rule(Fields& /*fields*/) { return std::make_unique<Dequantize>(); }
RulePointer pack_rule(Fields& fields) { return std::make_unique<Pack>(fields); }
RulePointer sparse24_rule(Fields& fields) { return std::make_unique<Compress>(fields); }
RulePointer to_dense_rule(Fields& /*fields*/) { return std::make_unique<Expand>(); }

}  // namespace gemmsmith::recipes
