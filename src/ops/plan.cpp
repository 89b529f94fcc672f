// `Plan` and `explain`, for one product.

#include "gemmsmith/plan.hpp"

#include <algorithm>
#include <memory>

#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "cpu/backend.hpp"
#include "cpu/quantize.hpp"
#include "cuda/backend.hpp"
#include "cuda/offsets.hpp"
#include "cuda/quantize.hpp"
#include "cuda/runtime/kernel.hpp"
#include "ops/jobs.hpp"
#include "ops/layout_cache.hpp"
#include "ops/scratch.hpp"
#include "problem/reuse.hpp"

namespace gemmsmith {
namespace {

const std::string& name_of(const problem::Validated& problem) { return problem.epilogue.graph().name; }

/// With the tuning records of `device`, if there is one.
Explanation explain_part(const ops::Part& part, const ops::Hardware& hardware, std::optional<int> device) {
  if (const auto* check = std::get_if<problem::OffsetsCheck>(&part.what)) {
    Explanation explanation{.arch = {}, .workspace_bytes = static_cast<std::size_t>(check->workspace_bytes())};
    if (hardware)
      explanation.steps = {
          cuda::explain_kernel("check the offsets", "check-offsets", cuda::check_offsets_source(), *hardware)};
    return explanation;
  }
  if (const auto* blocks = std::get_if<problem::Quantization>(&part.what))
    return hardware ? cuda::explain(*blocks, part.options, *hardware) : cpu::explain(*blocks);
  const auto& product = std::get<problem::Product>(part.what);
  return hardware ? cuda::explain(product, part.options, *hardware, device) : cpu::explain(product, part.options);
}

}  // namespace

struct Plan::State {
  Problem problem;
  std::unique_ptr<problem::Executable> steps;
};

Plan::Plan(const Problem& problem) {
  const problem::Validated& validated = problem.validated();
  const auto prepare = [&] {
    return ops::prepare(ops::parts_of(validated, ops::hardware_of(validated.device)), validated.device);
  };
  state_ = std::make_shared<const State>(State{problem, in_call(name_of(validated), prepare)});
  if (!validated.entry.empty()) problem::record(validated.entry);
}

Plan Plan::cached(const Epilogue& epilogue, const Arguments& arguments, const Options& options) {
  static auto& cache = *new LayoutCache<Plan>;
  thread_local problem::Signature signature;
  signature.assign(arguments);
  thread_local LayoutKey key;
  const auto& [precision, max_sms, config, zero_unused_rows, batch_invariant, trusts_offsets] = options;
  key.assign({static_cast<int>(precision), max_sms ? *max_sms : INT64_MIN, batch_invariant, trusts_offsets,
              static_cast<int>(zero_unused_rows.to_ulong())});
  for (const std::string* text : {&config, &epilogue.graph().name, &epilogue.graph().text}) key.add(*text);
  signature.append_to(key);
  return cache.get(key, [&] { return Plan(problem::of_step(epilogue, arguments, options)); });
}

std::size_t Plan::workspace_bytes() const { return ops::with_alignment_slack(state_->steps->workspace_bytes()); }

void Plan::run(const Arguments& arguments, std::span<std::byte> workspace, Stream stream) const {
  const problem::Validated& validated = state_->problem.validated();
  cuda::raise_reported(name_of(validated), validated.device);
  problem::Bindings bindings = problem::bind(validated, arguments);
  if (workspace.size() < workspace_bytes()) {
    fail("{}: 'workspace' has {} bytes, but the plan needs {}. Pass workspace_bytes() of memory on {}.",
         name_of(validated), workspace.size(), workspace_bytes(), to_string(validated.device));
  }
  bindings[problem::Slot::workspace].data = ops::aligned_start(workspace, ops::workspace_alignment);
  in_call(name_of(validated), [&] { state_->steps->run(bindings, stream); });
}

Explanation explain(const Problem& problem, std::string_view arch) {
  const problem::Validated& validated = problem.validated();
  return in_call(name_of(validated), [&] {
    const ops::Hardware hardware = ops::hardware_named(arch, validated.device);
    Explanation whole{hardware ? hardware->name() : "cpu"};
    for (const ops::Part& part : ops::parts_of(validated, hardware)) {
      Explanation own =
          explain_part(part, hardware, arch.empty() ? std::optional(validated.device.index) : std::nullopt);
      if (!part.purpose.empty()) own.steps.back().purpose = part.purpose;
      if (part.purpose.empty() && !own.menu.empty()) whole.menu = own.menu;
      whole.steps.insert(whole.steps.end(), own.steps.begin(), own.steps.end());
      whole.workspace_bytes = std::max(whole.workspace_bytes, ops::with_alignment_slack(own.workspace_bytes));
    }
    return whole;
  });
}

std::string to_string(const Explanation& explanation) {
  std::string text = fmt::format("{}: {} step(s), {} bytes of workspace", explanation.arch, explanation.steps.size(),
                                 explanation.workspace_bytes);
  int number = 0;
  for (const Explanation::Step& step : explanation.steps) {
    text += fmt::format("\n{}. {}\n   config {}", ++number, step.purpose, step.config);
    if (!step.kernel.empty()) text += fmt::format("\n   kernel {}", step.kernel);
  }
  return text;
}

}  // namespace gemmsmith
