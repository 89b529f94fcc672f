// Offsets and strides are linear in a tensor's stride. So each tensor is planned again with a gap of 16 bytes: if only
// such numbers change, the entry can compute them for any gap.

#include <fmt/ranges.h>

#include <array>
#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/launch.hpp"
#include "deploy/exported_product.hpp"
#include "deploy/rehearsal.hpp"

namespace gemmsmith::deploy {
namespace {

std::string initialiser_of(const device::Geometry& geometry) {
  const auto& [rows, width, depth, k_steps, first_k_steps, segment_depths, order, groups, offsets, indices,
               longest_first, tickets, splits, tile_width, stages, tile_height, early_blocks, early_bytes,
               weight_policy, folds, blocks] = geometry;
  const auto fold_words = std::bit_cast<std::array<device::u32, 2UL * device::FoldSizes::most>>(folds.of);
  const auto order_words = std::bit_cast<std::array<device::u32, sizeof order / sizeof(device::u32)>>(order);
  return fmt::format(
      "{{{}, {}, {}, {}, {}, {{{}}}, {{{}}}, {}, {{}}, {{}}, nullptr, nullptr, "
      "{{{}, Divisor::of({}), Divisor::of({}), {}, {}, {}}}, {}, {}, {}, {}, {}, {:#x}, {{{{{}}}}}}}",
      rows, width, depth, k_steps, first_k_steps, fmt::join(segment_depths, ", "), fmt::join(order_words, ", "), groups,
      splits.whole_tiles, splits.tiles.value, splits.parts.value, splits.steps, splits.long_parts, splits.patience,
      tile_width, stages, tile_height, early_blocks, early_bytes, weight_policy, fmt::join(fold_words, ", "));
}

/// The `data` and the `number` of a tensor's `Strided`.
std::string binding_of(const cuda::KernelTensor& tensor, const ExportedProduct& product) {
  const auto parameter = std::ranges::find(product.parameters, tensor.matrix.slot, &Parameter::slot);
  const std::string name = parameter != product.parameters.end() ? parameter->name : "scratch";
  if (tensor.access != cuda::Access::host_number) return fmt::format("at({}, $), 0", name);
  if (tensor.matrix.dtype == DType::float32) return fmt::format("at(nullptr, $), bits_of({})", name);
  return fmt::format("at(nullptr, $), u64(i64{{{}}} >> {})", name, 8 * tensor.matrix.offset);
}

/// An exported source keeps no memory of its own, so counters cost it workspace and a memset. It takes tickets only on
/// request, or where it needs counters anyway.
void add_launch(std::size_t index, bool is_dynamic, const ExportedProduct& product, LaunchCode& code) {
  const cuda::Step& step = code.plan.steps[index];
  const bool has_counters = step.needed_counters() > 0 || (step.takes_tickets && is_dynamic);
  const std::int64_t counters = has_counters ? std::max(step.needed_counters(), device::fixed_counters) : 0;
  const std::int64_t offset = round_up(static_cast<std::int64_t>(code.plan.workspace_bytes), alignof(device::Tickets));
  if (has_counters) code.plan.workspace_bytes = offset + counters * sizeof(device::u32);
  const cuda::Launch launch(step);
  std::string tensors, maps;
  for (std::size_t i = 0; const cuda::KernelTensor& tensor : step.tensors.all()) {
    const device::Strided& strided = launch.strides()[i++];
    tensors += fmt::format("\n        {{{}, $, $, {{$, $, $}}, $, $}},", binding_of(tensor, product));
    code.numbers.insert(code.numbers.end(), {tensor.matrix.offset, strided.row_stride, strided.column_stride,
                                             strided.batch_strides[0], strided.batch_strides[1],
                                             strided.batch_strides[2], strided.term_stride, tensor.matrix.terms_end});
  }
  for (const cuda::Launch::MapSpec& map : launch.maps()) {
    maps += fmt::format("\n        {{{}, {}, {}, {}, {}, {{{}}}, {{$, $, $, $}}, {{{}}}}},", map.tensor, map.origin,
                        map.type, map.rank, map.swizzle, fmt::join(map.sizes, ", "), fmt::join(map.box, ", "));
    code.numbers.insert(code.numbers.end(), std::begin(map.strides), std::end(map.strides));
  }
  const cuda::LaunchShape shape = step.launch_shape();
  code.text += fmt::format(R"(  {{
    // {}: {}
    static std::atomic<int> resident[most_devices];
    const std::initializer_list<Strided> tensors = {{{}}};
    const std::initializer_list<Map> maps = {{{}}};
    const Geometry geometry{};
    const Shape shape{{{}, {}, {}, {}, {}, {}, {}}};
    if (!launch(step{}::{}, resident[gpu], shape, geometry, tensors, maps, stream))
      return cuda_error;
  }}
)",
                           step.config, step.purpose, tensors, maps, initialiser_of(step.geometry),
                           launch.blocks(INT32_MAX), shape.threads, shape.shared_bytes, shape.cluster, shape.persistent,
                           shape.dependent && code.target.has_dependent_launch(),
                           has_counters ? fmt::format("{}, {}, at(scratch, {}), at(scratch, {})", step.takes_tickets,
                                                      counters, offset, step.join.offset)
                                        : "false, 0, nullptr, nullptr",
                           index, cuda::generate(step).name);
}

/// The code for one config, where the tensor `widened`, if any, has a gap.
LaunchCode planned(const ExportedProduct& product, const std::string& config, const Parameter* widened) {
  const Arguments arguments = product.arguments([&](const Parameter& each) {
    if (&each != widened) return each.value;
    TensorView tensor = *each.value.tensor();
    tensor.strides[each.is_column_major ? 1 : 0] += alignment / size_of(tensor.dtype);
    return Input(tensor);
  });
  Options options = product.call_options;
  options.config = config;
  Rehearsal rehearsal(product.options.arch, product.options.sms);
  rehearsal.add(ops::multiplying(product.epilogue, arguments, options), [&](const cuda::KernelSource& source) {
    return cuda::Kernel::get(source, rehearsal.target).cubin(false);
  });
  LaunchCode code{rehearsal.target, std::move(rehearsal.products)};
  const cuda::Request asked = cuda::parse_config(config);
  if (asked.family != nullptr && asked.family->form_of != nullptr)
    fail("'config' is {}, whose kernel cannot be exported. Leave it out, or use the library.", quoted_text(config));
  const bool is_dynamic = asked.strategy.dynamic == true;
  for (std::size_t index = 0; index < code.plan.steps.size(); ++index) add_launch(index, is_dynamic, product, code);
  return code;
}

bool differ_only_in_numbers(const LaunchCode& first, const LaunchCode& second) {
  const auto source = [](const cuda::Step& step) { return cuda::generate(step).text; };
  return first.text == second.text && first.plan.workspace_bytes == second.plan.workspace_bytes &&
         std::ranges::equal(first.plan.steps, second.plan.steps, {}, source, source);
}

}  // namespace

LaunchCode launch_code(ExportedProduct& product) {
  LaunchCode code = planned(product, product.call_options.config, nullptr);
  // The planner might prefer another config for other strides, although this one serves them.
  const std::string config = std::ranges::find_if(code.plan.steps, &cuda::Step::family)->config;
  std::vector<std::string> expressions(code.numbers.size());
  for (Parameter& each : product.parameters) {
    if (each.stride == 0) continue;
    const LaunchCode wider = planned(product, config, &each);
    each.may_have_gaps = differ_only_in_numbers(code, wider);
    for (std::size_t i = 0; each.may_have_gaps && i < expressions.size(); ++i) {
      if (const std::int64_t step = wider.numbers[i] - code.numbers[i])
        expressions[i] += fmt::format(" + {} * {}_gap", step, each.name);
    }
  }
  for (std::size_t i = 0; i < expressions.size(); ++i)
    code.text.replace(code.text.find('$'), 1, std::to_string(code.numbers[i]) + expressions[i]);
  return code;
}

}  // namespace gemmsmith::deploy
