// Hands a problem to its back end.

#include "gemmsmith/plan.hpp"

#include <algorithm>
#include <memory>

#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "cpu/quantize.hpp"
#include "cuda/backend.hpp"
#include "cuda/offsets.hpp"
#include "cuda/quantize.hpp"
#include "epilogue/graph.hpp"
#include "ops/dispatch.hpp"
#include "ops/scratch.hpp"
#include "problem/problem_list.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace {

const std::string& name_of(const problem::Validated& problem) { return problem.epilogue.graph().name; }

/// On the problem's own device, unless an `architecture` is given.
const problem::Work& work_for(const problem::Validated& problem, bool on_cpu, std::string_view architecture = {}) {
  if (on_cpu || !problem.in_tile) return problem.work;
  const problem::Product& product = problem.in_tile->product;
  const bool in_tile = architecture.empty() ? cuda::quantizes_in_tile(product, problem.options, problem.device.index)
                                            : cuda::quantizes_in_tile(product, problem.options, architecture);
  return in_tile ? *problem.in_tile : problem.work;
}

/// A forced config is meant for the call's own product, and may not fit another that multiplies.
Options options_for(const problem::Preparation& preparation, Options options) {
  if (preparation.product.depth > 0) options.config.clear();
  return options;
}

void append(Explanation& explanation, const Explanation& more) {
  explanation.steps.insert(explanation.steps.end(), more.steps.begin(), more.steps.end());
  explanation.workspace_bytes = std::max(explanation.workspace_bytes, more.workspace_bytes);
}

Explanation explain_all(const problem::Validated& problem, std::string_view architecture) {
  const bool on_cpu = architecture.empty() ? problem.device.kind == Device::Kind::cpu : architecture == "cpu";
  const auto on_gpu = [&](const auto& job, const Options& options) {
    return architecture.empty() ? cuda::explain(job, options, problem.device.index)
                                : cuda::explain(job, options, architecture);
  };
  const auto explain_product = [&](const problem::Product& product, const Options& options) {
    return on_cpu ? cpu::explain(product, options) : on_gpu(product, options);
  };
  const problem::Work& work = work_for(problem, on_cpu, architecture);
  const Explanation own = explain_product(work.product, problem.options);
  Explanation explanation{.arch = own.arch, .menu = own.menu};
  if (problem.offsets_check) {
    explanation.workspace_bytes = problem.offsets_check->workspace_bytes();
    if (!on_cpu) explanation.steps.push_back(cuda::explain_offsets_check(problem.device.index, architecture));
  }
  for (const problem::Preparation& preparation : problem.preparations) {
    append(explanation, explain_product(preparation.product, options_for(preparation, problem.options)));
    explanation.steps.back().purpose = preparation.purpose;
  }
  append(explanation, own);
  for (const problem::Quantization& quantization : work.quantizations) {
    append(explanation, on_cpu ? cpu::explain(quantization) : on_gpu(quantization, problem.options));
  }
  return explanation;
}

}  // namespace

struct Plan::State {
  Problem problem;
  problem::Sequence steps;
};

Plan::Plan(const Problem& problem) {
  const problem::Validated& validated = problem.validated();
  const bool on_cpu = validated.device.kind == Device::Kind::cpu;
  problem::Sequence steps;
  in_call(name_of(validated), [&] {
    if (const std::optional<problem::OffsetsCheck>& check = validated.offsets_check)
      steps.add(on_cpu ? cpu::prepare(*check) : cuda::prepare(*check, validated.device.index));
    for (const problem::Preparation& preparation : validated.preparations) {
      steps.add(prepare_on(validated.device, preparation.product, options_for(preparation, validated.options)));
    }
    const problem::Work& work = work_for(validated, on_cpu);
    if (!work.product.empty()) steps.add(prepare_on(validated.device, work.product, validated.options));
    for (const problem::Quantization& quantization : work.quantizations) {
      steps.add(on_cpu ? cpu::prepare(quantization)
                       : cuda::prepare(quantization, validated.options, validated.device.index));
    }
  });
  if (!validated.entry.empty()) problem::record(validated.entry);
  state_ = std::make_shared<const State>(State{problem, std::move(steps)});
}

std::size_t Plan::workspace_bytes() const { return ops::with_alignment_slack(state_->steps.workspace_bytes()); }

void Plan::run(const Arguments& arguments, std::span<std::byte> workspace, Stream stream) const {
  const problem::Validated& validated = state_->problem.validated();
  cuda::raise_reported(name_of(validated), validated.device);
  problem::Bindings bindings = problem::bind(validated, arguments);
  if (workspace.size() < workspace_bytes()) {
    fail("{}: 'workspace' has {} bytes, but the plan needs {}. Pass workspace_bytes() of memory on {}.",
         name_of(validated), workspace.size(), workspace_bytes(), to_string(validated.device));
  }
  void* start = workspace.data();
  std::size_t size = workspace.size();
  bindings[problem::Slot::workspace].data =
      static_cast<std::byte*>(std::align(ops::workspace_alignment, 0, start, size));
  in_call(name_of(validated), [&] { state_->steps.run(bindings, stream); });
}

Explanation explain(const Problem& problem, std::string_view arch) {
  const problem::Validated& validated = problem.validated();
  Explanation explanation = in_call(name_of(validated), [&] { return explain_all(validated, arch); });
  explanation.workspace_bytes = ops::with_alignment_slack(explanation.workspace_bytes);
  return explanation;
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
