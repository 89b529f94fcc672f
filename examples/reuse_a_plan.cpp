// The layer beneath the one-call forms: an epilogue from text, a plan that is made once, and a workspace of our own.

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <span>
#include <vector>

#include "gemmsmith/gemmsmith.hpp"

namespace gs = gemmsmith;

int main() try {
  constexpr std::int64_t m = 128, n = 256, k = 64;
  const gs::Device device = gs::default_device();
  const auto a = gs::Tensor::from_floats(std::vector<float>(m * k, 1), {m, k}, gs::DType::float16, device);
  const auto b = gs::Tensor::from_floats(std::vector<float>(k * n, 1), {k, n}, gs::DType::float16, device);

  const auto epilogue = gs::Epilogue::parse("z = alpha * acc; return z, cast(relu(z), float32)");
  gs::Arguments arguments{.a = a, .b = b, .inputs = {1.0}};
  std::vector<gs::Tensor> outputs;
  for (const gs::OutputSpec& spec : gs::infer_outputs(epilogue, arguments)) {
    arguments.outputs.push_back(outputs.emplace_back(spec.shape, spec.dtype, device));
  }

  const gs::Problem problem(epilogue, arguments);
  std::cout << gs::to_string(gs::explain(problem)) << '\n';
  const gs::Plan plan(problem);
  const gs::Tensor scratch({static_cast<std::int64_t>(plan.workspace_bytes() + 3) / 4}, gs::DType::float32, device);
  const std::span workspace(static_cast<std::byte*>(scratch.view().data), plan.workspace_bytes());

  // Numbers and addresses may change from run to run. Types, shapes and strides may not.
  for (const double alpha : {0.5, -2.0}) {
    arguments.inputs[0] = alpha;
    plan.run(arguments, workspace);
    std::cout << "alpha " << alpha << ": z = " << outputs[0].to_floats()[0]
              << ", relu(z) = " << outputs[1].to_floats()[0] << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
