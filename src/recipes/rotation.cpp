#include "recipes/rotation.hpp"

namespace gemmsmith::recipes {
namespace {

/// What multiplies the left and the right half of a head.
std::pair<Value, Value> table_halves(Pass& pass, std::string_view name, const TensorView& table, bool is_half) {
  const Value whole = pass.take(name, table);
  return is_half ? std::pair(whole, whole) : halves(whole);
}

}  // namespace

Value Rotation::apply(Pass& pass, const Value& x) const {
  const auto [left, right] = halves(x);
  const auto [left_cos, right_cos] = table_halves(pass, "cosine", cos, has_half_tables);
  const auto [left_sin, right_sin] = table_halves(pass, "sine", sin, has_half_tables);
  return join_halves(left * left_cos - right * left_sin, right * right_cos + left * right_sin);
}

Value Rotation::apply_back(Pass& pass, const Value& dy) const {
  const auto [left, right] = halves(dy);
  const auto [left_cos, right_cos] = table_halves(pass, "cosine", cos, has_half_tables);
  const auto [left_sin, right_sin] = table_halves(pass, "sine", sin, has_half_tables);
  return join_halves(left * left_cos + right * right_sin, right * right_cos - left * left_sin);
}

}  // namespace gemmsmith::recipes
