// An expert layer: a sort, two ragged products and a combine, and before them perhaps the quantizing of x.

#include <algorithm>
#include <vector>

#include "core/arithmetic.hpp"
#include "gemmsmith/experts.hpp"
#include "gemmsmith/plan.hpp"
#include "gemmsmith/quantize.hpp"
#include "ops/activation.hpp"
#include "ops/moe_checks.hpp"
#include "ops/quantize.hpp"
#include "ops/scratch.hpp"

namespace gemmsmith {
namespace {

/// Hands out the workspace from its start. A copy goes on from the same place, and so reuses what follows. With no
/// memory it only counts.
class Arena {
 public:
  Arena(std::span<std::byte> memory, Device device)
      : next_(memory.empty() ? nullptr : ops::aligned_start(memory, ops::workspace_alignment)), device_(device) {}

  std::span<std::byte> take_bytes(std::size_t count) {
    const std::span<std::byte> taken(next_, next_ == nullptr ? 0 : count);
    const std::int64_t step = round_up(static_cast<std::int64_t>(count), ops::workspace_alignment);
    if (next_ != nullptr) next_ += step;
    used_ += step;
    return taken;
  }

  TensorView take(DType dtype, const Dims& shape) {
    return {take_bytes(element_count(shape) * size_of(dtype)).data(), dtype, shape, device_};
  }

  /// Its rows start on 16 bytes, as TMA needs.
  TensorView take_matrix(DType dtype, std::int64_t rows, std::int64_t columns) {
    TensorView matrix = take(dtype, {rows, round_up(columns, 16 / size_of(dtype))});
    matrix.shape[1] = columns;
    return matrix;
  }

  Quantized take_quantized(Format format, std::int64_t rows, std::int64_t columns, Block block) {
    Quantized matrix{take_matrix(dtype_of(format), rows, columns), {}, block};
    const ScaleLayout layout = scale_layout(matrix.values.shape, block);
    if (is_mx(format)) {
      matrix.scales = take_matrix(DType::float8_e8m0fnu, rows, layout.shape[1]);
      return matrix;
    }
    matrix.scales = take(DType::float32, layout.shape);
    matrix.scales.strides = layout.strides;
    return matrix;
  }

  std::size_t used() const { return used_; }

 private:
  std::byte* next_;
  Device device_;
  /// It starts with the slack for aligning the memory.
  std::size_t used_ = ops::workspace_alignment;
};

const Epilogue& second_epilogue(bool has_bias) {
  static const Epilogue plain = Epilogue::parse("return acc", "moe");
  static const Epilogue biased = Epilogue::parse("return acc + bias_out", "moe");
  return has_bias ? biased : plain;
}

std::vector<Input> inputs_of(const std::optional<TensorView>& bias) {
  if (!bias) return {};
  return {bias->shape.size() == 1 ? Input(*bias) : per_group(*bias)};
}

std::vector<TensorView> tensors_of(const Operand& operand) {
  if (operand.quantized() == nullptr) return {operand.values()};
  return {operand.values(), operand.quantized()->scales};
}

/// A matrix with a row per token, with the leading axes of `shape` in place of its rows.
TensorView with_token_axes(const TensorView& matrix, const Dims& shape) {
  TensorView result(matrix.data, matrix.dtype, ops::with_last(shape, 1), matrix.device);
  for (int axis = 0; axis < shape.size() - 1; ++axis) result.strides[axis] *= matrix.strides[0];
  result.shape[-1] = matrix.shape[1];
  result.strides[-1] = matrix.strides[1];
  return result;
}

/// The steps of one call, with their places in its workspace.
class Layer {
 public:
  Layer(const MoeArguments& arguments, const MoeOptions& options, const ops::CheckedMoe& sizes,
        std::span<std::byte> workspace)
      : ids_(arguments.routing.ids),
        out_(ops::as_token_rows(arguments.out).value_or(TensorView())),
        options_{.precision = options.precision,
                 .max_sms = options.max_sms,
                 .batch_invariant = options.batch_invariant,
                 .trusts_offsets = true} {
    if (is_empty()) return;
    const DType dtype = arguments.x.dtype;
    const std::int64_t slots = sizes.tokens * sizes.top_k;
    products_.reserve(2);
    Arena kept(workspace, arguments.x.device);
    sorted_.offsets = kept.take(DType::int32, {sizes.experts + 1});
    sorted_.rows = kept.take(DType::int32, ids_.shape);
    weights_ = token_rows(arguments.routing.weights, DType::float32, dtype, kept);
    const std::optional<Format> format = options.quantize_activations;
    const Operand activations =
        format ? Operand(kept.take_quantized(*format, slots, sizes.inner, detail::activation_block(*format)))
               : Operand(kept.take_matrix(dtype, slots, sizes.inner));

    // What only the first product needs lies where the second one writes.
    Arena early = kept;
    sorted_.tokens = early.take(DType::int32, {slots});
    const Operand x = format ? Operand(quantized_rows(arguments.x, *format, sizes, early))
                             : Operand(token_rows(arguments.x, dtype, dtype, early));
    sort_workspace_ = scratch(early, sort_by_expert_workspace_bytes(ids_, sizes.experts));
    using detail::TracedActivation;
    add(TracedActivation::of(options.activation)
            .epilogue({TracedActivation::Call::moe, options.bias_in.has_value(), options.gate_layout, false, format}),
        {x, arguments.w_in, inputs_of(options.bias_in), tensors_of(activations), sorted_.offsets, {}, sorted_.tokens},
        early);
    y_rows_ = kept.take_matrix(dtype, slots, sizes.hidden);
    add(second_epilogue(options.bias_out.has_value()),
        {activations, arguments.w_out, inputs_of(options.bias_out), {y_rows_}, sorted_.offsets}, kept);
  }

  std::size_t workspace_bytes() const { return workspace_bytes_; }

  void run(Stream stream) const {
    if (is_empty()) return;
    if (quantizing_) ops::quantize_within(quantizing_->x, quantizing_->out, options_, quantizing_->workspace, stream);
    sort_by_expert(ids_, sorted_, sort_workspace_, stream);
    for (const Product& product : products_) product.plan.run(product.arguments, product.workspace, stream);
    const TensorView rows(sorted_.rows.data, DType::int32, weights_.shape, out_.device);
    combine(y_rows_, rows, weights_, out_, {options_.max_sms}, stream);
  }

 private:
  struct Product {
    Plan plan;
    Arguments arguments;
    std::span<std::byte> workspace;
  };

  struct Quantizing {
    TensorView x;
    Quantized out;
    std::span<std::byte> workspace = {};
  };

  bool is_empty() const { return element_count(out_.shape) == 0; }

  /// Memory for the length of one step.
  std::span<std::byte> scratch(Arena arena, std::size_t bytes) {
    const std::span<std::byte> taken = arena.take_bytes(bytes);
    workspace_bytes_ = std::max(workspace_bytes_, arena.used());
    return taken;
  }

  void add(const Epilogue& epilogue, Arguments arguments, const Arena& arena) {
    const Plan plan = Plan::cached(epilogue, arguments, options_);
    products_.push_back({plan, std::move(arguments), scratch(arena, plan.workspace_bytes())});
  }

  /// `tensor` as a matrix, copied to `dtype` by a product of no depth if its strides do not allow a view.
  TensorView token_rows(const TensorView& tensor, DType dtype, DType operands, Arena& arena) {
    if (const std::optional<TensorView> view = ops::as_token_rows(tensor)) return *view;
    static const Epilogue copy = Epilogue::parse("return source", "moe");
    const TensorView dense = arena.take(dtype, tensor.shape);
    add(copy,
        {TensorView(nullptr, operands, ops::with_last(tensor.shape, 0), tensor.device),
         TensorView(nullptr, operands, {0, tensor.shape[-1]}, tensor.device),
         {tensor},
         {dense}},
        arena);
    return ops::as_token_rows(dense).value_or(TensorView());
  }

  Quantized quantized_rows(const TensorView& x, Format format, const ops::CheckedMoe& sizes, Arena& arena) {
    const Quantized rows = arena.take_quantized(format, sizes.tokens, sizes.hidden, sizes.x_block);
    const TensorView source = ops::as_token_rows(x).value_or(x);
    Quantizing step{
        source, {with_token_axes(rows.values, source.shape), with_token_axes(rows.scales, source.shape), rows.block}};
    step.workspace = scratch(arena, ops::quantize_workspace_within(source, step.out, options_));
    quantizing_ = step;
    return rows;
  }

  const TensorView& ids_;
  TensorView out_, weights_, y_rows_;
  Options options_;
  SortedSlots sorted_;
  std::span<std::byte> sort_workspace_;
  std::optional<Quantizing> quantizing_;
  std::vector<Product> products_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

std::size_t moe_workspace_bytes(const MoeArguments& arguments, const MoeOptions& options) {
  return Layer(arguments, options, ops::CheckedMoe(arguments, options), {}).workspace_bytes();
}

void moe(const MoeArguments& arguments, const MoeOptions& options, std::span<std::byte> workspace, Stream stream) {
  const ops::CheckedMoe checked(arguments, options);
  const Layer layer(arguments, options, checked, workspace);
  checked.checks().require_memory(workspace, layer.workspace_bytes());
  layer.run(stream);
}

void moe(const MoeArguments& arguments, const MoeOptions& options, Stream stream) {
  ops::with_scratch(arguments.x.device, moe_workspace_bytes(arguments, options), stream,
                    [&](std::span<std::byte> workspace) { moe(arguments, options, workspace, stream); });
}

}  // namespace gemmsmith
