#include "cuda/codegen/source.hpp"

namespace gemmsmith::cuda {
namespace {

KernelParts parts_of(const Skeleton& skeleton, std::string name, int threads, std::string_view parameters) {
  std::string signature = fmt::format("__global__ void __launch_bounds__({}, {}) {}({})", threads,
                                      skeleton.blocks_per_sm, name, parameters);
  return {std::move(name), "cuda/device/" + skeleton.header,
          fmt::format("struct Config {{\n{}}};\n\n", skeleton.members), std::move(signature)};
}

KernelSource joined(const KernelParts& parts) {
  return {parts.name, fmt::format("#include \"{}\"\n\nnamespace gemmsmith::device {{\n\n{}extern \"C\" {} {{\n{}}}\n\n"
                                  "}}  // namespace gemmsmith::device\n",
                                  parts.header, parts.types, parts.signature, parts.body)};
}

}  // namespace

KernelParts generate_parts(const Step& step) {
  const Skeleton& skeleton = step.kernel;
  std::string name = fmt::format("gemmsmith_{}{}", skeleton.name, skeleton.variant);
  for (const std::string& activation : step.product.epilogue.activations) name += "_" + activation;
  const std::string parameters = fmt::format(
      "\n    const __grid_constant__ Geometry geometry, const __grid_constant__ Array<Strided, {}> tensors,"
      "\n    const __grid_constant__ Array<TensorMap, {}> maps",
      step.tensors.all().size(),
      step.tensors.count_maps(&KernelTensor::box) + step.tensors.count_maps(&KernelTensor::edge));
  KernelParts parts = parts_of(skeleton, std::move(name), step.shape.threads, parameters);
  parts.types += epilogue_source(step) + "\n";
  parts.body = fmt::format("  {}_kernel<Config, Epilogue>({{geometry, tensors.items, maps.items}});\n", skeleton.name);
  return parts;
}

KernelSource generate(const Step& step) { return joined(generate_parts(step)); }

KernelSource plain_source(const Skeleton& skeleton, std::string_view parameters, int threads) {
  KernelParts parts = parts_of(skeleton, fmt::format("gemmsmith_{}{}", skeleton.name, skeleton.variant), threads,
                               fmt::format("const __grid_constant__ {} parameters", parameters));
  parts.body = fmt::format("  {}_kernel<Config>(parameters);\n", skeleton.name);
  return joined(parts);
}

std::span<const Header> device_headers() {
  static constexpr Header headers[] = {
#include "device_headers.inc"
  };
  return headers;
}

}  // namespace gemmsmith::cuda
