// Writes the main of an exported product, which holds samples of what the CPU computes from the same numbers.

#include <fmt/ranges.h>

#include <cmath>
#include <random>
#include <set>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/number_formats.hpp"
#include "deploy/exported_product.hpp"
#include "gemmsmith/matmul.hpp"

namespace gemmsmith::deploy {
namespace {

constexpr std::string_view main_text =
#include "deploy/main.cu.in"
    ;

std::string literal(double value) {
  if (std::isfinite(value)) return fmt::format("{:a}", value);
  return std::isnan(value) ? "NAN" : value < 0 ? "-INFINITY" : "INFINITY";
}

/// For an operand, a power of two that keeps the product near 1. Otherwise 0.
float scale_of(const Parameter& each, std::int64_t k) {
  if (each.slot != problem::Slot::b) return each.slot == problem::Slot::a ? 1 : 0;
  return static_cast<float>(std::exp2(-std::nearbyint(std::log2(static_cast<double>(k)) / 2 - 1.5)));
}

/// A row-major tensor on the CPU, with the numbers of `value_at` in main.cu.in.
TensorView filled_tensor(const Parameter& each, float scale) {
  TensorView tensor = Tensor(each.value.tensor()->shape, each.value.tensor()->dtype).view();
  for (std::int64_t place = 0, count = element_count(tensor.shape); place < count; ++place) {
    const std::uint32_t word = (static_cast<std::uint32_t>(place) + (each.slot << 24)) * 0x9E3779B1U;
    const auto byte = static_cast<float>((word ^ word >> 15) * 0x85EBCA6BU >> 24);
    const float value = scale != 0 ? (byte - 127.5F) / 128 * scale : (byte + 1) / 256;
    if (tensor.dtype == DType::float32) {
      static_cast<float*>(tensor.data)[place] = value;
    } else {
      static_cast<std::uint16_t*>(tensor.data)[place] =
          tensor.dtype == DType::float16 ? to_float16(value) : to_bfloat16(value);
    }
  }
  return tensor;
}

/// The initialisers of a result's first and last element, and of up to 512 others.
std::string samples_of(const TensorView& result) {
  const std::int64_t count = element_count(result.shape);
  std::set<std::int64_t> places = {0, count - 1};
  std::mt19937_64 random;
  for (int i = 0; i < 512; ++i) places.insert(static_cast<std::int64_t>(random() % count));
  std::string text;
  for (int i = 0; const std::int64_t place : places) {
    const TensorView element(static_cast<std::byte*>(result.data) + place * size_of(result.dtype), result.dtype, {1});
    text += fmt::format("{} {{{}, {}}},", i++ % 3 == 0 ? "\n       " : "", place,
                        literal(Tensor::copy_of(element, {}).to_floats()[0]));
  }
  return text;
}

}  // namespace

std::string main_source(const ExportedProduct& product) {
  const Arguments on_cpu = product.arguments([&](const Parameter& each) {
    const TensorView* tensor = each.value.tensor();
    if (tensor == nullptr) return each.value;
    if (is_float(tensor->dtype)) return Input(filled_tensor(each, scale_of(each, product.k)));
    fail("'with_main' checks only bfloat16, float16 and float32, but {} is {}. Leave it out.", each.name,
         to_string(tensor->dtype));
  });
  fused(product.epilogue, on_cpu);

  std::string matrices;
  std::vector<std::string> arguments;
  for (int index = 0; const Parameter& each : product.parameters) {
    const TensorView* tensor = each.value.tensor();
    if (tensor == nullptr) {
      const double* real = each.value.real();
      arguments.push_back(real != nullptr ? fmt::format("static_cast<float>({})", literal(*real))
                                          : std::to_string(*each.value.integer()));
      continue;
    }
    arguments.push_back(fmt::format("set[{}].data", index));
    if (each.stride != 0) arguments.push_back(fmt::format("set[{}].stride", index));
    ++index;
    const Dims& shape = tensor->shape;
    matrices +=
        fmt::format("      {{\"{}\", {}, Type::{}, {}, {}, {}, {}, {}, {{{}}}}},\n", each.name, each.slot,
                    to_string(tensor->dtype), shape.size() == 2 ? shape[0] : 1, shape.empty() ? 1 : shape[-1],
                    each.is_column_major, each.may_have_gaps, literal(scale_of(each, product.k)),
                    each.is_output() ? samples_of(on_cpu.outputs[each.slot - problem::Slot::first_output]) : "");
  }
  return product.filled(main_text,
                        {{"matrices", matrices}, {"arguments", fmt::format("{}", fmt::join(arguments, ", "))}});
}

}  // namespace gemmsmith::deploy
