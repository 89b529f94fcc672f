#include "gradient/multiply.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "core/arithmetic.hpp"
#include "ops/call_checks.hpp"

namespace gemmsmith::gradient {
namespace {

using work::Builder;
using Term = std::pair<Operand, Operand>;

/// Whether an int8 weight's zero points vary along K, or its scales do, and neither along N. Those of groups, which
/// lie within the values' range, are left to the product.
bool has_zero_points_along_k(const Operand& part) {
  const Quantized* weight = part.quantized();
  if (weight == nullptr || !weight->zero_point || weight->values.dtype != DType::int8) return false;
  const auto varies = [&](int axis) {
    return std::ranges::any_of(std::array{weight->scales.shape, weight->zero_point->shape},
                               [&](const Dims& shape) { return shape.size() >= -axis && shape[axis] != 1; });
  };
  return varies(-2) && !varies(-1);
}

/// What a weight's zero points add to every column of a product, as a weight of one column.
Quantized zero_point_column(Builder& builder, const Quantized& weight) {
  const TensorView& zero_point = weight.zero_point.value();
  const Quantized column{builder.empty(DType::int8, ops::with_last(weight.values.shape, 1)),
                         builder.empty(DType::float32, broadcast(weight.scales.shape, zero_point.shape)), weight.block};
  builder.map("-1", {}, column.values);
  builder.map("scales * zero_point", {weight.scales, zero_point}, column.scales);
  return column;
}

/// Products that add up to `a · b`. In none of them do such zero points, or the joint of two scaled parts, lie along K.
std::vector<Term> terms_of(Builder& builder, const Operand& a, const Operand& b) {
  std::vector<Operand> parts = work::parts_of(b);
  const bool is_joined_along_n = parts.size() > 1 && work::joint_of(b) == -1;
  if (is_joined_along_n && std::ranges::any_of(parts, has_zero_points_along_k)) {
    for (Operand& part : parts) part = widened(builder, part, a.values().dtype);
    return {{a, work::joined(parts, -1)}};
  }
  if (b.quantized() == nullptr || is_joined_along_n) return {{a, b}};
  std::vector<Term> terms;
  std::int64_t start = 0;
  for (const Operand& part : parts) {
    const Operand piece = parts.size() == 1 ? a : sliced(a.values(), -1, start, part.shape()[-2]);
    start += part.shape()[-2];
    Quantized weight = *part.quantized();
    if (has_zero_points_along_k(part)) {
      terms.emplace(terms.begin(), piece, zero_point_column(builder, weight));  // Narrow sums come first.
      weight.zero_point.reset();
    }
    terms.emplace_back(piece, weight);
  }
  return terms;
}

/// float16 meets float32 in tf32, which has the precision of the one and the range of the other.
void multiply_mixed(Builder& builder, const Epilogue& epilogue, Arguments call) {
  const Options options = builder.options;
  const auto [least, most] = std::minmax({call.a.values().dtype, call.b.values().dtype});
  if (least == DType::float32 && most == DType::float16) {
    for (Operand* operand : {&call.a, &call.b}) {
      std::vector<Operand> parts = work::parts_of(*operand);
      for (Operand& part : parts) part = widened(builder, part, DType::float32);
      *operand = work::joined(parts, work::joint_of(*operand));
    }
    builder.options.precision = Precision::tf32;
  }
  builder.product(epilogue, call);
  builder.options = options;
}

}  // namespace

Value largest_of(const Value& x) { return absmax(where(abs(x) < std::numeric_limits<float>::infinity(), x, 0.0)); }

Narrowed narrowed(Builder& builder, const TensorView& x, DType dtype, const std::optional<TensorView>& offsets,
                  std::optional<TensorView> largest) {
  if (x.dtype == dtype) return {x};
  const TensorView values = builder.empty(dtype, x.shape);
  if (dtype != DType::float16) {
    builder.map("x", {x}, values, {offsets});
    return {values};
  }
  if (!largest) {
    largest = builder.empty(DType::float32, {});
    builder.map(Epilogue({input("x")}, {largest_of(input("x"))}, builder.name), {x}, {*largest}, x.shape, {offsets});
  }
  // On the floats' bits: the scale is 2^-14 of the power of two below `largest`, which counts as at least 2^-100.
  const TensorView scale = builder.empty(DType::float32, {}), inverse = builder.empty(DType::float32, {});
  const auto bits = [](TensorView tensor) {
    tensor.dtype = DType::int32;
    return tensor;
  };
  builder.map(
      Epilogue::parse("e = maximum(x // 8388608, 27) - 14; return e * 8388608, (254 - e) * 8388608", builder.name),
      {bits(*largest)}, {bits(scale), bits(inverse)}, {});
  builder.map("x * factor", {x, inverse}, values, {offsets});
  return {values, scale};
}

Operand widened(Builder& builder, const Operand& part, DType dtype) {
  const Quantized* scaled = part.quantized();
  if (scaled == nullptr) {
    const TensorView& values = part.values();
    if (values.dtype == dtype) return part;
    return is_column_major(values) ? builder.copy(values.transposed(), dtype).transposed()
                                   : builder.copy(values, dtype);
  }
  const int rank = std::max({scaled->scales.shape.size(), scaled->zero_point.value_or(TensorView()).shape.size(),
                             scaled->global_scale.value_or(TensorView()).shape.size()});
  if (rank > scaled->values.shape.size()) return part;
  return builder.dequantize(*scaled, dtype == DType::float16 ? DType::float32 : dtype);
}

void multiply(Builder& builder, const Epilogue& epilogue, Arguments call, const std::optional<TensorView>& scale) {
  const std::vector<Term> terms = terms_of(builder, call.a, builder.dense(call.b));
  std::optional<TensorView> partial;
  for (const Term& term : terms) {
    const bool is_last = &term == &terms.back();
    Arguments own{term.first, term.second, {}, {}, call.offsets, call.k_offsets, call.gather, call.k_offsets_in_blocks};
    std::vector<Value> inputs;
    const auto add_input = [&](std::string_view name, const Input& given) {
      own.inputs.push_back(given);
      return inputs.emplace_back(input(name));
    };
    Value sum = scale ? acc() * add_input("scale", *scale) : acc();
    if (partial) sum = sum + add_input("partial", *partial);
    std::vector<Value> others;
    for (std::size_t i = 0; is_last && i < call.inputs.size(); ++i)
      others.push_back(add_input(epilogue.inputs()[i], call.inputs[i]));
    const Epilogue whole(inputs, is_last ? epilogue.apply(sum, others) : std::vector{sum}, builder.name);
    if (!is_last) partial = builder.empty(DType::float32, infer_outputs(whole, own).front().shape);
    own.outputs = is_last ? call.outputs : std::vector{partial.value()};
    multiply_mixed(builder, whole, own);
  }
}

void multiply(Builder& builder, Operand a, Operand b, const std::optional<TensorView>& scale, const TensorView& target,
              const work::Indices& indices) {
  const auto nothing = [&](const Operand& x) {
    return TensorView(nullptr, DType::float32, work::shape_of(x), builder.device);
  };
  const Arguments sketch{nothing(a), nothing(b), {}, {}, indices.offsets, indices.k_offsets, indices.gather};
  const Dims shape = infer_outputs(Epilogue(), sketch).front().shape;
  const std::optional<TensorView> view =
      element_count(shape) == element_count(target.shape) ? reshaped(target, shape) : std::nullopt;
  const bool adds = view && builder.adds_to(target);
  TensorView out = adds ? *view : builder.place_for(target, shape);
  // Only a first operand can be gathered or have ragged rows, and only a second be a weight.
  const bool are_alike = (work::is_plain(a) && work::is_plain(b)) || indices.k_offsets_in_blocks;
  if (is_column_major(out) && are_alike && !indices.offsets && !indices.gather) {
    a = work::transposed(std::exchange(b, work::transposed(a)));
    out = out.transposed();
  }
  const Input old = indices.k_offsets ? per_group(out) : Input(out);
  multiply(builder, Epilogue::parse(adds ? "acc + out" : "acc", builder.name),
           {a,
            b,
            adds ? std::vector{old} : std::vector<Input>(),
            {out},
            indices.offsets,
            indices.k_offsets,
            indices.gather,
            indices.k_offsets_in_blocks},
           scale);
}

}  // namespace gemmsmith::gradient
