#include "work/runs.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "epilogue/graph.hpp"
#include "problem/outputs.hpp"
#include "problem/shapes.hpp"

namespace gemmsmith::work {
namespace {

bool has_many_parts(const Operand& operand) {
  return operand.continuation() != nullptr && operand.continuation()->next != nullptr;
}

/// Whether each column of the outputs follows from that column of the product and of the inputs, wherever it lies.
bool is_columnwise(const Epilogue& epilogue) {
  using enum epilogue::Operation::Kind;
  return std::ranges::all_of(epilogue.graph().expanded.nodes, [](const epilogue::Node& node) {
    const auto kind = node.operation.kind;
    return kind == acc || kind == input || kind == constant || kind == row || kind == function ||
           (kind == cast && node.operands.size() == 1);
  });
}

/// The same product with no epilogue, into a temporary that holds its sums exactly.
ProductCall sums_of(Builder& builder, ProductCall call) {
  Arguments& arguments = call.arguments;
  call.epilogue = Epilogue({}, {acc()}, builder.name);
  call.options.zero_unused_rows.reset();
  arguments.inputs.clear();
  const OutputSpec spec = infer_outputs(call.epilogue, arguments).front();
  arguments.outputs = {builder.empty(spec.dtype == DType::int32 ? DType::int32 : DType::float32, spec.shape)};
  return call;
}

/// Has the call add `sums` to its product, before its epilogue.
void add_earlier_sums(ProductCall& call, const TensorView& sums) {
  const std::vector<std::string> taken = call.epilogue.inputs();
  if (std::ssize(taken) == epilogue::max_inputs) {
    fail("the epilogue has {} inputs, but with a concat of more than two parts it needs room for another. Join them.",
         taken.size());
  }
  std::string name = "sums";
  while (std::ranges::count(taken, name) != 0) name += '_';
  std::vector<Value> names(taken.size(), acc());
  std::ranges::transform(taken, names.begin(), [](const std::string& own) { return input(own); });
  const Value earlier = input(name);
  const std::vector<Value> outputs = call.epilogue.apply(acc() + earlier, names);
  names.push_back(earlier);
  call.epilogue = Epilogue(names, outputs, call.epilogue.graph().name);
  call.arguments.inputs.emplace_back(sums);
}

void launch(Builder& builder, const ProductCall& call) { builder.product(call.epilogue, call.arguments, call.options); }

/// Two segments of K at a time. Each launch adds the sums of the one before, and the last runs the epilogue.
void in_runs_along_k(Builder& builder, const ProductCall& call) {
  const Operand &a = call.arguments.a, &b = call.arguments.b;
  ProductCall run = call;
  if (kind_of(a) != "dense" || kind_of(b) != "dense" || b.shape().size() < 2 || call.arguments.k_offsets) {
    if (has_many_parts(a)) run.arguments.a = joined_copy(builder, a);
    if (has_many_parts(b) && joint_of(b) == -2) run.arguments.b = joined_copy(builder, b);
    return launch(builder, run);
  }
  std::set<std::int64_t> ends;
  for (std::int64_t end = 0; const Operand& part : parts_of(a)) ends.insert(end += part.shape()[-1]);
  for (std::int64_t end = 0; const Operand& part : joint_of(b) == -2 ? parts_of(b) : std::vector<Operand>())
    ends.insert(end += part.shape()[-2]);
  ends.erase(0);
  if (ends.empty()) {
    run.arguments.a = parts_of(a).front();
    if (joint_of(b) == -2) run.arguments.b = parts_of(b).front();
    return launch(builder, run);
  }
  std::optional<TensorView> sums;
  for (std::int64_t first = 0; !ends.empty();) {
    if (ends.size() > 1) ends.erase(ends.begin());
    const std::int64_t count = ends.extract(ends.begin()).value() - first;
    run = call;
    run.arguments.a = range_of(a, -1, first, count);
    run.arguments.b = range_of(b, -2, first, count);
    first += count;
    if (!ends.empty()) run = sums_of(builder, run);
    if (sums) add_earlier_sums(run, *sums);
    launch(builder, run);
    sums = run.arguments.outputs.front();
  }
}

/// For a columnwise epilogue. Two neighbours of one width are the panels of one product, and all run side by side.
void in_runs_along_n(Builder& builder, const ProductCall& call) {
  const std::vector<Operand> parts = parts_of(call.arguments.b);
  const std::int64_t width = shape_of(call.arguments.b)[-1];
  // What is due once an output has been written waits for the last run.
  std::vector<decltype(Root::contribution)> due;
  due.reserve(call.arguments.outputs.size());
  for (const TensorView& output : call.arguments.outputs)
    due.push_back(std::exchange(builder.root(output).contribution, {}));
  std::vector<ProductCall> runs;
  std::int64_t first = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    ProductCall& run = runs.emplace_back(call);
    run.arguments.b = parts[i];
    if (i + 1 < parts.size() && parts[i + 1].shape()[-1] == parts[i].shape()[-1]) {
      run.arguments.b = joined({parts[i], parts[i + 1]}, -1);
      ++i;
    }
    const std::int64_t count = shape_of(run.arguments.b)[-1];
    for (Input& given : run.arguments.inputs) {
      const TensorView* tensor = given.tensor();
      if (tensor == nullptr || tensor->shape.size() < (given.is_per_group() ? 2 : 1) || tensor->shape[-1] != width)
        continue;
      const TensorView columns = sliced(*tensor, -1, first, count);
      given = given.is_per_group() ? per_group(columns) : Input(columns);
    }
    for (TensorView& output : run.arguments.outputs) output = sliced(output, -1, first, count);
    first += count;
  }
  builder.side_by_side(static_cast<int>(runs.size()), [&](int i) { launch(builder, runs[i]); });
  for (const auto& contribution : due) {
    if (contribution) builder.contribute(contribution->first, contribution->second);
  }
}

/// Any other epilogue is a pass of its own over the sums.
void through_sums(Builder& builder, const ProductCall& call) {
  const ProductCall product = sums_of(builder, call);
  in_runs_along_n(builder, product);
  const TensorView& sums = product.arguments.outputs.front();
  ProductCall pass = call;
  add_earlier_sums(pass, sums);
  pass.options.config.clear();
  pass.arguments = builder.alone(pass.arguments.inputs, sums.shape, {call.arguments.offsets, call.arguments.k_offsets});
  pass.arguments.outputs = call.arguments.outputs;
  for (Operand* operand : {&pass.arguments.a, &pass.arguments.b}) {
    if (sums.dtype == DType::int32) *operand = TensorView(nullptr, DType::int8, operand->shape(), builder.device);
  }
  launch(builder, pass);
}

}  // namespace

bool needs_runs(const ProductCall& call) {
  const Operand& b = call.arguments.b;
  if (has_many_parts(call.arguments.a) || has_many_parts(b)) return true;
  if (b.continuation() == nullptr || joint_of(b) != -1 || b.shape().size() < 2) return false;
  return b.shape()[-1] != b.continuation()->shape()[-1] && is_columnwise(call.epilogue);
}

void multiply_in_runs(Builder& builder, const ProductCall& call) {
  const epilogue::Graph& graph = call.epilogue.graph();
  problem::check_outputs(graph, call.arguments, problem::infer_shapes(graph, call.arguments));
  if (has_many_parts(call.arguments.a) || joint_of(call.arguments.b) == -2) return in_runs_along_k(builder, call);
  is_columnwise(call.epilogue) ? in_runs_along_n(builder, call) : through_sums(builder, call);
}

Arguments as_one_launch(Arguments arguments) {
  for (Operand* operand : {&arguments.a, &arguments.b}) {
    if (!has_many_parts(*operand)) continue;
    const TensorView &values = operand->values(), &a = arguments.a.values();
    const DType dtype = kind_of(*operand) == "dense" ? values.dtype : size_of(a.dtype) > 1 ? a.dtype : DType::bfloat16;
    *operand = TensorView(nullptr, dtype, shape_of(*operand), values.device);
  }
  return arguments;
}

TensorView joined_copy(Builder& builder, const Operand& operand) {
  const int joint = joint_of(operand);
  const TensorView whole = builder.empty(operand.values().dtype, shape_of(operand));
  for (std::int64_t start = 0; const Operand& part : parts_of(operand)) {
    const std::int64_t count = part.shape()[joint];
    const TensorView place = sliced(whole, joint, std::exchange(start, start + count), count);
    // A conversion to fp8 would saturate infinities.
    size_of(whole.dtype) == 1 ? builder.add({ops::packing(part.values(), place)})
                              : builder.map("part", {part.values()}, place);
  }
  return whole;
}

}  // namespace gemmsmith::work
