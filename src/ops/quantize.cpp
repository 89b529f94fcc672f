// Checks `quantize` and `dequantize` of tensors, and hands them to their back end.

#include "gemmsmith/quantize.hpp"

#include <array>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cpu/tile_cast.hpp"
#include "cuda/tile_cast.hpp"
#include "epilogue/builder.hpp"
#include "epilogue/quantize.hpp"
#include "ops/call_checks.hpp"
#include "ops/jobs.hpp"
#include "problem/scales.hpp"

namespace gemmsmith {
namespace {

using ops::CallChecks;
using problem::Matrix;

/// The tensors of either call, as matrices in the shape of the values.
struct Parts {
  static constexpr int real_slot = 0, values_slot = 1, scales_slot = 2, zero_point_slot = 3, global_scale_slot = 4;

  const TensorView& real;
  const Quantized& quantized;

  const TensorView* zero_point() const { return quantized.zero_point ? &*quantized.zero_point : nullptr; }
  const TensorView* global_scale() const { return quantized.global_scale ? &*quantized.global_scale : nullptr; }

  Dims batch() const {
    Dims batch;
    for (int axis = 0; axis < real.shape.size() - 2; ++axis) batch.push_back(real.shape[axis]);
    return batch;
  }
  Matrix matrix(const TensorView& tensor, int slot, const std::optional<Block>& block = {}) const {
    return problem::scales_matrix(tensor, slot, real.shape, block, batch());
  }
  Matrix values() const { return problem::values_matrix(quantized, values_slot, batch()); }
  Matrix scales() const { return matrix(quantized.scales, scales_slot, quantized.block); }
  Matrix zero_points() const { return matrix(*zero_point(), zero_point_slot, quantized.block); }
  Matrix global_scales() const { return matrix(*global_scale(), global_scale_slot); }

  /// A product that stores `formula(builder, first, scale, zero point, global scale)` in `output`. What is missing of
  /// those is negative.
  template <class Formula>
  problem::Product pointwise(const Matrix& first, const Matrix& output, const Formula& formula) const {
    std::vector<Matrix> inputs;
    epilogue::Builder builder;
    const auto read = [&](const Matrix& input) {
      inputs.push_back(input);
      return builder.input({.argument = static_cast<int>(inputs.size()) - 1, .dtype = input.dtype}, 0);
    };
    const std::array values = {read(first), read(scales()), zero_point() != nullptr ? read(zero_points()) : -1,
                               global_scale() != nullptr ? read(global_scales()) : -1};
    builder.store({{.dtype = output.dtype}, {formula(builder, values[0], values[1], values[2], values[3])}});
    return problem::pointwise_product(batch(), std::move(builder).finish(), std::move(inputs), output);
  }

  ops::Job job(bool writes_values, bool writes_scales) const {
    ops::Job job;
    job.use(&real, !writes_values).use(&quantized.values, writes_values);
    return job.use(&quantized.scales, writes_scales).use(zero_point(), writes_scales).use(global_scale());
  }
};

/// The integer nearest to `x`, as far as 2^22 either way.
int nearest_integer(epilogue::Builder& builder, int x) {
  const int shift = builder.real(0x1.8p23F), limit = builder.real(0x1p22F);
  const int within = builder.apply("minimum", {builder.apply("maximum", {x, builder.apply("-", {limit})}), limit});
  return builder.apply("to_integer", {builder.apply("-", {builder.apply("+", {within, shift}), shift})});
}

problem::Product scaling_product(const Parts& parts) {
  const Matrix values = parts.values();
  const auto formula = [&](epilogue::Builder& builder, int x, int scale, int zero_point, int /*global*/) {
    if (values.dtype != DType::int8) return builder.apply("*", {x, builder.apply("/", {builder.real(1), scale})});
    const int quotient = builder.apply("/", {x, scale});
    return builder.cast(
        zero_point < 0 ? quotient : builder.apply("+", {nearest_integer(builder, quotient), zero_point}), DType::int8);
  };
  return parts.pointwise(parts.matrix(parts.real, Parts::real_slot), values, formula);
}

problem::Quantization quantization_of(const Parts& parts, Scaling scaling) {
  const Quantized& out = parts.quantized;
  problem::Quantization quantization{.batch = parts.batch(),
                                     .source = parts.matrix(parts.real, Parts::real_slot),
                                     .values = parts.values(),
                                     .scales = parts.scales(),
                                     .rule = epilogue::quantizing_rule(out.format(), scaling == Scaling::power_of_two)};
  if (out.zero_point) quantization.zero_points = parts.zero_points();
  if (out.global_scale) quantization.global_scale = parts.global_scales();
  return quantization;
}

/// That of `out.values`, if `out` is to hold real values of `shape`.
Dims values_shape(Dims shape, const Quantized& out) {
  if (packing_of(out.values.dtype) == 1 || shape.size() < -problem::group_axis(out)) return shape;
  const int axis = problem::group_axis(out);
  if (shape[axis] % 2 != 0) {
    fail("quantize: 'x' is {}, but {} packs two elements in a byte, so the axis of its blocks must be even. Pad it.",
         to_string(shape), to_string(out.format()));
  }
  shape[axis] /= 2;
  return shape;
}

void check_global_scale(const TensorView& scale, const TensorView& x, const CallChecks& checks) {
  checks.require_type(scale, {DType::float32});
  if (element_count(scale.shape) == 1) return;
  Dims matrices = x.shape;
  for (int axis = -std::min(matrices.size(), 2); axis < 0; ++axis) matrices[axis] = 1;
  checks.require_shape(scale, matrices, "one element in all, or one for each matrix");
}

void check_quantizing(const Parts& parts, const CallChecks& checks, Scaling scaling) {
  const auto& [x, out] = parts;
  checks.require_type(x, {DType::float32, DType::bfloat16, DType::float16, DType::float64});
  checks.require_shape(out.values, values_shape(x.shape, out),
                       packing_of(out.values.dtype) > 1 ? "a byte for each two elements of 'x'" : "the shape of 'x'");
  problem::check_quantized("quantize", "'out'", out, x.device, "'x'");
  if (out.fragment_order) fail("quantize: 'out' is in fragment order, but only pack writes that. Quantize, then pack.");
  if (out.global_scale) check_global_scale(*out.global_scale, x, checks);
  if (scaling == Scaling::power_of_two)
    epilogue::check_quantize_options("quantize", out.format(), {.power_of_two = true});
  if (has_groups(out.format()) && scaling == Scaling::given) {
    fail("quantize: the scales are given, but those of {} are always found from 'x'. Leave them out.",
         to_string(out.format()));
  }
  if (scaling == Scaling::given || out.group() != 0) return;
  checks.require_type(out.scales, {DType::float32});
  if (!out.zero_point) return;
  checks.require_type(*out.zero_point, {DType::int32});
  checks.require_shape(*out.zero_point, out.scales.shape, "the shape of the scales");
}

}  // namespace

ops::Job ops::quantizing(const TensorView& x, const Quantized& out, Scaling scaling, const Options& options) {
  const Parts parts{x, out};
  const CallChecks::Argument named[] = {{"'x'", &x},
                                        {"'out.scales'", &out.scales},
                                        {"'out.zero_point'", parts.zero_point()},
                                        {"'out.global_scale'", parts.global_scale()},
                                        {"'out'", &out.values}};
  check_quantizing(parts, CallChecks("quantize", named, 1), scaling);
  const bool is_given = scaling == Scaling::given;
  Job job = parts.job(true, !is_given);
  if (element_count(is_given ? x.shape : out.scales.shape) == 0) return job;
  problem::Entry entry("quantize");
  entry.add("x", x).add("out", out).add("max_sms", options.max_sms);
  if (scaling != Scaling::fitted) entry.add(is_given ? "given" : "power_of_two", 1);
  return job.being(is_given ? Part{scaling_product(parts), options} : Part{quantization_of(parts, scaling), options},
                   entry);
}

ops::Job ops::casting(const problem::TileCast& cast, const Options& options) {
  using Role = device::CastRole;
  Job job;
  for (int role = 0; const std::optional<TensorView>& tensor : cast.tensors) {
    const int end = cast.measures() ? Role::offsets : Role::maxima;
    job.use(tensor ? &*tensor : nullptr, (role >= Role::values && role < end) || role == Role::fingerprints);
    ++role;
  }
  if (cast.tiles() == 0) return job;
  const auto [from, to, scaling, ways, in_vectors, has_fingerprints, rounds] = cuda::CastKernel::of(cast);
  problem::Entry entry("cast");
  entry.add("from", to_string(from)).add("to", to_string(to)).add("scaling", static_cast<int>(scaling));
  entry.add("ways", ways).add("in_vectors", in_vectors ? 1 : 0).add("fingerprints", has_fingerprints ? 1 : 0);
  job.line = entry.add("rounds", rounds ? 1 : 0).line();
  job.direct = [=] {
    return cast.source().device.kind == Device::Kind::cpu ? cpu::prepare(cast) : cuda::prepare(cast, options);
  };
  return job;
}

ops::Job ops::dequantizing(const Quantized& x, const TensorView& out) {
  const Parts parts{out, x};
  const CallChecks::Argument named[] = {{"'x'", &x.values}, {"'out'", &out}};
  const CallChecks checks("dequantize", named, 1);
  problem::check_quantized("dequantize", "'x'", x, x.values.device, "'x'");
  checks.require_type(out, {DType::float32, DType::bfloat16, DType::float16});
  checks.require_shape(out, x.shape(), "the shape of 'x'");
  Job job = parts.job(false, false);
  if (element_count(out.shape) == 0) return job;
  const auto formula = [](epilogue::Builder& builder, int value, int scale, int zero_point, int global) {
    const int scaled = builder.apply("*", {zero_point < 0 ? value : builder.apply("-", {value, zero_point}), scale});
    return global < 0 ? scaled : builder.apply("*", {scaled, global});
  };
  return job.being({parts.pointwise(parts.values(), parts.matrix(out, Parts::real_slot), formula)},
                   problem::Entry("dequantize").add("x", x).add("out", out));
}

}  // namespace gemmsmith
