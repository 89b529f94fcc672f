#include "cuda/codegen/source.hpp"

#include <algorithm>

namespace gemmsmith::cuda {
namespace {

KernelParts parts_of(const Skeleton& skeleton, std::string name, int threads, std::string_view parameters) {
  std::string signature = fmt::format("__global__ void __launch_bounds__({}, {}) {}({})", threads,
                                      skeleton.blocks_per_sm, name, parameters);
  return {std::move(name), "cuda/device/" + skeleton.header,
          fmt::format("struct Config {{\n{}}};\n\n", skeleton.members), std::move(signature)};
}

KernelSource joined(const KernelParts& parts, std::string_view macros = {}) {
  return {parts.name,
          fmt::format("{}#include \"{}\"\n\nnamespace gemmsmith::device {{\n\n{}extern \"C\" {} {{\n{}}}\n\n"
                      "}}  // namespace gemmsmith::device\n",
                      macros, parts.header, parts.types, parts.signature, parts.body)};
}

std::string name_of(const Step& step) {
  std::string name = fmt::format("gemmsmith_{}{}", step.kernel.name, step.kernel.variant);
  for (const std::string& activation : step.product.epilogue.activations) name += "_" + activation;
  return name;
}

/// Their names end in `suffix`.
std::string parameters_of(const Step& step, std::string_view suffix = {}) {
  return fmt::format(
      "\n    const __grid_constant__ Geometry geometry{2}, const __grid_constant__ Array<Strided, {0}> tensors{2},"
      "\n    const __grid_constant__ Array<TensorMap, {1}> maps{2}",
      step.tensors.all().size(),
      step.tensors.count_maps(&KernelTensor::box) + step.tensors.count_maps(&KernelTensor::edge), suffix);
}

/// Each step has a namespace, parameters and blocks of its own.
KernelSource generate_side_by_side(const Step& first) {
  std::string parameters, types, body;
  for (std::size_t i = 0; i <= first.beside.size(); ++i) {
    const Step& step = i == 0 ? first : first.beside[i - 1];
    parameters += (i == 0 ? "" : ",") + parameters_of(step, std::to_string(i));
    types += fmt::format("namespace part{0} {{\n\n{1}}}  // namespace part{0}\n\n", i, generate_parts(step).types);
    body += fmt::format(
        "  {2}return {0}_kernel<part{1}::Config, part{1}::Epilogue>({{geometry{1}, tensors{1}.items, "
        "maps{1}.items}});\n",
        step.kernel.name, i,
        i < first.beside.size() ? fmt::format("if (blockIdx.x < geometry{}.blocks.end)\n    ", i) : "");
  }
  KernelParts parts = parts_of(first.kernel, fmt::format("{}_x{}", name_of(first), 1 + first.beside.size()),
                               first.shape.threads, parameters);
  parts.types = std::move(types);
  parts.body = std::move(body);
  return joined(parts, "#define GEMMSMITH_SIDE_BY_SIDE\n");
}

}  // namespace

KernelParts generate_parts(const Step& step) {
  const Skeleton& skeleton = step.kernel;
  KernelParts parts = parts_of(skeleton, name_of(step), step.shape.threads, parameters_of(step));
  parts.types += epilogue_source(step) + "\n";
  const Skeleton::Model model = skeleton.model.value_or(Skeleton::Model());
  parts.body = fmt::format("{}  {}_kernel<Config, Epilogue>({{geometry, tensors.items, maps.items}});\n{}",
                           model.before, skeleton.name, model.after);
  return parts;
}

KernelSource generate(const Step& step) {
  if (!step.beside.empty()) return generate_side_by_side(step);
  const std::optional<Skeleton::Model>& model = step.kernel.model;
  if (!model) return joined(generate_parts(step));
  KernelSource source =
      joined(generate_parts(step), fmt::format("#define GEMMSMITH_MODEL\n#include \"cuda/model/{}\"\n", model->header));
  source.is_modelled = true;
  return source;
}

KernelSource plain_source(const Skeleton& skeleton, std::string_view parameters, int threads) {
  KernelParts parts = parts_of(skeleton, fmt::format("gemmsmith_{}{}", skeleton.name, skeleton.variant), threads,
                               fmt::format("const __grid_constant__ {} parameters", parameters));
  parts.body = fmt::format("  {}_kernel<Config>(parameters);\n", skeleton.name);
  return joined(parts);
}

std::span<const Header> device_headers(bool with_model) {
  static constexpr Header headers[] = {
#include "device_headers.inc"
  };
  const auto is_model = [](const Header& header) { return std::string_view(header.name).starts_with("cuda/model/"); };
  return {headers, with_model ? std::end(headers) : std::ranges::find_if(headers, is_model)};
}

}  // namespace gemmsmith::cuda
