#include "ops/deployment.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/backend.hpp"
#include "cuda/offsets.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/quantize_plan.hpp"
#include "cuda/routing.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/sparse24.hpp"
#include "ops/jobs.hpp"
#include "problem/problem_list.hpp"
#include "problem/ragged.hpp"

namespace gemmsmith::detail {
namespace {

using problem::Fields;

/// Plans calls as a GPU would, and collects what it would launch.
class Rehearsal {
 public:
  /// `compiled` gives a kernel's code, if there can be any.
  using Compiler = std::function<const cuda::Cubin*(const cuda::KernelSource&, const cuda::Target&)>;

  Rehearsal(std::string_view architecture, std::optional<int> sms, Compiler compiled)
      : target(cuda::typical_target(architecture)), compiled_(std::move(compiled)) {
    target.sms = sms.value_or(target.sms);
  }

  void add(const problem::Validated& problem) {
    if (problem.offsets_check) others.push_back(cuda::check_offsets_source());
    for (const problem::Preparation& preparation : problem.preparations) {
      Options options = problem.options;
      if (preparation.product.depth > 0) options.config.clear();
      add(preparation.product, options);
    }
    const bool in_tile =
        problem.in_tile && cuda::quantizes_in_tile(problem.in_tile->product, problem.options, target.name());
    add(in_tile ? *problem.in_tile : problem.work, problem.options);
  }

  void add(const problem::Work& work, const Options& options) {
    add(work.product, options);
    for (const problem::Quantization& quantization : work.quantizations) {
      const cuda::QuantizePlan plan(quantization, target.limited_to(options.max_sms.value_or(target.sms)));
      for (const device::QuantizePhase phase : plan.phases()) others.push_back(plan.source(phase));
    }
  }

  void add(const problem::Product& product, const Options& options) {
    if (product.empty()) return;
    cuda::Steps plan = cuda::plan_steps(product, options, target, [&](const cuda::Step& step) {
      const cuda::Cubin* cubin = compiled_(cuda::generate(step), target);
      return cubin != nullptr && cuda::is_degraded(*cubin);
    });
    products.workspace_bytes = std::max(products.workspace_bytes, plan.workspace_bytes);
    products.add(std::move(plan.steps));
  }

  cuda::Target target;
  cuda::Steps products;
  std::vector<cuda::KernelSource> others;

 private:
  Compiler compiled_;
};

/// Only a tensor with gaps can have axes that do not merge.
bool has_gaps(const TensorView& tensor) {
  return tensor.strides != TensorView(nullptr, tensor.dtype, tensor.shape).strides;
}

DType type_among(const TensorView& tensor, std::string_view name, std::initializer_list<DType> types) {
  if (std::ranges::find(types, tensor.dtype) == types.end())
    fail("'{}' is {}, which the call does not take. Record the list again.", name, to_string(tensor.dtype));
  return tensor.dtype;
}

std::int64_t expert_count(const TensorView& tensor, std::string_view name, int extra) {
  const std::int64_t experts = tensor.shape.empty() ? 0 : tensor.shape[-1] - extra;
  if (experts < 1 || experts > problem::max_groups)
    fail("'{}' is {}, but there must be from 1 to {} experts.", name, to_string(tensor.shape), problem::max_groups);
  return experts;
}

void add_route(Fields& fields, std::vector<cuda::KernelSource>& sources) {
  const std::array tensors = {fields.tensor("logits"), fields.tensor("ids"), fields.tensor("weights")};
  const DType dtype = type_among(tensors[0], "logits", {DType::float32, DType::bfloat16, DType::float16});
  for (const bool nested : {false, tensors[0].shape.size() > 2 && std::ranges::any_of(tensors, has_gaps)})
    sources.push_back(cuda::route_source(dtype, expert_count(tensors[0], "logits", 0), nested));
}

void add_sort(Fields& fields, std::vector<cuda::KernelSource>& sources) {
  const std::array tensors = {fields.tensor("ids"), fields.tensor("rows")};
  const DType dtype = type_among(tensors[0], "ids", {DType::int32, DType::int64});
  const std::int64_t experts = expert_count(fields.tensor("offsets"), "offsets", 1);
  for (const bool nested : {false, std::ranges::any_of(tensors, has_gaps)}) {
    sources.push_back(cuda::few_slots_source(dtype, experts, nested));
    sources.push_back(cuda::sort_source(dtype, nested));
  }
}

void add_call(Fields& fields, Rehearsal& rehearsal) {
  const std::string& call = fields.call();
  if (call == "product") return rehearsal.add(fields.problem().validated());
  const Options options{.max_sms = fields.number("max_sms", 1, INT32_MAX)};
  if (call == "route") {
    add_route(fields, rehearsal.others);
  } else if (call == "sort_by_expert") {
    add_sort(fields, rehearsal.others);
  } else if (call == "combine") {
    rehearsal.add(ops::combine_job(fields.tensor("y_rows"), fields.tensor("rows"), fields.optional_tensor("weights"),
                                   fields.tensor("out")),
                  options);
  } else if (call == "scatter") {
    const std::initializer_list<DType> floats = {DType::float32, DType::bfloat16, DType::float16};
    rehearsal.others.push_back(cuda::scatter_source(type_among(fields.tensor("terms"), "terms", floats),
                                                    type_among(fields.tensor("out"), "out", floats)));
  } else if (call == "quantize") {
    const Scaling scaling = fields.number("given", 0, 1) == 1          ? Scaling::given
                            : fields.number("power_of_two", 0, 1) == 1 ? Scaling::power_of_two
                                                                       : Scaling::fitted;
    rehearsal.add(ops::quantize_job(fields.tensor("x"), fields.quantized("out"), scaling), options);
  } else if (call == "dequantize") {
    rehearsal.add(ops::dequantize_job(fields.quantized("x"), fields.tensor("out")), options);
  } else if (call == "pack") {
    rehearsal.add(ops::pack_job(fields.tensor("b"), fields.tensor("out")), options);
  } else if (call == "sparse24") {
    rehearsal.others.push_back(cuda::sparse24_source(
        type_among(fields.tensor("values"), "values",
                   {DType::bfloat16, DType::float16, DType::float8_e4m3fn, DType::float8_e5m2, DType::int8})));
  } else {
    fail(
        "the call is {}, but must be product, route, sort_by_expert, combine, scatter, quantize, dequantize, pack or "
        "sparse24.",
        quoted_text(call));
  }
  fields.finish();
}

std::string initialiser_of(const device::Geometry& geometry) {
  const auto& [rows, width, depth, k_steps, first_k_steps, segment_depths, order, groups, offsets, indices,
               longest_first, tickets, splits, split_steps, split_width, tile_width, stages, early_blocks, early_bytes,
               weight_policy] = geometry;
  const auto order_words = std::bit_cast<std::array<device::u32, sizeof order / sizeof(device::u32)>>(order);
  return fmt::format(
      "{{{}, {}, {}, {}, {}, {{{}}}, {{{}}}, {}, {{}}, {{}}, nullptr, nullptr, Divisor::of({}), {}, {}, {}, {}, {}, "
      "{}, "
      "{:#x}}}",
      rows, width, depth, k_steps, first_k_steps, fmt::join(segment_depths, ", "), fmt::join(order_words, ", "), groups,
      splits.value, split_steps, split_width, tile_width, stages, early_blocks, early_bytes, weight_policy);
}

/// `tickets` is where those lie in the workspace, or -1 if clusters are to take tiles in turn.
ExportedLaunch describe(const cuda::Step& step, const cuda::Target& target, std::int64_t tickets) {
  const cuda::Launch launch(step);
  cuda::KernelSource source = cuda::generate(step);
  const cuda::LaunchShape& shape = step.shape;
  ExportedLaunch exported{
      std::move(source.name),
      step.purpose,
      step.config,
      std::move(source.text),
      initialiser_of(step.geometry),
      {launch.blocks(INT32_MAX), shape.threads, shape.shared_bytes, shape.cluster, shape.persistent ? 1 : 0,
       shape.dependent && target.has_dependent_launch() ? 1 : 0, step.takes_tickets ? tickets : -1},
      {},
      {}};
  for (std::size_t i = 0; i < step.tensors.size(); ++i) {
    const problem::Matrix& matrix = step.tensors[i].matrix;
    const device::Strided& strided = launch.strides()[i];
    const bool is_number = step.tensors[i].access == cuda::Access::host_number;
    const int kind = !is_number ? 0 : matrix.dtype == DType::float32 ? 1 : 2;
    exported.tensors.push_back({matrix.slot, kind, matrix.offset, strided.row_stride, strided.column_stride,
                                strided.batch_strides[0], strided.batch_strides[1], strided.batch_strides[2],
                                strided.term_stride, matrix.terms_end, strided.block_rows.value,
                                strided.block_columns.value, strided.first_row, strided.first_column});
  }
  for (const cuda::Launch::MapSpec& map : launch.maps()) {
    std::vector<std::int64_t>& words = exported.maps.emplace_back();
    words = {static_cast<std::int64_t>(map.tensor), map.origin, map.type, map.rank, map.swizzle};
    words.insert(words.end(), std::begin(map.sizes), std::end(map.sizes));
    words.insert(words.end(), std::begin(map.strides), std::end(map.strides));
    words.insert(words.end(), std::begin(map.box), std::end(map.box));
  }
  return exported;
}

}  // namespace

std::vector<std::size_t> warm(std::string_view line, std::string_view architecture, std::optional<int> sms) {
  std::vector<std::size_t> hashes;
  // A kernel that spills is kept too, so that a process with no compiler passes over it likewise.
  const auto stored = [&](const cuda::KernelSource& source, const cuda::Target& target) {
    hashes.push_back(std::hash<std::string>()(source.text));
    return &cuda::Kernel::get(source, target).stored();
  };
  Rehearsal rehearsal(architecture, sms, stored);
  Fields fields(line);
  add_call(fields, rehearsal);
  for (const cuda::Step& step : rehearsal.products.steps) stored(cuda::generate(step), rehearsal.target);
  for (const cuda::KernelSource& source : rehearsal.others) stored(source, rehearsal.target);
  return hashes;
}

Exported export_launches(std::string_view line, std::string_view architecture, std::optional<int> sms) {
  Rehearsal rehearsal(architecture, sms, [](const cuda::KernelSource& source, const cuda::Target& target) {
    return cuda::Kernel::get(source, target).cubin(false);
  });
  const Problem problem = Fields(line).problem();
  rehearsal.add(problem.validated());
  Exported exported{rehearsal.target.capability, rehearsal.target.level(), rehearsal.products.workspace_bytes};
  // An exported source keeps no memory of its own, so tickets cost it workspace and a memset. It takes them on request.
  const std::string& config = problem.validated().options.config;
  std::int64_t tickets = -1;
  if (!config.empty() && cuda::parse_config(config).strategy.dynamic == true) {
    tickets = round_up(static_cast<std::int64_t>(exported.workspace_bytes), alignof(device::Tickets));
    exported.workspace_bytes = tickets + sizeof(device::Tickets);
  }
  for (const cuda::Step& step : rehearsal.products.steps)
    exported.launches.push_back(describe(step, rehearsal.target, tickets));
  return exported;
}

std::string_view device_header(std::string_view name) {
  for (const cuda::Header& header : cuda::device_headers()) {
    if (header.name == name) return header.text;
  }
  fail("kernels have no header {}.", quoted_text(name));
}

}  // namespace gemmsmith::detail
