#include "cuda/plan/common/split.hpp"

#include <algorithm>
#include <limits>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace gemmsmith::cuda {

using problem::Matrix;
using problem::Product;

Product partial_product(const Product& product) {
  const epilogue::Program& whole = product.epilogue;
  const DType dtype = whole.acc_type == epilogue::Type::integer ? DType::int32 : DType::float32;
  Product partial = product;
  partial.epilogue = {whole.acc_lanes, whole.acc_interleaved, whole.acc_type, {}, {}, {}, {}};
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
  const std::int64_t steps = k_step_count(product);
  return static_cast<int>(ceil_div(steps, ceil_div(steps, wanted)));
}

bool may_split(const Product& product) {
  return !product.batch_invariant && !is_quantizing(product) && k_step_count(product) >= 8;
}

Cost fastest_split(const Sizes& sizes, int operand_bytes, double room,
                   const std::function<double(const Sizes&)>& one_launch) {
  // As many splits as fill one wave, or a few, if each keeps 4 k steps.
  const double most =
      std::clamp(static_cast<double>(sizes.depth * operand_bytes) / (4 * device::line_bytes), 2.0, 256.0);
  Cost best{std::numeric_limits<double>::infinity(), 2};
  for (const double waves : {0.25, 0.5, 1.0, 2.0, 3.0}) {
    const auto splits = static_cast<int>(std::clamp(waves * room, 2.0, most));
    const auto sums = static_cast<double>(sizes.batch * splits * sizes.rows * sizes.columns);
    const double time = one_launch({sizes.batch * splits, sizes.rows, sizes.columns, ceil_div(sizes.depth, splits)}) +
                        split_launch + per_split * splits + 4 * sums / memory_bytes_per_microsecond;
    if (time < best.microseconds) best = {time, splits};
  }
  return best;
}

Step add_partials(Step& multiply, Product& product, const Target& target) {
  const std::int64_t splits = multiply.geometry.splits.value;
  const std::int64_t split_width = round_up(product.width, multiply.tile_width);
  if (split_width * splits > INT32_MAX)
    fail("'config' splits K in {}, which gives more than 2^31 columns of sums. Take fewer.", splits);
  multiply.geometry.split_width = split_width;

  std::vector<Matrix> partials;
  for (KernelTensor& output : multiply.tensors.outputs) {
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
  return finish;
}

}  // namespace gemmsmith::cuda
