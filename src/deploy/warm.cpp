// `warm`: reads one line of a list of problems, and compiles the kernels that its call would launch.

#include <algorithm>
#include <array>
#include <ranges>

#include "core/arithmetic.hpp"
#include "cuda/routing.hpp"
#include "cuda/sparse24.hpp"
#include "cuda/tile_cast.hpp"
#include "deploy/rehearsal.hpp"
#include "gemmsmith/deploy.hpp"

namespace gemmsmith {
namespace {

using problem::Fields;

/// Only a tensor with gaps can have axes that do not merge.
bool has_gaps(const TensorView& tensor) {
  return tensor.strides != TensorView(nullptr, tensor.dtype, tensor.shape).strides;
}

DType type_among(const TensorView& tensor, std::string_view name, std::initializer_list<DType> types) {
  if (std::ranges::find(types, tensor.dtype) == types.end())
    fail("'{}' is {}, which the call does not take. Record the list again.", name, to_string(tensor.dtype));
  return tensor.dtype;
}

/// The job of a line. The kernels of one that has no parts go to `sources`.
ops::Job job_of(Fields& fields, std::vector<cuda::KernelSource>& sources) {
  const std::string& call = fields.call();
  if (call == "product")
    return {{}, {}, [problem = fields.problem()](const auto& gpu) { return ops::parts_of(problem.validated(), gpu); }};
  const Options options{.max_sms = fields.number("max_sms", 1, INT32_MAX)};
  const auto take = [&](const char* name) { return fields.tensor(name); };
  if (call == "combine")
    return ops::combining(take("y_rows"), take("rows"), fields.optional_tensor("weights"), take("out"), options,
                          fields.optional_tensor("residual"), fields.number("token_stride", 0, INT32_MAX).value_or(0))
        .value_or(ops::Job());
  if (call == "dequantize") return ops::dequantizing(fields.quantized("x"), take("out"));
  if (call == "pack") {
    std::optional<ops::Reordering> reordering;
    if (const std::optional<int> axis = fields.number("axis", -2, -1))
      reordering = {*axis, fields.number("fragment_order", 0, 1) == 1};
    return ops::packing(take("b"), take("out"), reordering);
  }
  if (call == "quantize") {
    const Scaling found = fields.number("power_of_two", 0, 1) == 1 ? Scaling::power_of_two : Scaling::fitted;
    return ops::quantizing(take("x"), fields.quantized("out"),
                           fields.number("given", 0, 1) == 1 ? Scaling::given : found, options);
  }
  if (call == "route") {
    const std::array x = {take("logits"), take("ids"), take("weights")};
    ops::routing(x[0], {x[1], x[2]}, {});
    const bool steered = fields.number("steered", 0, 1) == 1;
    for (const bool nested : {false, x[0].shape.size() > 2 && std::ranges::any_of(x, has_gaps)})
      sources.push_back(cuda::route_source(x[0].dtype, x[0].shape[-1], nested, steered));
  } else if (call == "sort_by_expert") {
    const TensorView ids = take("ids"), offsets = take("offsets"), rows = take("rows");
    ops::sorting(ids, {offsets, {nullptr, DType::int32, {element_count(ids.shape)}, ids.device}, {}, rows});
    for (const bool nested : {false, has_gaps(ids) || has_gaps(rows)})
      sources.insert(sources.end(), {cuda::few_slots_source(ids.dtype, offsets.shape[0] - 1, nested),
                                     cuda::sort_source(ids.dtype, nested)});
  } else if (call == "scatter") {
    const std::initializer_list<DType> floats = {DType::float32, DType::bfloat16, DType::float16};
    sources.push_back(
        cuda::scatter_source(type_among(take("terms"), "terms", floats), type_among(take("out"), "out", floats)));
  } else if (call == "cast") {
    const auto type = [&](const char* name, std::initializer_list<DType> types) {
      return type_among({nullptr, parse_dtype(fields.text(name)), {}}, name, types);
    };
    const cuda::CastKernel kernel{type("from", {DType::float32, DType::bfloat16, DType::float16}),
                                  type("to", {DType::float8_e4m3fn, DType::float8_e5m2}),
                                  static_cast<device::CastScaling>(fields.number("scaling", 0, 3).value_or(0)),
                                  fields.number("ways", 1, 3).value_or(3),
                                  fields.number("in_vectors", 0, 1) == 1,
                                  fields.number("fingerprints", 0, 1) == 1,
                                  fields.number("rounds", 0, 1) == 1};
    sources.push_back(kernel.source());
  } else if (call == "put") {
    sources.push_back(cuda::put_source());
  } else if (call == "sparse24") {
    const std::initializer_list<DType> types = {DType::bfloat16, DType::float16, DType::float8_e4m3fn,
                                                DType::float8_e5m2, DType::int8};
    sources.push_back(cuda::sparse24_source(type_among(take("values"), "values", types)));
  } else {
    fail(
        "the call is {}, but must be product, route, sort_by_expert, combine, scatter, put, quantize, cast, "
        "dequantize, pack or sparse24.",
        quoted_text(call));
  }
  return {};
}

}  // namespace

std::vector<std::size_t> warm(std::string_view line, std::string_view arch, std::optional<int> sms) {
  std::vector<std::size_t> hashes;
  deploy::Rehearsal rehearsal(arch, sms);
  // A kernel that spills is kept too, so that a process with no compiler also passes over it.
  const auto stored = [&](const cuda::KernelSource& source) {
    hashes.push_back(std::hash<std::string>()(source.text));
    return &cuda::Kernel::get(source, rehearsal.target).stored();
  };
  std::vector<ops::Job> jobs;
  for (const auto entry : std::views::split(line, problem::side_by_side_mark)) {
    if (jobs.size() == problem::most_side_by_side)
      fail("the line has more than {} calls side by side. Record the list again.", problem::most_side_by_side);
    Fields fields(std::string_view(entry.begin(), entry.end()));
    jobs.push_back(job_of(fields, rehearsal.others));
    fields.finish();
  }
  if (jobs.empty()) fail("the line is empty, but must name a call.");
  if (const std::optional<ops::SideBySide> all = ops::side_by_side(jobs, rehearsal.target)) {
    rehearsal.add(all->products, all->options, stored);
  } else {
    for (const ops::Job& job : jobs) rehearsal.add(job, stored);
  }
  for (const cuda::Step& step : rehearsal.products.steps) stored(cuda::generate(step));
  for (const cuda::KernelSource& source : rehearsal.others) stored(source);
  return hashes;
}

}  // namespace gemmsmith
