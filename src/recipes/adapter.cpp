#include "recipes/adapter.hpp"

#include "core/fail.hpp"

namespace gemmsmith::recipes {
namespace {

Value times_any(Pass& pass, const Value& value, std::string_view name, const std::optional<TensorView>& factor) {
  return factor ? value * pass.take(name, *factor) : value;
}

}  // namespace

void AdapterArguments::check(const Dims& x, std::int64_t outputs) const {
  check_floats(a), check_floats(b);
  const Dims &down = a.tensor().shape, &up = b.tensor().shape;
  if (down.size() != 2 || down[1] != x[-1] || up != Dims{outputs, down[0]}) {
    fail("{} is {} and {} is {}, but for this layer they must be (rank, {}) and ({}, rank).", a.name, to_string(down),
         b.name, to_string(up), x[-1], outputs);
  }
  if (scale.value && (!scale.tensor().shape.empty() || scale.is_wanted()))
    fail("{} must be a number, or a tensor with no axes that needs no gradient. Multiply {} by any other.", scale.name,
         b.name);
  if (keep && (keep.tensor().dtype != DType::boolean || keep.tensor().shape != x)) {
    fail("{} is {} {}, but must be bool and have the shape of the layer's input, {}.", keep.name,
         to_string(keep.tensor().dtype), to_string(keep.tensor().shape), to_string(x));
  }
}

Adapter::Adapter(Builder& builder, const AdapterArguments& arguments, DType dtype, const Size& tokens, Keeper& keeper)
    : builder_(builder), arguments_(arguments), dtype_(dtype) {
  if (keeper.keeps()) kept_ = keeper.next(gradient_type(dtype), {tokens, arguments.a.sizes[0]});
}

// float16 lacks the range of an adapter, and of what passes through one. So each rank is scaled by a power of two to a
// greatest magnitude from 1 to 2. What it is multiplied by is then no larger than its term.
Adapter::Factor Adapter::factor_of(const TensorView& matrix, int rank_axis, const std::optional<TensorView>& place) {
  if (dtype_ != DType::float16 || element_count(matrix.shape) == 0) {
    if (place) builder_.map("source", {matrix}, *place);
    return {place ? *place : gradient::widened(builder_, matrix, dtype_).values()};
  }
  const auto per_rank = [&] { return builder_.empty(DType::float32, {rank()}); };
  const auto bits = [](TensorView tensor) {
    tensor.dtype = DType::int32;
    return tensor;
  };
  const TensorView largest = per_rank(), scales = per_rank(), inverses = per_rank();
  const Value x = input("x");
  builder_.map(Epilogue({x}, {absmax(x, {{1 - rank_axis}})}, builder_.name), {matrix}, {largest}, matrix.shape);
  builder_.map(Epilogue::parse("e = minimum(maximum(x // 8388608, 64), 253); return e * 8388608, (254 - e) * 8388608",
                               builder_.name),
               {bits(largest)}, {bits(scales), bits(inverses)}, largest.shape);
  const TensorView values = place ? *place : builder_.empty(dtype_, matrix.shape);
  builder_.map("x * factor", {matrix, with_axis(inverses, 1 - rank_axis)}, values);
  return {values, scales};
}

Value Adapter::scaled(Pass& pass, const Value& value) const {
  return arguments_.scale ? value * pass.take("scale", arguments_.scale.input()) : value;
}

std::optional<TensorView> Adapter::mask() {
  const std::optional<TensorView> keep = arguments_.keep.optional_tensor();
  return keep ? std::optional(builder_.reshape(*keep, as_rows(keep->shape))) : std::nullopt;
}

TensorView Adapter::masked(const TensorView& x) {
  const std::optional<TensorView> keep = mask();
  if (!keep) return x;
  const TensorView result = builder_.empty(dtype_, x.shape);
  builder_.map("x * keep", {x, *keep}, result);
  return result;
}

Addend Adapter::forward(const TensorView& x, const RowFactor& factor) {
  Pass pass;
  const Value low = scaled(pass, times_any(pass, acc(), "a_scales", a_.scales));
  const bool is_kept = kept_ && kept_->tensor.dtype == dtype_ && !factor;
  const TensorView operand = is_kept ? kept_->tensor : builder_.padded(dtype_, x.shape[0], rank());
  pass.store(times_any(pass, low, "b_scales", b_.scales), operand);
  if (kept_ && !is_kept) pass.store(factor ? low * factor(pass) : low, kept_->tensor);
  pass.multiply(builder_, masked(x), a_.values.transposed());
  return {operand, b_.values.transposed()};
}

Addend Adapter::backward(const gradient::Narrowed& dz, const TensorView& operand) {
  Pass pass;
  const Value through_b = times_any(pass, times_any(pass, acc(), "b_scales", b_.scales), "unit", dz.scale);
  const std::optional<TensorView>& own = kept_.value().cotangent;
  const Value low = scaled(pass, own ? through_b + pass.take("cotangent", *own) : through_b);
  pass.store(times_any(pass, low, "a_scales", a_.scales), d_low_ = operand);
  if (gradient_type(dtype_) != dtype_) pass.store(low, d_low_ = builder_.empty(gradient_type(dtype_), operand.shape));
  pass.multiply(builder_, dz.values, b_.values);
  return {operand, a_.values, {}, mask()};
}

void Adapter::pull_to_a(const TensorView& x) {
  const std::optional<TensorView>& target = arguments_.a.gradient();
  if (!target) return;
  const auto [values, scale] = gradient::narrowed(builder_, d_low_, dtype_);
  gradient::multiply(builder_, values.transposed(), masked(x), scale, *target);
}

void Adapter::pull_to_b(const gradient::Narrowed& dz) {
  const std::optional<TensorView>& target = arguments_.b.gradient();
  if (!target) return;
  auto [values, scale] = gradient::narrowed(builder_, kept_.value().tensor, dtype_);
  if (scale && dz.scale) {
    const TensorView both = builder_.empty(DType::float32, {});
    builder_.map("first * second", {*scale, *dz.scale}, both);
    scale = both;
  }
  gradient::multiply(builder_, dz.values.transposed(), values, scale ? scale : dz.scale, *target);
}

}  // namespace gemmsmith::recipes
