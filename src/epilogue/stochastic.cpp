#include "epilogue/stochastic.hpp"

namespace gemmsmith::epilogue {
namespace {

/// 2^32 over the golden ratio, whose multiples spread evenly.
constexpr std::uint32_t golden = 0x9E3779B9;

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
  const bool is_float16 = dtype == DType::float16;
  const std::uint32_t dropped = is_float16 ? 0x1FFF : 0xFFFF;
  const int x = builder.convert(value, Type::real);
  int magnitude = builder.apply("minimum", {builder.apply("abs", {x}), builder.real(is_float16 ? 65504 : 0x1.FEp127F)});

  // float16's subnormals are spaced as its least normal numbers are, so they are rounded up there.
  const int least_normal = builder.real(0x1p-14F);
  const int lift =
      builder.apply("where", {builder.apply("<", {magnitude, least_normal}), least_normal, builder.real(0)});
  if (is_float16) magnitude = builder.apply("+", {magnitude, lift});
  const int nudged = builder.apply("+", {bits_of(magnitude), masked(random_bits(builder, key), dropped)});
  magnitude = builder.apply("from_bits", {masked(nudged, ~dropped)});
  if (is_float16) magnitude = builder.apply("-", {magnitude, lift});

  const int signed_bits = builder.apply("|", {bits_of(magnitude), masked(bits_of(x), 0x80000000)});
  return builder.apply("where", {builder.apply("==", {x, x}), builder.apply("from_bits", {signed_bits}), x});
}

}  // namespace gemmsmith::epilogue
