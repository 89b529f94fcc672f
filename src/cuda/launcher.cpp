#include "cuda/launcher.hpp"

#include <fmt/format.h>

namespace gemmsmith::cuda {

KernelSource plain_source(std::string_view kernel, const std::string& name, std::string_view members,
                          std::string_view parameters, int threads, int resident) {
  return {name, fmt::format(R"(#include "{0}.cuh"

namespace gemmsmith::device {{

struct Config {{
{1}}};

extern "C" __global__ void __launch_bounds__({2}, {5}) {3}(const __grid_constant__ {4} parameters) {{
  {0}_kernel<Config>(parameters);
}}

}}  // namespace gemmsmith::device
)",
                            kernel, members, threads, name, parameters, resident)};
}

}  // namespace gemmsmith::cuda
