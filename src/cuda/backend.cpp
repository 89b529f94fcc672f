#include "cuda/backend.hpp"

#include "cuda/compile_ahead.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/tuning/tuner.hpp"

namespace gemmsmith::cuda {
namespace {

class Launches final : public problem::Executable {
 public:
  Launches(const Steps& plan, int device) : device_(device), workspace_bytes_(plan.workspace_bytes) {
    for (const Step& step : plan.steps)
      launches_.emplace_back(Launch(step), Launchable(generate(step), step.launch_shape(), device));
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    run_side_by_side({&bindings, 1}, stream);
  }

  void run_side_by_side(std::span<const problem::Bindings> calls, Stream stream) const override {
    const CurrentGpu current(device_);
    Context& context = Context::of(stream);
    for (const auto& [launch, kernel] : launches_) launch.run(kernel, context, calls, stream);
  }

 private:
  int device_;
  std::size_t workspace_bytes_;
  std::vector<std::pair<Launch, Launchable>> launches_;
};

Steps plan_on(const problem::Product& product, const Options& options, int device) {
  std::optional<Steps> recorded = tuning::recorded_steps(product, options, device);
  return recorded ? std::move(*recorded) : plan_for({&product, 1}, options, supported_target(device));
}

Explanation explain_steps(const Steps& plan, const Target& target) {
  Explanation explanation{.arch = target.name(), .workspace_bytes = plan.workspace_bytes, .menu = plan.menu};
  for (const Step& step : plan.steps)
    explanation.steps.push_back(explain_kernel(step.purpose, step.config, generate(step), target));
  return explanation;
}

}  // namespace

Steps plan_for(std::span<const problem::Product> products, const Options& options, const Target& target) {
  return plan_side_by_side(products, options, target, [&](const Step& step) {
    const Cubin* cubin = Kernel::get(generate(step), target).cubin(false);
    return cubin != nullptr && is_degraded(*cubin);
  });
}

std::unique_ptr<problem::Executable> load(const Steps& plan, int device) {
  return std::make_unique<Launches>(plan, device);
}

std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options, int device) {
  compile_ahead({&product, 1}, options, supported_target(device));
  if (auto untuned = tuning::prepare_to_tune(product, options, device)) return untuned;
  return load(plan_on(product, options, device), device);
}

Explanation explain(const problem::Product& product, const Options& options, const Target& target,
                    std::optional<int> device) {
  return explain_steps(device ? plan_on(product, options, *device) : plan_for({&product, 1}, options, target), target);
}

std::unique_ptr<problem::Executable> prepare_side_by_side(std::span<const problem::Product> products,
                                                          const Options& options, int device) {
  compile_ahead(products, options, supported_target(device));
  return load(plan_for(products, options, supported_target(device)), device);
}

Explanation explain_side_by_side(std::span<const problem::Product> products, const Options& options,
                                 const Target& target) {
  return explain_steps(plan_for(products, options, target), target);
}

}  // namespace gemmsmith::cuda
