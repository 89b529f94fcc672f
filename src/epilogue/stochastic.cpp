#include "epilogue/stochastic.hpp"

namespace gemmsmith::epilogue {
namespace {

/// 2^32 over the golden ratio, whose multiples spread evenly.
constexpr std::uint32_t golden = 0x9E3779B9;

struct FloatFormat {
  int fraction_bits;
  float largest;
  /// Or 0 if the subnormals are float32's own.
  float least_normal;
};

FloatFormat float_format(DType dtype) {
  if (dtype == DType::float8_e4m3fn) return {3, 448, 0x1p-6F};
  if (dtype == DType::float8_e5m2) return {2, 57344, 0x1p-14F};
  return dtype == DType::float16 ? FloatFormat{10, 65504, 0x1p-14F} : FloatFormat{7, 0x1.FEp127F, 0};
}

/// All but the last two steps are the same along a row.
int random_bits(Builder& builder, const RandomKey& key) {
  const auto mixed = [&](int a, int b) { return builder.apply("scramble", {builder.apply("^", {a, b})}); };
  const int step = builder.constant(Type::integer, golden);
  const int first = mixed(key.seed_low, step);
  // One more round, or the row and the seed's high word could trade places.
  const int second = builder.apply("scramble", {mixed(key.seed_high, first)});
  const int start = builder.apply("+", {mixed(key.row, first), second});
  return builder.apply("scramble", {builder.apply("+", {builder.apply("*", {key.column, step}), start})});
}

}  // namespace

int round_stochastically(Builder& builder, int value, DType dtype, const RandomKey& key) {
  const auto masked = [&](int bits, std::uint32_t mask) {
    return builder.apply("&", {bits, builder.constant(Type::integer, mask)});
  };
  const auto bits_of = [&](int real) { return builder.apply("to_bits", {real}); };
  const FloatFormat format = float_format(dtype);
  const std::uint32_t dropped = 0x7FFFFF >> format.fraction_bits;
  const int x = builder.convert(value, Type::real);
  int magnitude = builder.apply("minimum", {builder.apply("abs", {x}), builder.real(format.largest)});

  // Subnormals are spaced as the least normal numbers are, so they are rounded up there.
  const int least_normal = builder.real(format.least_normal);
  const int lift =
      builder.apply("where", {builder.apply("<", {magnitude, least_normal}), least_normal, builder.real(0)});
  if (format.least_normal > 0) magnitude = builder.apply("+", {magnitude, lift});
  const int nudged = builder.apply("+", {bits_of(magnitude), masked(random_bits(builder, key), dropped)});
  magnitude = builder.apply("from_bits", {masked(nudged, ~dropped)});
  if (format.least_normal > 0) magnitude = builder.apply("-", {magnitude, lift});

  const int signed_bits = builder.apply("|", {bits_of(magnitude), masked(bits_of(x), 0x80000000)});
  return builder.apply("where", {builder.apply("==", {x, x}), builder.apply("from_bits", {signed_bits}), x});
}

}  // namespace gemmsmith::epilogue
