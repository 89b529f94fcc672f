#include "work/builder.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "ops/call_checks.hpp"
#include "problem/reuse.hpp"
#include "problem/signature.hpp"
#include "work/runs.hpp"

namespace gemmsmith::work {
namespace {

/// Each root has 2^48 addresses, more than any memory spans, and starts in their middle since strides may be negative.
constexpr int root_shift = 48;
constexpr std::int64_t root_start = std::int64_t{1} << (root_shift - 1);
/// Added to the position of an integer that is too large for int32, so that its stand-in is too.
constexpr std::int64_t long_mark = std::int64_t{1} << 32;

}  // namespace

int root_of(const void* address) { return static_cast<int>(std::bit_cast<std::uintptr_t>(address) >> root_shift) - 1; }

std::int64_t offset_in_root(const void* address) {
  return std::bit_cast<std::int64_t>(address) % (2 * root_start) - root_start;
}

int leaf_of(const Input& number) {
  return static_cast<int>(number.real() != nullptr ? static_cast<std::int64_t>(*number.real())
                                                   : *number.integer() % long_mark);
}

void* Builder::new_root(const Root& root) {
  roots.push_back(root);
  return std::bit_cast<void*>((std::ssize(roots) << root_shift) + root_start);
}

Leaf Builder::adopt(const Leaf& leaf) {
  const std::int64_t position = std::ssize(roots);
  const TensorView* tensor = leaf ? leaf->tensor() : nullptr;
  auto* address = static_cast<std::byte*>(new_root({tensor != nullptr ? tensor->dtype : DType::float32}));
  if (!leaf) return leaf;
  if (leaf->real() != nullptr) return static_cast<double>(position);
  if (tensor == nullptr) return position + (problem::is_int32(*leaf) ? 0 : long_mark);
  address += std::bit_cast<std::uintptr_t>(tensor->data) % 16;
  const TensorView view(address, tensor->dtype, tensor->shape, tensor->strides, tensor->device);
  return leaf->is_per_group() ? per_group(view) : view;
}

TensorView Builder::empty(DType dtype, const Dims& shape, bool column_major) {
  if (column_major && shape[-1] != 1)
    return empty(dtype, TensorView(nullptr, dtype, shape).transposed().shape).transposed();
  return {new_root({dtype, static_cast<std::size_t>(element_count(shape)) * size_of(dtype)}), dtype, shape, device};
}

TensorView Builder::padded(DType dtype, std::int64_t rows, std::int64_t columns) {
  const int alignment = columns * size_of(dtype) >= 1024 ? 128 : 16;
  return sliced(empty(dtype, {rows, round_up(columns, alignment / size_of(dtype))}), 1, 0, columns);
}

void Builder::add(Step step) {
  std::vector<std::pair<TensorView, TensorView>> contributions;
  for (const ops::Job::Use& use : step.job.tensors) {
    if (use.tensor.data == nullptr) continue;
    Root& used = root(use.tensor);
    used.copy_of.reset();
    used.is_written = used.is_written || use.is_written;
    if (const auto due = std::exchange(used.contribution, {})) contributions.push_back(*due);
  }
  steps.push_back(std::move(step));
  for (const auto& [target, value] : contributions) contribute(target, value);
}

void Builder::product(const Epilogue& epilogue, const Arguments& arguments, const std::optional<Options>& own) {
  if (const auto reuse = is_taped ? problem::find_reuse(epilogue, arguments) : std::nullopt) {
    product(reuse->first.epilogue, reuse->first.arguments, own);
    return product(reuse->second.epilogue, reuse->second.arguments, own);
  }
  ProductCall call{epilogue, arguments, own.value_or(options)};
  for (std::size_t i = 0; !own && arguments.offsets && !options.trusts_offsets && i < arguments.outputs.size(); ++i)
    call.options.zero_unused_rows[i] = !adds_to(arguments.outputs[i]);
  if (needs_runs(call)) return multiply_in_runs(*this, call);
  add({ops::multiplying(call.epilogue, call.arguments, call.options), call});
}

Arguments Builder::alone(const std::vector<Input>& inputs, const Dims& shape, const Indices& indices) const {
  const auto nothing = [&](const Dims& sizes) { return TensorView(nullptr, DType::bfloat16, sizes, device); };
  Arguments arguments{nothing({0}), nothing({0}), inputs, {}, indices.offsets, indices.k_offsets};
  if (shape.empty()) return arguments;
  arguments.a = nothing(indices.k_offsets ? Dims{shape[-2], 0} : ops::with_last(shape, 0));
  arguments.b = nothing(indices.offsets ? Dims{indices.offsets->shape[0] - 1, 0, shape[-1]} : Dims{0, shape[-1]});
  if (arguments.k_offsets) arguments.k_offsets->strides[0] = 0;  // Every offset is then the first, which is 0.
  return arguments;
}

void Builder::map(const Epilogue& epilogue, const std::vector<Input>& inputs, const std::vector<TensorView>& outputs,
                  const Dims& shape, const Indices& indices) {
  Arguments arguments = alone(inputs, shape, indices);
  arguments.outputs = outputs;
  product(epilogue, arguments);
}

void Builder::map(std::string_view text, const std::vector<Input>& inputs, const TensorView& out,
                  const Indices& indices) {
  map(Epilogue::parse(text, name), inputs, {out}, out.shape, indices);
}

void Builder::combine(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
                      const TensorView& out, const std::optional<TensorView>& residual) {
  if (residual && is_taped) {
    const TensorView sums = empty(DType::float32, out.shape);
    combine(y_rows, rows, weights, sums);
    return map("sums + residual", {sums, *residual}, out);
  }
  if (const std::optional<ops::Job> job =
          ops::combining(y_rows, rows, weights, out, {.max_sms = options.max_sms}, residual))
    return add({*job, RowSumCall{{y_rows, rows, weights, out}}});
  for (std::int64_t i = 0; i < out.shape[0]; ++i) {
    const auto entry = [i](const TensorView& tensor) { return without_axis(sliced(tensor, 0, i, 1), 0); };
    combine(y_rows, entry(rows), weights ? std::optional(entry(*weights)) : std::nullopt, entry(out),
            residual ? std::optional(entry(*residual)) : std::nullopt);
  }
}

void Builder::scatter(const TensorView& terms, const TensorView& rows, const std::optional<TensorView>& weights,
                      const TensorView& out) {
  const auto slots = [&](const TensorView& tensor, DType dtype) {
    return reshape(is_contiguous(tensor) && tensor.dtype == dtype ? tensor : copy(tensor, dtype), as_rows(rows.shape));
  };
  const problem::Scatter call{reshape(terms, as_rows(terms.shape)), slots(rows, rows.dtype),
                              weights ? std::optional(slots(*weights, DType::float32)) : std::nullopt, out};
  add({ops::scattering(call), RowSumCall{call, true}});
}

void Builder::route(const TensorView& logits, const Routing& out, const RouteOptions& choice) {
  add({ops::routing(logits, out, choice), RouteCall{logits, out, choice}});
}

void Builder::fill_zeros(const TensorView& tensor) { map("0", {}, tensor); }

TensorView Builder::copy(const TensorView& tensor, std::optional<DType> dtype) {
  const DType type = dtype.value_or(tensor.dtype == DType::float64 ? DType::float32 : tensor.dtype);
  const TensorView result = empty(type, tensor.shape);
  type == DType::int64 ? add({ops::packing(tensor, result)}) : map("source", {tensor}, result);
  return result;
}

TensorView Builder::reshape(const TensorView& tensor, const Dims& shape) {
  const std::optional<TensorView> view = reshaped(tensor, shape);
  return view ? *view : reshape(copy(tensor), shape);
}

TensorView Builder::dequantize(const Quantized& tensor, DType dtype) {
  const TensorView result = empty(dtype, tensor.shape());
  add({ops::dequantizing(tensor, result)});
  return result;
}

Operand Builder::dense(const Operand& operand) {
  std::vector<Operand> parts = parts_of(operand);
  for (Operand& part : parts) {
    const Sparse24* sparse = part.sparse();
    if (sparse == nullptr) continue;
    const TensorView values = empty(sparse->values.dtype, sparse->shape(), !sparse->is_transposed);
    add({ops::expanding(*sparse, values)});
    part = sparse->scales ? Operand(Quantized{values, *sparse->scales, sparse->block}) : Operand(values);
  }
  return joined(parts, joint_of(operand));
}

void Builder::contribute(TensorView target, TensorView value) {
  for (int axis = 0; axis < target.shape.size(); ++axis) {
    if (target.strides[axis] == 0) target.shape[axis] = std::min<std::int64_t>(target.shape[axis], 1);
  }
  const bool adds = adds_to(target), is_copy = target.shape == value.shape && target.dtype == value.dtype;
  if (element_count(target.shape) == 0) return fill_zeros(target);
  if (element_count(target.shape) == element_count(value.shape)) value = reshape(value, target.shape);
  target = with_rank(target, value.shape.size());
  value = with_rank(value, target.shape.size());
  ReductionOptions summed{.keepdims = true};
  for (int axis = 0; axis < value.shape.size(); ++axis) {
    if (target.shape[axis] != value.shape[axis]) summed.axis.push_back(axis);
  }
  const Value term = input("term"), old = input("out");
  if (adds) summed.initial = old;
  const Value total = !summed.axis.empty() ? sum(term, summed) : adds ? term + old : term;
  adds ? map(Epilogue({term, old}, {total}, name), {value, target}, {target}, value.shape)
       : map(Epilogue({term}, {total}, name), {value}, {target}, value.shape);
  if (is_copy && !adds) root(target).copy_of = root_of(value.data);
}

TensorView Builder::place_for(const TensorView& target, const Dims& shape, bool is_dense) {
  const bool fits = element_count(shape) == element_count(target.shape) && !adds_to(target);
  const std::optional<TensorView> view = fits ? reshaped(target, shape) : std::nullopt;
  if (view && (!is_dense || is_contiguous(*view))) return *view;
  const TensorView value = empty(DType::float32, shape);
  root(value).contribution = {target, value};
  return value;
}

}  // namespace gemmsmith::work
