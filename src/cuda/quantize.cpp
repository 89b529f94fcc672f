#include "cuda/quantize.hpp"

#include <fmt/format.h>

#include <vector>

#include "cuda/launcher.hpp"
#include "cuda/quantize_plan.hpp"

namespace gemmsmith::cuda {
namespace {

using device::QuantizePhase;

QuantizePlan plan_for(const problem::Quantization& quantization, const Options& options, const Target& target) {
  return {quantization, target.limited_to(options.max_sms.value_or(target.sms))};
}

class Quantizer final : public problem::Executable {
 public:
  Quantizer(QuantizePlan plan, int device) : plan_(std::move(plan)) {
    if (plan_.blocks() == 0) return;
    for (const QuantizePhase phase : plan_.phases()) {
      launchers_.emplace_back(plan_.source(phase), plan_.team().threads(), device);
    }
  }

  std::size_t workspace_bytes() const override { return plan_.workspace_bytes(); }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    device::QuantizeParameters parameters = plan_.parameters(bindings);
    for (const Launcher& launcher : launchers_) launcher.launch(plan_.blocks(), &parameters, stream);
  }

 private:
  QuantizePlan plan_;
  std::vector<Launcher> launchers_;
};

std::string purpose_of(QuantizePhase phase) {
  if (phase == QuantizePhase::both) return "quantize";
  return phase == QuantizePhase::measure ? "measure blocks that are too large to quantize in one launch"
                                         : "quantize the measured blocks";
}

Explanation explain_for(const problem::Quantization& quantization, const Options& options, const Target& target) {
  const QuantizePlan plan = plan_for(quantization, options, target);
  Explanation explanation{.arch = target.name(), .workspace_bytes = static_cast<std::size_t>(plan.workspace_bytes())};
  for (const QuantizePhase phase : plan.phases()) {
    const KernelSource source = plan.source(phase);
    const Cubin* cubin = Kernel::get(source, target).cubin(false);
    explanation.steps.push_back({purpose_of(phase),
                                 fmt::format("quantize-{}x{}", plan.team().height(), plan.team().width()), source.name,
                                 source.text, cubin != nullptr ? cubin->log : ""});
  }
  return explanation;
}

}  // namespace

std::unique_ptr<problem::Executable> prepare(const problem::Quantization& quantization, const Options& options,
                                             int device) {
  return std::make_unique<Quantizer>(plan_for(quantization, options, supported_target(device)), device);
}

Explanation explain(const problem::Quantization& quantization, const Options& options, int device) {
  return explain_for(quantization, options, supported_target(device));
}

Explanation explain(const problem::Quantization& quantization, const Options& options, std::string_view architecture) {
  return explain_for(quantization, options, typical_target(architecture));
}

}  // namespace gemmsmith::cuda
