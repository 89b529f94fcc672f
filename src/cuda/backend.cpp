#include "cuda/backend.hpp"

#include "cuda/plan/hopper_step.hpp"
#include "cuda/plan/operand_formats.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/plan/thin_step.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/tuning/tuner.hpp"

namespace gemmsmith::cuda {
namespace {

class Launches final : public problem::Executable {
 public:
  Launches(const Steps& plan, int device) : device_(device), workspace_bytes_(plan.workspace_bytes) {
    for (const Step& step : plan.steps)
      launches_.emplace_back(Launch(step), Launchable(generate(step), step.shape, device));
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    const CurrentGpu current(device_);
    Context& context = Context::of(stream);
    for (const auto& [launch, kernel] : launches_) launch.run(kernel, context, bindings, stream);
  }

 private:
  int device_;
  std::size_t workspace_bytes_;
  std::vector<std::pair<Launch, Launchable>> launches_;
};

Steps plan_on(const problem::Product& product, const Options& options, int device) {
  std::optional<Steps> recorded = tuning::recorded_steps(product, options, device);
  return recorded ? std::move(*recorded) : plan_for(product, options, supported_target(device));
}

Explanation explain_steps(const Steps& plan, const Target& target) {
  Explanation explanation{.arch = target.name(), .workspace_bytes = plan.workspace_bytes, .menu = plan.menu};
  for (const Step& step : plan.steps) {
    const KernelSource source = generate(step);
    const Cubin* cubin = Kernel::get(source, target).cubin(false);
    explanation.steps.push_back(
        {step.purpose, step.config, source.name, source.text, cubin != nullptr ? cubin->log : ""});
  }
  return explanation;
}

bool quantizes_on(const problem::Product& product, const Options& options, const Target& target) {
  if (!product.has_positions() || product.depth == 0) return false;
  const Config asked = options.config.empty() ? Config() : parse_config(options.config);
  const bool has_floats = product.a.dtype == DType::float32 || product.b.front().dtype == DType::float32;
  if (!target.has_wgmma() || asked.portable || has_floats || product.is_sparse()) return false;
  // A tile that is wide enough would leave most SMs idle.
  const bool is_thin = has_few_rows(product) || (!product.groups && product.rows <= device::thin_rows);
  const bool is_decode =
      asked == Config() && !product.batch_invariant && is_thin && product.depth * sizes_of(product).columns >= 1 << 20;
  // Likewise, narrow weights would have to be widened by a copy.
  const bool is_too_wide = product.epilogue.acc_lanes > 1 && widens_b(product, target);
  return !is_decode && !is_too_wide && !asked.thin && !(asked.strategy.splits > 1) && can_quantize(asked, product);
}

}  // namespace

Steps plan_for(const problem::Product& product, const Options& options, const Target& target) {
  return plan_steps(product, options, target, [&](const Step& step) {
    const Cubin* cubin = Kernel::get(generate(step), target).cubin(false);
    return cubin != nullptr && is_degraded(*cubin);
  });
}

std::unique_ptr<problem::Executable> load(const Steps& plan, int device) {
  return std::make_unique<Launches>(plan, device);
}

std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options, int device) {
  if (auto untuned = tuning::prepare_to_tune(product, options, device)) return untuned;
  return load(plan_on(product, options, device), device);
}

bool quantizes_in_tile(const problem::Product& product, const Options& options, int device) {
  return quantizes_on(product, options, supported_target(device));
}

bool quantizes_in_tile(const problem::Product& product, const Options& options, std::string_view architecture) {
  return quantizes_on(product, options, typical_target(architecture));
}

Explanation explain(const problem::Product& product, const Options& options, int device) {
  return explain_steps(plan_on(product, options, device), supported_target(device));
}

Explanation explain(const problem::Product& product, const Options& options, std::string_view architecture) {
  const Target target = typical_target(architecture);
  return explain_steps(plan_for(product, options, target), target);
}

}  // namespace gemmsmith::cuda
