#include "recipes/sums.hpp"

namespace gemmsmith::recipes {
namespace {

/// Both as the two segments of one product, if they can be.
std::optional<Addend> paired(const Addend& first, const Addend& second) {
  const auto is_single = [](const Addend& own) {
    return !own.mask && work::is_plain(own.a) && own.b.continuation() == nullptr && own.b.quantized() == nullptr;
  };
  const bool are_alike =
      is_same_scale(first.scale, second.scale) && work::kind_of(first.b) == work::kind_of(second.b) &&
      first.a.values().dtype == second.a.values().dtype && first.b.values().dtype == second.b.values().dtype;
  if (!is_single(first) || !is_single(second) || !are_alike) return std::nullopt;
  const std::optional<TensorView> whole = as_one_matrix(first.a.values(), second.a.values());
  return Addend{whole ? Operand(*whole) : work::joined({first.a, second.a}, -1), work::joined({first.b, second.b}, -2),
                first.scale};
}

/// Makes three products two, by a copy of two weights, where that moves fewer bytes than float32 sums would.
void join_last_two(Builder& builder, std::vector<Addend>& three) {
  const std::optional<Addend> both = paired(three[1], three[2]);
  if (!both || !paired(three[0], three[1]) || !work::is_plain(both->a) || !work::is_plain(three[1].b)) return;
  const Dims shape = work::shape_of(both->b);
  const DType dtype = both->b.values().dtype;
  if (size_of(dtype) == 1 || shape[0] * size_of(dtype) > both->a.shape()[0] * size_of(DType::float32)) return;
  const TensorView whole = builder.empty(dtype, shape);
  builder.side_by_side(2, [&](int i) {
    const TensorView& part = three[1 + i].b.values();
    builder.map("part", {part}, sliced(whole, 0, i == 0 ? 0 : shape[0] - part.shape[0], part.shape[0]));
  });
  three = {three[0], {both->a, whole, both->scale}};
}

}  // namespace

std::optional<TensorView> as_one_matrix(TensorView first, const TensorView& second) {
  const std::int64_t columns = first.shape[-1];
  first.shape[-1] += second.shape[-1];
  const bool follows =
      first.strides == second.strides && sliced(first, -1, columns, second.shape[-1]).data == second.data;
  return follows ? std::optional(first) : std::nullopt;
}

void Sum::run(Builder& builder) {
  const Operand a = pass.arguments.a, b = pass.arguments.b;
  is_backward ? pass.run(builder, a, b, {}) : pass.multiply(builder, a, b);
}

Sum no_product(const Builder& builder, const Dims& shape) {
  return {{.arguments = builder.alone({}, shape, {})}, acc()};
}

Sum sum_of(Builder& builder, const std::vector<Addend>& small, std::vector<Addend> large, DType small_type,
           bool is_backward) {
  if (large.size() == 3) join_last_two(builder, large);
  std::vector<Addend> products = small;
  for (const Addend& addend : large) {
    const std::optional<Addend> both = products.size() > small.size() ? paired(products.back(), addend) : std::nullopt;
    if (both) products.pop_back();
    products.push_back(both.value_or(addend));
  }
  if (small.size() == 1 && products.size() == 2) {
    if (const std::optional<Addend> both = paired(products[1], products[0])) products = {*both};
  }

  std::optional<TensorView> earlier;
  for (std::size_t i = 0;; ++i) {
    const auto& [a, b, scale, mask] = products[i];
    Sum sum{{.arguments = {a, b}}, acc(), is_backward};
    if (scale) sum.value = sum.value * sum.pass.take("unit", *scale);
    if (mask) sum.value = sum.value * sum.pass.take("keep", *mask);
    if (earlier) sum.value = sum.value + sum.pass.take("earlier", *earlier);
    if (i + 1 == products.size()) return sum;
    earlier = builder.empty(i < small.size() ? small_type : DType::float32, {a.shape()[0], b.shape()[1]});
    sum.pass.store(sum.value, *earlier);
    sum.run(builder);
  }
}

}  // namespace gemmsmith::recipes
