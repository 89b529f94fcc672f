#include "cuda/quantize.hpp"

#include <vector>

#include "cuda/quantize_plan.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {
namespace {

using device::QuantizePhase;

class Quantizer final : public problem::Executable {
 public:
  Quantizer(QuantizePlan plan, int device) : plan_(std::move(plan)) {
    if (plan_.blocks() == 0) return;
    for (const QuantizePhase phase : plan_.phases())
      kernels_.emplace_back(plan_.source(phase), LaunchShape{plan_.team().threads()}, device);
  }

  std::size_t workspace_bytes() const override { return plan_.workspace_bytes(); }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    device::QuantizeParameters parameters = plan_.parameters(bindings);
    for (const Launchable& kernel : kernels_) kernel.run(plan_.blocks(), &parameters, stream);
  }

 private:
  QuantizePlan plan_;
  std::vector<Launchable> kernels_;
};

std::string purpose_of(QuantizePhase phase) {
  if (phase == QuantizePhase::both) return "quantize";
  return phase == QuantizePhase::measure ? "measure blocks that are too large to quantize in one launch"
                                         : "quantize the measured blocks";
}

}  // namespace

std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization, const Options& options,
                                             int device) {
  return std::make_unique<Quantizer>(QuantizePlan(quantization, supported_target(device).limited_to(options.max_sms)),
                                     device);
}

Explanation explain(const problem::Quantization& quantization, const Options& options, const Target& target) {
  const QuantizePlan plan(quantization, target.limited_to(options.max_sms));
  Explanation explanation{.arch = target.name(), .workspace_bytes = static_cast<std::size_t>(plan.workspace_bytes())};
  const std::string config = fmt::format("quantize-{}x{}", plan.team().height(), plan.team().width());
  for (const QuantizePhase phase : plan.phases())
    explanation.steps.push_back(explain_kernel(purpose_of(phase), config, plan.source(phase), target));
  return explanation;
}

}  // namespace gemmsmith::cuda
