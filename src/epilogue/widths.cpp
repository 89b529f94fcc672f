#include "epilogue/widths.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace gemmsmith::epilogue {
namespace {

using Kind = Operation::Kind;

struct Width {
  Quarters quarters = any_width;
  /// The input that the width comes from, for errors, or -1 for the product.
  int source = -1;
};

class Inference {
 public:
  Inference(const Graph& graph, std::int64_t n, std::span<const std::int64_t> input_columns)
      : graph_(graph), input_columns_(input_columns) {
    result_.n = n;
    result_.inputs.resize(input_columns.size(), any_width);
  }

  Widths run() && {
    widths_.reserve(graph_.expanded.nodes.size());
    for (const Node& node : graph_.expanded.nodes) {
      const Width width = widths_.emplace_back(width_of(node));
      if (width.quarters != any_width) result_.narrowest = std::min(result_.narrowest, width.quarters);
    }
    for (const int output : graph_.expanded.outputs) {
      result_.outputs.push_back(widths_[output].quarters == any_width ? product_width : widths_[output].quarters);
    }
    return std::move(result_);
  }

 private:
  Width width_of(const Node& node) {
    if (node.operation.kind == Kind::acc) return {product_width};
    if (node.operation.kind == Kind::input) return {result_.inputs[node.input] = input_width(node.input), node.input};
    Width width;
    for (const int operand : elementwise_operands(node)) width = meet(width, widths_[operand]);
    if (node.operation.kind == Kind::split) return split(width, node.operation.parts);
    if (node.operation.kind == Kind::join) return joined(width);
    return width;
  }

  Quarters input_width(int input) const {
    const std::int64_t columns = input_columns_[input];
    if (columns == 1 || (columns == 0 && result_.n == 0)) return any_width;
    for (const Quarters width : {1, 2, 4, 8}) {
      if (columns * product_width == result_.n * width) return width;
    }
    fail(
        "{}: '{}' has {} columns, but the product has {}. An input's last axis must be 1 or as long as the value that "
        "it meets. For one value per row, give it the shape (M, 1).",
        graph_.name, graph_.inputs[input], columns, result_.n);
  }

  std::string describe(const Width& width) const {
    return fmt::format("{} columns from {}", result_.columns(width.quarters),
                       width.source < 0 ? "the product" : "'" + graph_.inputs[width.source] + "'");
  }

  Width meet(const Width& a, const Width& b) const {
    if (a.quarters == any_width) return b;
    if (b.quarters != any_width && b.quarters != a.quarters) {
      fail("{}: a value with {} meets one with {}. Values that meet must be equally wide, or have one column.",
           graph_.name, describe(a), describe(b));
    }
    return a;
  }

  Width split(const Width& width, int parts) const {
    if (width.quarters != any_width && result_.columns(width.quarters) % parts != 0) {
      fail("{}: a value with {} cannot be split into {} equal parts. Make its width a multiple of {}.", graph_.name,
           describe(width), parts, parts);
    }
    if (width.quarters % parts != 0) {
      fail("{}: a split leaves less than a quarter of the product's width, which is the limit.", graph_.name);
    }
    return {width.quarters / parts, width.source};
  }

  Width joined(const Width& width) const {
    if (width.quarters > product_width) {
      fail("{}: a join gives more than twice the product's width, which is the limit. Use two outputs.", graph_.name);
    }
    return {width.quarters * 2, width.source};
  }

  const Graph& graph_;
  std::span<const std::int64_t> input_columns_;
  std::vector<Width> widths_;
  Widths result_;
};

}  // namespace

Widths infer_widths(const Graph& graph, std::int64_t n, std::span<const std::int64_t> input_columns) {
  return Inference(graph, n, input_columns).run();
}

}  // namespace gemmsmith::epilogue
