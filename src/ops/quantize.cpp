// Checks `quantize` and `dequantize` of tensors, and hands them to their back end.

#include "gemmsmith/quantize.hpp"

#include <array>
#include <memory>

#include "core/arithmetic.hpp"
#include "cpu/quantize.hpp"
#include "cuda/quantize.hpp"
#include "epilogue/builder.hpp"
#include "epilogue/quantize.hpp"
#include "ops/call_checks.hpp"
#include "ops/dispatch.hpp"
#include "ops/jobs.hpp"
#include "ops/layout_cache.hpp"
#include "ops/quantize.hpp"
#include "ops/scratch.hpp"
#include "problem/problem_list.hpp"
#include "problem/scales.hpp"

namespace gemmsmith {
namespace {

using ops::CallChecks;
using problem::Matrix;
using problem::Slot;
/// Null if there is nothing to write.
using Prepared = std::shared_ptr<const problem::Executable>;

/// The tensors of either call, as matrices in the shape of the values.
struct Parts {
  static constexpr int real_slot = Slot::a, values_slot = Slot::b;
  static constexpr int scales_slot = Slot::first_input, zero_point_slot = Slot::first_input + 1;

  const TensorView& real;
  const Quantized& quantized;

  const TensorView* zero_point() const { return quantized.zero_point ? &*quantized.zero_point : nullptr; }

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

  /// A product that stores `formula(builder, first, scale, zero point)` in `output`. A missing zero point is negative.
  template <class Formula>
  problem::Product pointwise(const Matrix& first, const Matrix& output, const Formula& formula) const {
    std::vector<Matrix> inputs = {first, scales()};
    if (zero_point() != nullptr) inputs.push_back(zero_points());
    epilogue::Builder builder;
    std::array<int, 3> values = {-1, -1, -1};
    for (int i = 0; i < std::ssize(inputs); ++i)
      values[i] = builder.input({.argument = i, .dtype = inputs[i].dtype}, 0);
    builder.store({{.dtype = output.dtype}, {formula(builder, values[0], values[1], values[2])}});
    return problem::pointwise_product(batch(), std::move(builder).finish(), std::move(inputs), output);
  }

  template <class Make>
  Prepared cached(LayoutCache<Prepared>& cache, Scaling scaling, const Options& options, const Make& make) const {
    const Block block = quantized.block.value_or(Block{0, 0});
    return cache.get({&real, &quantized.values, &quantized.scales, zero_point()},
                     {static_cast<int>(scaling), quantized.block ? 1 : 0, block.rows, block.columns}, options, make);
  }

  problem::Bindings bindings() const {
    problem::Bindings bindings;
    bindings[real_slot].data = static_cast<std::byte*>(real.data);
    bindings[values_slot].data = static_cast<std::byte*>(quantized.values.data);
    bindings[scales_slot].data = static_cast<std::byte*>(quantized.scales.data);
    if (zero_point() != nullptr) bindings[zero_point_slot].data = static_cast<std::byte*>(zero_point()->data);
    return bindings;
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
  const auto formula = [&](epilogue::Builder& builder, int x, int scale, int zero_point) {
    if (values.dtype != DType::int8) return builder.apply("*", {x, builder.apply("/", {builder.real(1), scale})});
    const int quotient = builder.apply("/", {x, scale});
    return builder.cast(
        zero_point < 0 ? quotient : builder.apply("+", {nearest_integer(builder, quotient), zero_point}), DType::int8);
  };
  return parts.pointwise(parts.matrix(parts.real, Parts::real_slot), values, formula);
}

problem::Quantization quantization_of(const Parts& parts, Scaling scaling) {
  const Quantized& out = parts.quantized;
  problem::Quantization quantization{
      .batch = parts.batch(),
      .source = parts.matrix(parts.real, Parts::real_slot),
      .values = parts.values(),
      .scales = parts.scales(),
      .rule = out.is_mx() ? epilogue::mx_rule : epilogue::quantizing_rule(scaling == Scaling::power_of_two)};
  if (out.zero_point) quantization.zero_points = parts.zero_points();
  return quantization;
}

/// That of `out.values`, if `out` is to hold real values of `shape`.
Dims values_shape(Dims shape, const Quantized& out) {
  if (out.values.dtype != DType::float4_e2m1fn_x2 || shape.size() < -problem::mx_axis(out)) return shape;
  const int axis = problem::mx_axis(out);
  if (shape[axis] % 2 != 0) {
    fail("quantize: 'x' is {}, but mxfp4 packs two elements in a byte, so the axis of its blocks must be even. Pad it.",
         to_string(shape));
  }
  shape[axis] /= 2;
  return shape;
}

void check_quantizing(const Parts& parts, const CallChecks& checks, Scaling scaling) {
  const auto& [x, out] = parts;
  checks.require_type(x, {DType::float32, DType::bfloat16, DType::float16, DType::float64});
  checks.require_shape(
      out.values, values_shape(x.shape, out),
      out.values.dtype == DType::float4_e2m1fn_x2 ? "a byte for each two elements of 'x'" : "the shape of 'x'");
  problem::check_quantized("quantize", "'out'", out, x.device, "'x'");
  if (out.is_mx() && scaling == Scaling::given) {
    fail("quantize: the scales are given, but those of {} are always found from 'x'. Leave them out.",
         to_string(out.format()));
  }
  if (scaling == Scaling::given || out.is_mx()) return;
  checks.require_type(out.scales, {DType::float32});
  if (!out.zero_point) return;
  checks.require_type(*out.zero_point, {DType::int32});
  checks.require_shape(*out.zero_point, out.scales.shape, "the shape of the scales");
}

using Named = std::array<CallChecks::Argument, 4>;

Named quantizing_names(const Parts& parts) {
  return {{{"'x'", &parts.real},
           {"'out.scales'", &parts.quantized.scales},
           {"'out.zero_point'", parts.zero_point()},
           {"'out'", &parts.quantized.values}}};
}

/// It has a product or one quantization, or neither if there is nothing to write.
problem::Work quantizing_work(const Parts& parts, Scaling scaling) {
  if (element_count(scaling == Scaling::given ? parts.real.shape : parts.quantized.scales.shape) == 0) return {};
  if (scaling == Scaling::given) return {scaling_product(parts)};
  return {{}, {quantization_of(parts, scaling)}};
}

/// One call of `quantize`, which it refers to.
class Quantizing {
 public:
  Quantizing(const TensorView& x, const Quantized& out, Scaling scaling, const Options& options)
      : parts_{x, out},
        named_(quantizing_names(parts_)),
        checks_("quantize", named_, scaling == Scaling::given ? 1 : 3) {
    static auto& cache = *new LayoutCache<Prepared>;
    prepared_ = parts_.cached(cache, scaling, options, [&] {
      check_quantizing(parts_, checks_, scaling);
      return in_call("quantize", [&] { return prepare(scaling, options); });
    });
  }

  std::size_t workspace_bytes() const {
    return prepared_ != nullptr ? ops::with_alignment_slack(prepared_->workspace_bytes()) : 0;
  }

  void run(std::span<std::byte> workspace, Stream stream) const {
    checks_.require_memory(workspace, workspace_bytes());
    problem::Bindings bindings = parts_.bindings();
    if (workspace_bytes() > 0) bindings[Slot::workspace].data = ops::aligned_start(workspace, ops::workspace_alignment);
    if (prepared_ != nullptr) prepared_->run(bindings, stream);
  }

 private:
  Prepared prepare(Scaling scaling, const Options& options) const {
    const auto& [x, out] = parts_;
    const problem::Work work = quantizing_work(parts_, scaling);
    if (problem::is_recording()) {
      problem::Entry entry("quantize");
      entry.add("x", x).add("out", out).add("max_sms", options.max_sms);
      if (scaling != Scaling::fitted) entry.add(scaling == Scaling::given ? "given" : "power_of_two", 1);
      problem::record(entry.line());
    }
    if (!work.product.empty()) return prepare_on(x.device, work.product, options);
    if (work.quantizations.empty()) return nullptr;
    if (x.device.kind == Device::Kind::cpu) return cpu::prepare(work.quantizations.front());
    return cuda::prepare(work.quantizations.front(), options, x.device.index);
  }

  Parts parts_;
  Named named_;
  CallChecks checks_;
  Prepared prepared_;
};

Named dequantizing_names(const Parts& parts) {
  return {{{"'x'", &parts.quantized.values},
           {"'x.scales'", &parts.quantized.scales},
           {"'x.zero_point'", parts.zero_point()},
           {"'out'", &parts.real}}};
}

problem::Product dequantizing_product(const Parts& parts, const CallChecks& checks) {
  const auto& [out, x] = parts;
  problem::check_quantized("dequantize", "'x'", x, x.values.device, "'x'");
  checks.require_type(out, {DType::float32, DType::bfloat16, DType::float16});
  checks.require_shape(out, x.shape(), "the shape of 'x'");
  if (element_count(out.shape) == 0) return {};
  const auto formula = [](epilogue::Builder& builder, int value, int scale, int zero_point) {
    return builder.apply("*", {zero_point < 0 ? value : builder.apply("-", {value, zero_point}), scale});
  };
  return parts.pointwise(parts.values(), parts.matrix(out, Parts::real_slot), formula);
}

Prepared prepare_dequantizing(const Parts& parts, const CallChecks& checks) {
  const TensorView& out = parts.real;
  const problem::Product product = dequantizing_product(parts, checks);
  if (product.empty()) return nullptr;
  if (problem::is_recording())
    problem::record(problem::Entry("dequantize").add("x", parts.quantized).add("out", out).line());
  return in_call("dequantize", [&] { return prepare_on(out.device, product, {}); });
}

}  // namespace

problem::Work ops::quantize_job(const TensorView& x, const Quantized& out, Scaling scaling) {
  const Parts parts{x, out};
  const Named named = quantizing_names(parts);
  check_quantizing(parts, CallChecks("quantize", named, scaling == Scaling::given ? 1 : 3), scaling);
  return quantizing_work(parts, scaling);
}

problem::Product ops::dequantize_job(const Quantized& x, const TensorView& out) {
  const Parts parts{out, x};
  const Named named = dequantizing_names(parts);
  return dequantizing_product(parts, CallChecks("dequantize", named, 1));
}

void ops::quantize_within(const TensorView& x, const Quantized& out, const Options& options,
                          std::span<std::byte> workspace, Stream stream) {
  Quantizing(x, out, Scaling::fitted, options).run(workspace, stream);
}

std::size_t ops::quantize_workspace_within(const TensorView& x, const Quantized& out, const Options& options) {
  return Quantizing(x, out, Scaling::fitted, options).workspace_bytes();
}

void quantize(const TensorView& x, const Quantized& out, Scaling scaling, Stream stream) {
  const Quantizing call(x, out, scaling, {});
  ops::with_scratch(x.device, call.workspace_bytes(), stream,
                    [&](std::span<std::byte> workspace) { call.run(workspace, stream); });
}

void quantize(const TensorView& x, const Quantized& out, Scaling scaling, std::span<std::byte> workspace,
              Stream stream) {
  Quantizing(x, out, scaling, {}).run(workspace, stream);
}

std::size_t quantize_workspace_bytes(const TensorView& x, const Quantized& out, Scaling scaling) {
  return Quantizing(x, out, scaling, {}).workspace_bytes();
}

void dequantize(const Quantized& x, const TensorView& out, Stream stream) {
  static auto& cache = *new LayoutCache<Prepared>;
  const Parts parts{out, x};
  const Named named = dequantizing_names(parts);
  const CallChecks checks("dequantize", named, 1);
  const Prepared prepared =
      parts.cached(cache, Scaling::given, {}, [&] { return prepare_dequantizing(parts, checks); });
  checks.require_memory();
  if (prepared != nullptr) prepared->run(parts.bindings(), stream);
}

}  // namespace gemmsmith
