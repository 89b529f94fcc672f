#include <algorithm>
#include <array>
#include <memory>

#include "core/arithmetic.hpp"
#include "cuda/offsets.hpp"
#include "gemmsmith/experts.hpp"
#include "ops/call_checks.hpp"
#include "ops/dispatch.hpp"
#include "ops/jobs.hpp"
#include "ops/layout_cache.hpp"
#include "problem/operands.hpp"
#include "problem/overlap.hpp"
#include "problem/problem_list.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith {
namespace {

using problem::Slot;

constexpr std::string_view call_name = "combine";

struct Argument {
  std::string_view name;
  int slot;
  /// Null for weights that were left out.
  const TensorView* tensor;

  /// Its leading axes must be viewable as one.
  problem::Matrix matrix() const {
    const TensorView view = ops::as_token_rows(*tensor).value_or(TensorView());
    return problem::matrix_of(view, slot, problem::Shapes().axes_of(view), {});
  }
};

struct Call {
  Argument y_rows, rows, weights, out;

  std::array<Argument, 4> all() const { return {y_rows, rows, weights, out}; }
};

void check_floats(const Argument& argument, bool takes_float64) {
  const DType dtype = argument.tensor->dtype;
  const bool is_float = epilogue::type_of(dtype) == epilogue::Type::real && !epilogue::is_mx_storage(dtype);
  if (is_float && (takes_float64 || dtype != DType::float64)) return;
  fail<InvalidType>("{}: {} is {}, but it must be bfloat16, float16{}. Convert it.", call_name, argument.name,
                    to_string(dtype), takes_float64 ? ", float32 or float64" : " or float32");
}

void check_axes(const Argument& argument, bool has_them, std::string_view axes) {
  if (has_them) return;
  fail("{}: {} is {}, but it must be {}. Reshape it.", call_name, argument.name, to_string(argument.tensor->shape),
       axes);
}

void check_layouts(const Call& call) {
  const TensorView& y_rows = *call.y_rows.tensor;
  const Dims& slots = call.rows.tensor->shape;
  for (const auto& [name, slot, tensor] : call.all()) {
    if (tensor != nullptr) problem::check_tensor(call_name, name, *tensor, y_rows.device, call.y_rows.name);
  }
  check_floats(call.y_rows, false);
  check_axes(call.y_rows, y_rows.shape.size() == 2, "(R, N), with a row per slot");
  problem::check_index_type(call_name, call.rows.name, *call.rows.tensor);
  check_axes(call.rows, !slots.empty(), "(..., k), with k slots per token");
  check_axes(call.rows, element_count(ops::with_last(slots, 1)) <= INT32_MAX, "of fewer than 2^31 tokens");
  if (const TensorView* weights = call.weights.tensor) {
    check_floats(call.weights, true);
    if (weights->shape != slots) {
      fail("{}: 'weights' is {} and 'rows' is {}, but they must have one shape. Pass a weight per slot.", call_name,
           to_string(weights->shape), to_string(slots));
    }
  }
  check_floats(call.out, false);
  problem::check_output(call_name, call.out.name, *call.out.tensor, ops::with_last(slots, y_rows.shape[1]));
}

bool has_one_token_axis(const Call& call) {
  return std::ranges::all_of(call.all(), [](const Argument& argument) {
    return argument.tensor == nullptr || ops::as_token_rows(*argument.tensor).has_value();
  });
}

/// Entry `index` of the first axis.
TensorView entry_of(const TensorView& tensor, std::int64_t index) {
  TensorView entry(static_cast<std::byte*>(tensor.data) + index * tensor.strides[0] * size_of(tensor.dtype),
                   tensor.dtype, {}, tensor.device);
  for (int axis = 1; axis < tensor.shape.size(); ++axis) {
    entry.shape.push_back(tensor.shape[axis]);
    entry.strides.push_back(tensor.strides[axis]);
  }
  return entry;
}

problem::Product product_of(const Call& call) {
  check_layouts(call);
  if (element_count(call.out.tensor->shape) == 0 || !has_one_token_axis(call)) return {};
  problem::RowSum sum{call.y_rows.matrix(), call.rows.matrix()};
  if (call.weights.tensor != nullptr) sum.weights = call.weights.matrix();
  return problem::row_sum_product({}, sum, call.out.matrix());
}

/// Null if there is nothing to write, or if the leading axes take several launches.
std::shared_ptr<const problem::Executable> prepare(const Call& call, const Options& options) {
  problem::check_options(call_name, options);
  const problem::Product product = product_of(call);
  if (product.empty()) return nullptr;
  if (problem::is_recording()) {
    problem::Entry entry(call_name);
    for (const auto& [name, slot, tensor] : call.all()) {
      if (tensor != nullptr) entry.add(name.substr(1, name.size() - 2), *tensor);
    }
    problem::record(entry.add("max_sms", options.max_sms).line());
  }
  return in_call(call_name, [&] { return prepare_on(call.out.tensor->device, product, options); });
}

problem::Bindings bind_addresses(const Call& call) {
  problem::Bindings bindings;
  for (const auto& [name, slot, tensor] : call.all()) {
    if (tensor == nullptr) continue;
    problem::check_address(call_name, name, *tensor);
    if (slot != call.out.slot && problem::overlap(*tensor, *call.out.tensor)) {
      fail("{}: 'out' shares memory with {}, which is still being read. Write to another tensor.", call_name, name);
    }
    bindings[slot].data = static_cast<std::byte*>(tensor->data);
  }
  return bindings;
}

Call call_of(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
             const TensorView& out) {
  return {{"'y_rows'", Slot::a, &y_rows},
          {"'rows'", Slot::gather, &rows},
          {"'weights'", Slot::b, weights ? &*weights : nullptr},
          {"'out'", Slot::first_output, &out}};
}

}  // namespace

problem::Product ops::combine_job(const TensorView& y_rows, const TensorView& rows,
                                  const std::optional<TensorView>& weights, const TensorView& out) {
  return product_of(call_of(y_rows, rows, weights, out));
}

void combine(const TensorView& y_rows, const TensorView& rows, const std::optional<TensorView>& weights,
             const TensorView& out, const CombineOptions& options, Stream stream) {
  static auto& cache = *new LayoutCache<std::shared_ptr<const problem::Executable>>;
  const Call call = call_of(y_rows, rows, weights, out);
  const Options used{.max_sms = options.max_sms};
  const auto executable =
      cache.get({&y_rows, &rows, call.weights.tensor, &out}, {}, used, [&] { return prepare(call, used); });
  const problem::Bindings bindings = bind_addresses(call);
  cuda::raise_reported("combine", out.device);
  if (executable != nullptr) return executable->run(bindings, stream);
  for (std::int64_t i = 0; element_count(out.shape) > 0 && i < out.shape[0]; ++i) {
    const auto factors = weights ? std::optional(entry_of(*weights, i)) : std::nullopt;
    combine(y_rows, entry_of(rows, i), factors, entry_of(out, i), options, stream);
  }
}

}  // namespace gemmsmith
