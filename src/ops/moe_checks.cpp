#include "ops/moe_checks.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "epilogue/quantize.hpp"
#include "ops/activation.hpp"
#include "problem/scales.hpp"
#include "problem/sparse_checks.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith {
namespace ops {
namespace {

/// Null for a part that has no scales.
std::array<const Quantized*, 2> quantized_parts(const Operand& weight) {
  return {weight.quantized(), weight.continuation() != nullptr ? weight.continuation()->quantized.get() : nullptr};
}

/// Null for a part that is dense.
std::array<const Sparse24*, 2> sparse_parts(const Operand& weight) {
  return {weight.sparse(), weight.continuation() != nullptr ? weight.continuation()->sparse.get() : nullptr};
}

const TensorView* positions_of(const Operand& weight, int part) {
  const Sparse24* sparse = sparse_parts(weight)[part];
  return sparse != nullptr ? &sparse->positions : nullptr;
}

const TensorView* second_part(const Operand& weight) {
  return weight.continuation() != nullptr ? &weight.continuation()->values : nullptr;
}

const TensorView* scales_of(const Operand& weight, int part) {
  const Quantized* quantized = quantized_parts(weight)[part];
  return quantized != nullptr ? &quantized->scales : nullptr;
}

const TensorView* zero_point_of(const Operand& weight, int part) {
  const Quantized* quantized = quantized_parts(weight)[part];
  return quantized != nullptr && quantized->zero_point ? &*quantized->zero_point : nullptr;
}

bool has_scales_along_k(const Operand& weight) {
  return std::ranges::any_of(quantized_parts(weight), [](const Quantized* part) {
    return part != nullptr && part->scales.shape.size() > 1 && part->scales.shape[-2] > 1;
  });
}

bool holds_codes(DType dtype) { return epilogue::is_quantized_type(dtype) || dtype == DType::float4_e2m1fn_x2; }

void check_quantized_activations(const MoeArguments& arguments, Format format) {
  if (format == Format::mxfp4) {
    fail("moe: 'quantize_activations' is mxfp4, but activations need 8 bits. Use mxfp8.");
  }
  for (const auto& [name, weight] : {std::pair("w_in", &arguments.w_in), std::pair("w_out", &arguments.w_out)}) {
    if (!holds_codes(weight->values().dtype)) {
      fail<InvalidType>(
          "moe: 'quantize_activations' is {} and '{}' is {}, but only 8-bit and MX weights gain from it. "
          "Quantize the weights, or leave it out.",
          to_string(format), name, to_string(weight->values().dtype));
    }
    if (is_mx(format) && weight->sparse() != nullptr) {
      fail("moe: 'quantize_activations' is {} and '{}' is 2:4 sparse, but that cannot meet an MX format. Use {}.",
           to_string(format), name, to_string(dtype_of(format)));
    }
    const bool meets_blocks = weight == &arguments.w_out || is_mx(format);
    if (meets_blocks && (zero_point_of(*weight, 0) != nullptr || zero_point_of(*weight, 1) != nullptr)) {
      fail(
          "moe: 'quantize_activations' is {0} and '{1}' has zero points, but those cannot meet an activation with "
          "block "
          "scales. Quantize '{1}' symmetrically, or leave the option out.",
          to_string(format), name);
    }
  }
}

}  // namespace

CheckedMoe::CheckedMoe(const MoeArguments& arguments, const MoeOptions& options)
    : named_{{{"'x'", &arguments.x},
              {"'ids'", &arguments.routing.ids},
              {"'weights'", &arguments.routing.weights},
              {"'w_in'", &arguments.w_in.values()},
              {"'w_in.parts[1]'", second_part(arguments.w_in)},
              {"'w_out'", &arguments.w_out.values()},
              {"'w_out.parts[1]'", second_part(arguments.w_out)},
              {"'w_in.scales'", scales_of(arguments.w_in, 0)},
              {"'w_in.zero_point'", zero_point_of(arguments.w_in, 0)},
              {"'w_in.parts[1].scales'", scales_of(arguments.w_in, 1)},
              {"'w_in.parts[1].zero_point'", zero_point_of(arguments.w_in, 1)},
              {"'w_out.scales'", scales_of(arguments.w_out, 0)},
              {"'w_out.zero_point'", zero_point_of(arguments.w_out, 0)},
              {"'w_out.parts[1].scales'", scales_of(arguments.w_out, 1)},
              {"'w_out.parts[1].zero_point'", zero_point_of(arguments.w_out, 1)},
              {"'w_in.positions'", positions_of(arguments.w_in, 0)},
              {"'w_in.parts[1].positions'", positions_of(arguments.w_in, 1)},
              {"'w_out.positions'", positions_of(arguments.w_out, 0)},
              {"'w_out.parts[1].positions'", positions_of(arguments.w_out, 1)},
              {"'bias_in'", options.bias_in ? &*options.bias_in : nullptr},
              {"'bias_out'", options.bias_out ? &*options.bias_out : nullptr},
              {"'out'", &arguments.out}}},
      checks_("moe", named_, 1) {
  const TensorView& x = arguments.x;
  checks_.require_type(x, {DType::bfloat16, DType::float16, DType::float32});
  tokens = checks_.require_tokens(x, "a token's features");
  hidden = x.shape[-1];
  check_routing(arguments);
  check_weights(arguments, options);
  checks_.require_type(arguments.out, {DType::bfloat16, DType::float16, DType::float32});
  checks_.require_shape(arguments.out, x.shape, "the shape of 'x'");
  if (!as_token_rows(arguments.out)) {
    fail("moe: 'out' is {} with strides {}, but its leading axes must be viewable as one. Write to a dense tensor.",
         to_string(arguments.out.shape), to_string(arguments.out.strides));
  }
  problem::check_options("moe", {.max_sms = options.max_sms});
}

void CheckedMoe::check_routing(const MoeArguments& arguments) {
  const auto& [ids, weights] = arguments.routing;
  checks_.require_type(ids, {DType::int32, DType::int64});
  checks_.require_type(weights, {DType::float32, DType::bfloat16, DType::float16, DType::float64});
  checks_.require_tokens(ids, "a token's choices");
  top_k = ids.shape.size() == arguments.x.shape.size() ? ids.shape[-1] : 1;
  checks_.require_shape(ids, with_last(arguments.x.shape, top_k), "the leading axes of 'x', and then one of choices");
  checks_.require_shape(weights, ids.shape, "the shape of 'ids'");
  if (tokens * top_k > INT32_MAX) {
    fail("moe: 'ids' is {}, but there must be fewer than 2^31 slots. Split the call.", to_string(ids.shape));
  }
}

Dims CheckedMoe::shape_of(const Operand& weight, std::string_view name, DType dtype) const {
  Dims shape = weight.shape();
  if (shape.size() != 3) {
    fail("moe: '{}' is {}, but it must have three axes, of which the first is the expert. Stack the experts' weights.",
         name, to_string(shape));
  }
  for (const TensorView* part : {&weight.values(), second_part(weight)}) {
    if (part == nullptr || part->dtype == dtype || holds_codes(part->dtype)) continue;
    fail<InvalidType>(
        "moe: 'x' is {} and '{}' is {}, but they must have one type, unless the weight has 8 bits or an MX "
        "format. Convert one of them.",
        to_string(dtype), name, to_string(part->dtype));
  }
  for (const Sparse24* part : sparse_parts(weight)) {
    if (part == nullptr) continue;
    const std::string_view own = checks_.name_of(part == weight.sparse() ? weight.values() : *second_part(weight));
    problem::check_sparse("moe", own, *part, weight.values().device, "'x'");
    problem::check_sparse_axis("moe", own, *part, /*is_left=*/false);
    if (dtype == DType::float32) {
      fail<InvalidType>("moe: 'x' is float32 and {} is 2:4 sparse, but then x must have 16 bits. Convert it.", own);
    }
  }
  for (const Quantized* part : quantized_parts(weight)) {
    if (part != nullptr)
      problem::check_quantized("moe",
                               checks_.name_of(part == weight.quantized() ? weight.values() : *second_part(weight)),
                               *part, weight.values().device, "'x'");
  }
  if (const Operand::Continuation* rest = weight.continuation()) {
    const int axis = rest->axis < 0 ? rest->axis + 3 : rest->axis;
    if (axis != 1 && axis != 2) {
      fail("moe: '{}' is a concat along axis {}, but it must join along one of the last two.", name, rest->axis);
    }
    if (axis == 1 && weight.sparse() != nullptr) {
      fail("moe: '{}' is a concat along K, but sparse parts can only be joined along N. Join them first.", name);
    }
    const Dims second = rest->shape();
    Dims expected = shape;
    if (second.size() == 3) expected[axis] = second[axis];
    if (second != expected) {
      fail("moe: {} is {}, but it needs the first part's sizes on the axes that are not joined. Pass one of {}.",
           checks_.name_of(rest->values), to_string(second), to_string(expected));
    }
    shape[axis] += expected[axis];
  }
  return shape;
}

void CheckedMoe::check_weights(const MoeArguments& arguments, const MoeOptions& options) {
  const Dims first = shape_of(arguments.w_in, "w_in", arguments.x.dtype);
  const Dims second = shape_of(arguments.w_out, "w_out", arguments.x.dtype);
  const bool is_gated = options.activation.is_gated();
  if (!is_gated && options.gate_layout == GateLayout::pairs) {
    fail("moe: 'gate_layout' is pairs, but the activation is not gated. Choose one that is, such as swiglu.");
  }
  experts = first[0];
  inner = second[1];
  checks_.require_expert_count(arguments.w_in.values(), experts);
  constexpr std::string_view transpose = "If it holds linear layers' weights, pass its .mT.";
  if (first[1] != hidden) {
    fail("moe: 'w_in' is {} and 'x' is {}, but each expert needs a row for each of x's {} features. {}",
         to_string(first), to_string(arguments.x.shape), hidden, transpose);
  }
  if (second[0] != experts || second[2] != hidden) {
    fail("moe: 'w_out' is {}, but it must be ({}, I, {}), for the experts of 'w_in' and the features of 'x'. {}",
         to_string(second), experts, hidden, transpose);
  }
  if (first[2] != (is_gated ? 2 : 1) * inner) {
    fail(
        "moe: 'w_in' is {} and 'w_out' is {}, but {} for each row of 'w_out'. Check 'activation'.", to_string(first),
        to_string(second),
        is_gated ? "a gated activation needs two columns of 'w_in'" : "an ungated activation needs a column of 'w_in'");
  }
  check_bias(options.bias_in, first[2]);
  check_bias(options.bias_out, hidden);
  if (!options.quantize_activations) return;
  const Format format = *options.quantize_activations;
  check_quantized_activations(arguments, format);
  x_block = is_mx(format) || has_scales_along_k(arguments.w_in) ? detail::activation_block(format) : Block{1, -1};
}

void CheckedMoe::check_bias(const std::optional<TensorView>& bias, std::int64_t columns) const {
  if (!bias) return;
  checks_.require_type(*bias, {DType::float32, DType::bfloat16, DType::float16, DType::float64});
  checks_.require_shape(*bias, bias->shape.size() == 1 ? Dims{columns} : Dims{experts, columns},
                        "a value per column of its weight, for each expert or for all");
}

}  // namespace ops

void detail::check_moe(const MoeArguments& arguments, const MoeOptions& options) {
  const ops::CheckedMoe checked(arguments, options);
}

}  // namespace gemmsmith
