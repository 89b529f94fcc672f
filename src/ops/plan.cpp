// Hands a problem to its back end.

#include "gemmsmith/plan.hpp"

#include <memory>

#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "epilogue/graph.hpp"
#include "ops/dispatch.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace {

constexpr std::size_t workspace_alignment = 256;

/// What the caller provides, which may start at any address.
std::size_t with_alignment_slack(std::size_t bytes) { return bytes == 0 ? 0 : bytes + workspace_alignment; }

const std::string& name_of(const problem::Validated& problem) { return problem.epilogue.graph().name; }

Explanation explain_product(const problem::Product& product, const problem::Validated& problem,
                            std::string_view architecture) {
  if (architecture.empty() ? problem.device.kind == Device::Kind::cpu : architecture == "cpu") {
    return cpu::explain(product, problem.options);
  }
  if (architecture.empty()) return cuda::explain(product, problem.options, problem.device.index);
  return cuda::explain(product, problem.options, architecture);
}

}  // namespace

struct Plan::State {
  Problem problem;
  problem::Sequence steps;
};

Plan::Plan(const Problem& problem) {
  const problem::Validated& validated = problem.validated();
  problem::Sequence steps;
  if (const std::optional<problem::Groups>& groups = validated.unread_groups) {
    const bool on_cpu = validated.device.kind == Device::Kind::cpu;
    steps.add(on_cpu ? cpu::prepare_check(*groups) : cuda::prepare_check(*groups, validated.device.index));
  }
  in_call(name_of(validated), [&] {
    for (const problem::Product& copy : validated.copies)
      steps.add(prepare_on(validated.device, copy, validated.options));
    if (!validated.product.empty()) steps.add(prepare_on(validated.device, validated.product, validated.options));
  });
  state_ = std::make_shared<const State>(State{problem, std::move(steps)});
}

std::size_t Plan::workspace_bytes() const { return with_alignment_slack(state_->steps.workspace_bytes()); }

void Plan::run(const Arguments& arguments, std::span<std::byte> workspace, Stream stream) const {
  const problem::Validated& validated = state_->problem.validated();
  problem::Bindings bindings = problem::bind(validated, arguments);
  if (workspace.size() < workspace_bytes()) {
    fail("{}: 'workspace' has {} bytes, but the plan needs {}. Pass workspace_bytes() of memory on {}.",
         name_of(validated), workspace.size(), workspace_bytes(), to_string(validated.device));
  }
  void* start = workspace.data();
  std::size_t size = workspace.size();
  bindings[problem::Slot::workspace].data = static_cast<std::byte*>(std::align(workspace_alignment, 0, start, size));
  in_call(name_of(validated), [&] { state_->steps.run(bindings, stream); });
}

Explanation explain(const Problem& problem, std::string_view architecture) {
  const problem::Validated& validated = problem.validated();
  Explanation explanation =
      in_call(name_of(validated), [&] { return explain_product(validated.product, validated, architecture); });
  for (auto copy = validated.copies.rbegin(); copy != validated.copies.rend(); ++copy) {
    Explanation::Step step = explain_product(*copy, validated, architecture).steps.front();
    step.purpose = "copy a part of 'b' to the workspace: the parts differ in width, or the product is split in pairs";
    if (validated.product.is_ragged(problem::Groups::Axis::depth)) step.purpose += ", or a group may span both";
    explanation.steps.insert(explanation.steps.begin(), std::move(step));
  }
  explanation.workspace_bytes = with_alignment_slack(explanation.workspace_bytes);
  return explanation;
}

std::string to_string(const Explanation& explanation) {
  std::string text = fmt::format("{}: {} step(s), {} bytes of workspace", explanation.target, explanation.steps.size(),
                                 explanation.workspace_bytes);
  int number = 0;
  for (const Explanation::Step& step : explanation.steps) {
    text += fmt::format("\n{}. {}\n   config {}", ++number, step.purpose, step.config);
    if (!step.kernel.empty()) text += fmt::format("\n   kernel {}", step.kernel);
  }
  return text;
}

}  // namespace gemmsmith
