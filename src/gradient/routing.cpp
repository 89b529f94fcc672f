#include "gradient/routing.hpp"

#include <fmt/format.h>

namespace gemmsmith::gradient {

using work::Builder;

void of_row_sum(Builder& builder, const work::RowSumCall& call, const TensorView& cotangent,
                const std::optional<TensorView>& to_terms, const std::optional<TensorView>& to_weights) {
  const auto matrix = [&](const TensorView& tensor) { return builder.reshape(tensor, as_rows(tensor.shape)); };
  const TensorView rows = matrix(call.rows);
  const TensorView by_row = call.scatters ? cotangent : call.terms,
                   by_token = matrix(call.scatters ? call.terms : cotangent);
  const std::optional<TensorView> weights = call.weights ? std::optional(matrix(*call.weights)) : std::nullopt;
  if (to_terms && call.scatters) builder.combine(by_row, rows, weights, builder.place_for(*to_terms, by_token.shape));
  if (to_terms && !call.scatters)
    builder.scatter(by_token, rows, weights, builder.place_for(*to_terms, by_row.shape, /*is_dense=*/true));
  if (!to_weights) return;
  const TensorView chosen = builder.empty(by_row.dtype, {rows.shape[0], rows.shape[1], by_row.shape[1]});
  builder.combine(by_row, with_axis(rows, -1), {}, chosen);
  // A skipped slot gets 0 even from a cotangent of NaN. Picking from a column of ones shows which those are.
  const TensorView one = builder.empty(DType::float32, {1, 1}), is_live = builder.empty(DType::float32, rows.shape);
  builder.map("1.0", {}, one);
  builder.combine(expanded(one, {by_row.shape[0], 1}), with_axis(rows, -1), {}, with_axis(is_live, -1));
  builder.map(Epilogue::parse("sum(where(is_live > 0, left * right, 0.0), axis=-1)", builder.name),
              {with_axis(is_live, -1), chosen, with_axis(by_token, -2)}, {builder.place_for(*to_weights, rows.shape)},
              chosen.shape);
}

void of_route(Builder& builder, const TensorView& logits, RouteOptions options, const TensorView& cotangent,
              const TensorView& target) {
  const TensorView scores = builder.reshape(logits, as_rows(logits.shape));
  const TensorView dy = builder.reshape(cotangent, as_rows(cotangent.shape));
  const auto floats = [&](const Dims& shape) { return builder.empty(DType::float32, shape); };
  const float scale = std::exchange(options.scale, 1);
  const auto choose = [&](bool renormalizes) {
    const Routing routing{builder.empty(DType::int32, dy.shape), floats(dy.shape)};
    RouteOptions how = options;
    how.renormalize = renormalizes;
    builder.route(scores, routing, how);
    return routing;
  };
  const auto [ids, weights] = choose(options.renormalize);
  const bool is_linear = options.softmax == Softmax::none && !options.sigmoid;
  const bool is_of_chosen = options.renormalize || options.softmax == Softmax::after;

  // A sigmoid's derivative is itself times that of minus the logit. The last pass has the latter.
  const TensorView mean = floats({dy.shape[0], 1}), total = floats({dy.shape[0], 1}), terms = floats(dy.shape);
  builder.map(Epilogue::parse("sum(w * dy, axis=-1, keepdims=True), sum(chosen, axis=-1, keepdims=True)", builder.name),
              {weights, dy, is_linear && options.renormalize ? choose(false).weights : weights}, {mean, total},
              dy.shape);
  const std::string_view term = !is_linear            ? is_of_chosen ? "w * (dy - mean)" : "w * dy"
                                : options.renormalize ? "(dy - mean) / total"
                                                      : "dy";
  builder.map(fmt::format("inputs w, dy, mean, total; {}", term), {weights, dy, mean, total}, terms);

  // Each pass puts the terms of a few choices in their columns. An epilogue has no room for many.
  constexpr std::int64_t choices_a_pass = 4;
  const auto column = [](const TensorView& tensor, std::int64_t index) { return sliced(tensor, 1, index, 1); };
  std::string text = "0.0";
  std::vector<Input> inputs;
  if (options.softmax == Softmax::before && !is_of_chosen) {
    const TensorView all = floats(mean.shape);
    builder.map(Epilogue::parse("logsumexp(logit, axis=-1, keepdims=True)", builder.name), {scores}, {all},
                scores.shape);
    text = "-mean * exp(logit - all)";
    inputs = {mean, scores, all};
  }
  for (std::int64_t j = 0; j < dy.shape[1]; ++j) {
    text += fmt::format(" + where(column() == id{0}, term{0}, 0.0)", j % choices_a_pass);
    inputs.insert(inputs.end(), {column(ids, j), column(terms, j)});
    const bool is_last = j + 1 == dy.shape[1];
    if (!is_last && (j + 1) % choices_a_pass != 0) continue;
    if (is_last && scale != 1) text = fmt::format("({}) * {:.9e}", text, double{scale});
    if (is_last && options.sigmoid) text = fmt::format("({}) * sigmoid(-logit)", text), inputs.emplace_back(scores);
    const TensorView sums = is_last ? builder.place_for(target, scores.shape) : floats(scores.shape);
    builder.map(std::exchange(text, "sums"), std::exchange(inputs, {sums}), sums);
  }
}

}  // namespace gemmsmith::gradient
