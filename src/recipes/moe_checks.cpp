#include "recipes/moe_checks.hpp"

#include "core/fail.hpp"
#include "core/formats.hpp"
#include "gemmsmith/quantize.hpp"
#include "ops/call_checks.hpp"
#include "problem/operand_scales.hpp"
#include "problem/scales.hpp"
#include "problem/sparse_checks.hpp"

namespace gemmsmith::recipes {
namespace {

bool holds_codes(DType dtype) { return size_of(dtype) == 1 && dtype != DType::boolean; }

/// Returns its shape.
Dims check_experts(const Argument& weight, const TensorView& x) {
  const std::vector<Operand> parts = work::parts_of(weight.operand());
  const Dims shape = parts[0].shape();
  if (shape.size() != 3) {
    fail("{} is {}, but it must have three axes, of which the first is the expert. Stack the experts' weights.",
         weight.name, to_string(shape));
  }
  const auto name_of = [&](std::size_t part) {
    return part == 0 ? weight.name : fmt::format("{}.parts[{}]'", weight.name.substr(0, weight.name.size() - 1), part);
  };
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const DType own = parts[i].values().dtype;
    if (own != x.dtype && !holds_codes(own)) {
      fail<InvalidType>(
          "'x' is {} and {} is {}, but they must have one type, unless the weight has 8 bits or 4. Convert "
          "one of them.",
          to_string(x.dtype), weight.name, to_string(own));
    }
    if (const Sparse24* sparse = parts[i].sparse()) {
      problem::check_sparse("moe", name_of(i), *sparse, x.device, "'x'");
      problem::check_sparse_axis("moe", name_of(i), *sparse, /*is_left=*/false);
      if (x.dtype == DType::float32)
        fail<InvalidType>("'x' is float32 and {} is 2:4 sparse, but then x must have 16 bits. Convert it.", name_of(i));
    }
    if (parts[i].quantized() != nullptr)
      problem::check_quantized("moe", name_of(i), *parts[i].quantized(), x.device, "'x'");
  }
  if (parts.size() == 1) return shape;
  const int joint = work::joint_of(weight.operand());
  if (joint != -1 && joint != -2) {
    fail("{} is a concat along axis {}, but it must join along one of the last two.", weight.name,
         weight.operand().continuation()->axis);
  }
  if (joint == -2 && parts[0].sparse() != nullptr)
    fail("{} is a concat along K, but sparse parts can only be joined along N. Join them first.", weight.name);
  Dims expected = shape;
  if (parts[1].shape().size() == 3) expected[joint] = parts[1].shape()[joint];
  if (parts[1].shape() != expected) {
    fail("{} is {}, but it needs the first part's sizes on the axes that are not joined. Pass one of {}.", name_of(1),
         to_string(parts[1].shape()), to_string(expected));
  }
  return shape_of(weight.sizes);
}

void check_quantized_activations(const Argument& weight, Format format, bool meets_blocks) {
  if (packing_of(dtype_of(format)) > 1)
    fail("'quantize_activations' is {}, but activations need 8 bits. Use mxfp8.", to_string(format));
  const std::string both = fmt::format("'quantize_activations' is {} and {}", to_string(format), weight.name);
  for (const Operand& part : work::parts_of(weight.operand())) {
    if (!holds_codes(part.values().dtype)) {
      fail<InvalidType>(
          "{} is {}, but only 8-bit and 4-bit weights gain from it. Quantize the weights, or leave it out.", both,
          to_string(part.values().dtype));
    }
    if (group_of(format) && part.sparse() != nullptr)
      fail("{} is 2:4 sparse, but that cannot meet an MX format. Use {}.", both, to_string(dtype_of(format)));
    if (part.quantized() == nullptr || !part.quantized()->zero_point) continue;
    const TensorView rows(nullptr, dtype_of(format), {0, 0});
    if ((meets_blocks || group_of(format)) && !problem::subtracts_zero_points({rows, weight.operand()})) {
      fail(
          "{} has zero points, but those cannot meet an activation with block scales. Quantize {} symmetrically, or "
          "leave the option out.",
          both, weight.name);
    }
  }
}

}  // namespace

MoeLayer::MoeLayer(const Call& call, bool is_gated, std::optional<Format> format)
    : x(call.arguments[0]),
      ids(call.arguments[1]),
      weights(call.arguments[2]),
      w_in(call.arguments[3]),
      w_out(call.arguments[4]),
      bias_in(call.arguments[5]),
      bias_out(call.arguments[6]),
      residual(call.arguments[7]) {
  std::vector<ops::CallChecks::Argument> named = {{w_in.name, &w_in.operand().values()}};
  for (const Argument* each : {&x, &ids, &weights}) named.push_back({each->name, &each->tensor()});
  for (const Argument* each : {&bias_in, &bias_out, &residual})
    named.push_back({each->name, *each ? &each->tensor() : nullptr});
  const ops::CallChecks checks("moe", named, 0);
  const std::initializer_list<DType> floats = {DType::float32, DType::bfloat16, DType::float16, DType::float64};
  checks.require_type(x.tensor(), {DType::bfloat16, DType::float16, DType::float32});
  tokens = checks.require_tokens(x.tensor(), "a token's features");
  const Dims &shape = x.tensor().shape, &choices = ids.tensor().shape;
  hidden = shape[-1];
  if (residual) {
    checks.require_type(residual.tensor(), floats);
    checks.require_shape(residual.tensor(), shape, "the shape of 'x'");
  }

  checks.require_type(ids.tensor(), {DType::int32, DType::int64});
  checks.require_type(weights.tensor(), floats);
  checks.require_tokens(ids.tensor(), "a token's choices");
  checks.require_shape(ids.tensor(), ops::with_last(shape, choices.size() == shape.size() ? choices[-1] : 1),
                       "the leading axes of 'x', and then one of choices");
  checks.require_shape(weights.tensor(), choices, "the shape of 'ids'");
  slots = tokens * choices[-1];
  if (slots > INT32_MAX)
    fail("'ids' is {}, but there must be fewer than 2^31 slots. Split the call.", to_string(choices));

  const Dims first = check_experts(w_in, x.tensor()), second = check_experts(w_out, x.tensor());
  experts = first[0];
  inner = second[1];
  checks.require_expert_count(w_in.operand().values(), experts);
  constexpr std::string_view transpose = "If it holds linear layers' weights, pass its .mT.";
  if (first[1] != hidden) {
    fail("'w_in' is {} and 'x' is {}, but each expert needs a row for each of x's {} features. {}", to_string(first),
         to_string(shape), hidden, transpose);
  }
  if (second[0] != experts || second[2] != hidden) {
    fail("'w_out' is {}, but it must be ({}, I, {}), for the experts of 'w_in' and the features of 'x'. {}",
         to_string(second), experts, hidden, transpose);
  }
  if (first[2] != (is_gated ? 2 : 1) * inner) {
    fail(
        "'w_in' is {} and 'w_out' is {}, but {} for each row of 'w_out'. Check 'activation'.", to_string(first),
        to_string(second),
        is_gated ? "a gated activation needs two columns of 'w_in'" : "an ungated activation needs a column of 'w_in'");
  }
  for (const auto& [bias, columns] : {std::pair(&bias_in, first[2]), std::pair(&bias_out, hidden)}) {
    if (!*bias) continue;
    checks.require_type(bias->tensor(), floats);
    checks.require_shape(bias->tensor(), bias->sizes.size() == 1 ? Dims{columns} : Dims{experts, columns},
                         "a value per column of its weight, for each expert or for all");
  }
  if (!format) return;
  check_quantized_activations(w_in, *format, false);
  check_quantized_activations(w_out, *format, true);
}

}  // namespace gemmsmith::recipes
