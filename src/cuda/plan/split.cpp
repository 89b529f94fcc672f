#include "cuda/plan/split.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/plan/map_step.hpp"

namespace gemmsmith::cuda {

using problem::Matrix;
using problem::Product;

Product partial_product(const Product& product) {
  const epilogue::Program& whole = product.epilogue;
  const DType dtype = whole.acc_type == epilogue::Type::integer ? DType::int32 : DType::float32;
  Product partial = product;
  partial.epilogue = {.acc_lanes = whole.acc_lanes,
                      .acc_interleaved = whole.acc_interleaved,
                      .acc_type = whole.acc_type,
                      .inputs = {},
                      .code = {},
                      .stores = {},
                      .activations = {}};
  partial.inputs.clear();
  partial.outputs.clear();
  const std::int64_t columns = round_up(product.width, 4);
  for (int lane = 0; lane < whole.acc_lanes; ++lane) {
    partial.epilogue.code.push_back({.kind = epilogue::Instruction::Kind::acc, .type = whole.acc_type, .lane = lane});
    partial.epilogue.stores.push_back({{.dtype = dtype}, {lane}});
    partial.outputs.push_back(
        {problem::Slot::workspace, 0, dtype, product.rows, columns, columns, 1, problem::zeros_like(product.batch)});
  }
  return partial;
}

int usable_splits(const Product& product, int wanted) {
  const std::int64_t steps = step_count(product);
  return static_cast<int>(ceil_div(steps, ceil_div(steps, wanted)));
}

std::vector<Step> split_steps(const Fitted& fitted, int splits, Product& product, const Target& target) {
  const Product partial = partial_product(product);
  const int tile_width = fitted.kernel.config.tile_columns / product.epilogue.acc_lanes;
  const std::int64_t split_width = round_up(product.width, tile_width);
  if (split_width * splits > INT32_MAX)
    fail("'config' splits K in {}, which gives more than 2^31 columns of sums. Take fewer.", splits);
  Step multiply = hopper_step(fitted, partial, target, splits);
  multiply.geometry.split_width = split_width;

  std::vector<Matrix> partials;
  for (KernelTensor& output : std::span(multiply.tensors).last(partial.outputs.size())) {
    output.matrix.columns = split_width * splits;
    // A ragged row is in one group only.
    for (int axis = 0; axis < product.batch.size(); ++axis)
      output.matrix.batch_strides[axis] = product.is_ragged(problem::Groups::Axis::rows) ? 0 : 1;
    output.matrix = partials.emplace_back(problem::place_in_workspace(output.matrix, product));
  }
  Step finish = map_step(product, target, partials);
  finish.geometry.splits = multiply.geometry.splits;
  finish.geometry.split_width = split_width;
  finish.purpose = "add the parts in order, and apply the epilogue";
  return {multiply, finish};
}

}  // namespace gemmsmith::cuda
