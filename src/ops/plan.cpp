// Hands a problem to its back end.

#include "gemmsmith/plan.hpp"

#include <memory>

#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "epilogue/graph.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace {

constexpr std::size_t workspace_alignment = 256;

/// What the caller provides, which may start at any address.
std::size_t with_alignment_slack(std::size_t bytes) { return bytes == 0 ? 0 : bytes + workspace_alignment; }

/// Runs `action`, and puts the call's name before any refusal of a back end.
template <class Action>
auto in_call(const problem::Validated& problem, const Action& action) {
  try {
    return action();
  } catch (const InvalidType& error) {
    fail<InvalidType>("{}: {}", problem.epilogue.graph().name, error.what());
  } catch (const InvalidArgument& error) {
    fail("{}: {}", problem.epilogue.graph().name, error.what());
  }
}

}  // namespace

struct Plan::State {
  Problem problem;
  /// Null if there is nothing to write.
  std::unique_ptr<problem::Executable> executable;
};

Plan::Plan(const Problem& problem) {
  const problem::Validated& validated = problem.validated();
  auto executable = in_call(validated, [&]() -> std::unique_ptr<problem::Executable> {
    if (validated.product.empty()) return nullptr;
    if (validated.device.kind == Device::Kind::cpu) return cpu::prepare(validated.product, validated.options);
    return cuda::prepare(validated.product, validated.options, validated.device.index);
  });
  state_ = std::make_shared<const State>(State{problem, std::move(executable)});
}

std::size_t Plan::workspace_bytes() const {
  return state_->executable ? with_alignment_slack(state_->executable->workspace_bytes()) : 0;
}

void Plan::run(const Arguments& arguments, std::span<std::byte> workspace, Stream stream) const {
  const problem::Validated& validated = state_->problem.validated();
  problem::Bindings bindings = problem::bind(validated, arguments);
  if (!state_->executable) return;
  if (workspace.size() < workspace_bytes()) {
    fail("{}: 'workspace' has {} bytes, but the plan needs {}. Pass workspace_bytes() of memory on {}.",
         validated.epilogue.graph().name, workspace.size(), workspace_bytes(), to_string(validated.device));
  }
  void* start = workspace.data();
  std::size_t size = workspace.size();
  bindings[problem::Slot::workspace].data = static_cast<std::byte*>(std::align(workspace_alignment, 0, start, size));
  state_->executable->run(bindings, stream);
}

Explanation explain(const Problem& problem, std::string_view architecture) {
  const problem::Validated& validated = problem.validated();
  const problem::Product& product = validated.product;
  Explanation explanation = in_call(validated, [&] {
    if (architecture.empty() ? validated.device.kind == Device::Kind::cpu : architecture == "cpu") {
      return product.empty() ? Explanation{"cpu"} : cpu::explain(product, validated.options);
    }
    if (architecture.empty()) return cuda::explain(product, validated.options, validated.device.index);
    return cuda::explain(product, validated.options, architecture);
  });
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
