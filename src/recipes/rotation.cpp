#include "recipes/rotation.hpp"

#include "core/formats.hpp"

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

std::optional<Operand> weight_by_heads(const Operand& weight, std::int64_t first, std::int64_t count,
                                       std::int64_t width) {
  const Quantized* scaled = weight.quantized();
  const bool has_blocks = scaled != nullptr && scaled->block && scaled->block->rows != -1;
  const std::int64_t block = has_blocks ? scaled->block.value().rows : 1, group = std::max(block, width);
  if (weight.sparse() != nullptr || (block != 1 && has_groups(scaled->format()))) return std::nullopt;
  if (count == 0 || group % block != 0 || group % width != 0 || first % group != 0 || count % group != 0)
    return std::nullopt;
  // Of a matrix that has a row for each `rows` of the weight.
  const auto split = [&](const TensorView& matrix, std::int64_t rows) {
    const std::int64_t each = std::max<std::int64_t>(width / rows, 1);
    const Dims shape = {count / group, group / rows / each, each, matrix.shape[1]};
    return reshaped(sliced(matrix, 0, first / rows, count / rows), shape).value();
  };
  if (scaled == nullptr) return split(weight.values(), 1);
  Quantized result = *scaled;
  result.values = split(result.values, 1);
  bool fits = true;
  const auto cover = [&](TensorView& tensor, std::int64_t rows) {
    fits = fits && tensor.shape.size() <= 2;
    if (tensor.shape.size() == 2 && tensor.shape[0] != 1) tensor = split(tensor, rows);
  };
  cover(result.scales, block);
  if (result.zero_point) cover(*result.zero_point, block);
  if (result.global_scale) cover(*result.global_scale, 1);
  return fits ? std::optional<Operand>(result) : std::nullopt;
}

}  // namespace gemmsmith::recipes
