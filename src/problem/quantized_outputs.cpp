#include "problem/quantized_outputs.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "epilogue/quantize.hpp"
#include "problem/operands.hpp"
#include "problem/scales.hpp"

namespace gemmsmith::problem {
namespace {

/// The blocks that a back end may find the scales of while it holds a tile.
std::optional<Block> tile_block(Format format) {
  if (packing_of(info_of(format).values) > 1) return std::nullopt;
  return Block{1, epilogue::quantizing_rule(format, false).columns};
}

class OutputPlacement {
 public:
  OutputPlacement(Product product, const Arguments& arguments, const Shapes& shapes, const Validated& problem)
      : arguments_(arguments), shapes_(shapes), problem_(problem), task_{std::move(product)} {}

  bool fits_in_tile(const QuantizedOutput& output) const {
    const Product& product = task_.product;
    const std::optional<Block> block = tile_block(output.format);
    if (!block) return false;
    const auto fits = [&](const epilogue::Store& store) {
      return store.port.argument != output.values ||
             (store.port.lanes == 1 && store.port.first * product.width % block->columns == 0);
    };
    return output.scales && !output.zero_point && output.block == block && shapes_.has_rows && shapes_.has_columns &&
           product.has_positions() && std::ranges::all_of(product.epilogue.stores, fits);
  }

  Task run(bool in_tile) && {
    for (const QuantizedOutput& output : problem_.epilogue.quantized_outputs()) {
      if (!output.scales) continue;
      if (in_tile && fits_in_tile(output)) {
        keep_in_tile(output);
      } else {
        defer(output);
      }
    }
    for (Quantization& quantization : task_.quantizations) quantization.workspace_bytes = task_.product.workspace_bytes;
    task_.product = with_merged_batch(std::move(task_.product));
    return std::move(task_);
  }

 private:
  Quantized tensor_of(const QuantizedOutput& output) const {
    return {arguments_.outputs[output.values], arguments_.outputs[output.values + 1], output.block};
  }

  /// The output at `position` as matrices in the shape of `output`'s values.
  Matrix part(const QuantizedOutput& output, int position, const Dims& batch) const {
    const Quantized tensor = tensor_of(output);
    const int slot = Slot::first_output + position;
    Matrix matrix = position == output.values
                        ? values_matrix(tensor, slot, batch)
                        : scales_matrix(arguments_.outputs[position], slot, tensor.shape(), output.block, batch);
    matrix.zero_unused_rows = arguments_.offsets && problem_.options.zero_unused_rows[position];
    return matrix;
  }

  void keep_in_tile(const QuantizedOutput& output) {
    Product& product = task_.product;
    product.output_scales.resize(product.outputs.size(), {.batch_strides = zeros_like(product.batch)});
    const Matrix scales = part(output, output.values + 1, product.batch);
    for (std::size_t i = 0; i < product.outputs.size(); ++i) {
      const epilogue::Port& port = product.epilogue.stores[i].port;
      if (port.argument == output.values) product.output_scales[i] = port_matrix(scales, port, product);
    }
  }

  void defer(const QuantizedOutput& output) {
    Product& product = task_.product;
    const Dims shape = tensor_of(output).shape();
    Dims padded = shape;
    if (!padded.empty()) padded[-1] = round_up(padded[-1], 4);
    TensorView source(nullptr, DType::float32, padded);
    source.shape = shape;
    const std::int64_t offset = product.reserve(element_count(padded) * size_of(source.dtype));

    Matrix stored = matrix_of(source, Slot::workspace, shapes_.axes_of(source), product.batch);
    stored.offset = offset;
    for (std::size_t i = 0; i < product.outputs.size(); ++i) {
      epilogue::Store& store = product.epilogue.stores[i];
      if (store.port.argument != output.values) continue;
      store.port.dtype = source.dtype;
      store.quantizing.reset();
      product.outputs[i] = port_matrix(stored, store.port, product);
    }
    if (element_count(arguments_.outputs[output.values + 1].shape) == 0) return;

    Quantization& job = task_.quantizations.emplace_back();
    job.batch = arguments_.offsets ? Dims{1} : Shapes().axes_of(source).batch;
    job.source = scales_matrix(source, Slot::workspace, shape, std::nullopt, job.batch);
    job.source.offset = offset;
    job.values = part(output, output.values, job.batch);
    job.scales = part(output, output.values + 1, job.batch);
    if (output.zero_point) job.zero_points = part(output, *output.zero_point, job.batch);
    const epilogue::NodeList& list = problem_.epilogue.graph().expanded;
    job.rule = epilogue::quantizing_rule(output.format, list.nodes[list.outputs[output.values]].operation.power_of_two);
    if (arguments_.offsets && product.groups) job.groups = product.groups->merged();
  }

  const Arguments& arguments_;
  const Shapes& shapes_;
  const Validated& problem_;
  Task task_;
};

}  // namespace

void place_quantizations(Product product, const Arguments& arguments, const Shapes& shapes, Validated& problem) {
  OutputPlacement placement(std::move(product), arguments, shapes, problem);
  const auto fits = [&](const QuantizedOutput& output) { return placement.fits_in_tile(output); };
  if (std::ranges::any_of(problem.epilogue.quantized_outputs(), fits))
    problem.in_tile = OutputPlacement(placement).run(/*in_tile=*/true);
  problem.task = std::move(placement).run(/*in_tile=*/false);
}

}  // namespace gemmsmith::problem
