#include "cpu/backend.hpp"

#include "cpu/config.hpp"
#include "cpu/onednn.hpp"
#include "cpu/schedule.hpp"
#include "cpu/tiled_product.hpp"
#include "gemmsmith/error.hpp"
#include "problem/reductions.hpp"

namespace gemmsmith::cpu {
namespace {

class OffsetsChecker final : public problem::Executable {
 public:
  explicit OffsetsChecker(const problem::OffsetsCheck& check) : check_(check) {}

  std::size_t workspace_bytes() const override { return check_.workspace_bytes(); }

  void run(const problem::Bindings& bindings, Stream /*stream*/) const override {
    auto* copy = reinterpret_cast<std::int32_t*>(bindings[problem::Slot::workspace].data + check_.copy);
    for (const std::int64_t offset : read_offsets(check_.given, check_.rules, bindings))
      *copy++ = static_cast<std::int32_t>(offset);
  }

 private:
  problem::OffsetsCheck check_;
};

/// The product itself, and after it the steps that finish its reductions.
std::vector<TiledProduct> plan_steps(problem::Product product, const Config& config) {
  std::vector<TiledProduct> steps;
  if (product.has_positions()) steps.emplace_back(product, config);
  const std::vector<problem::Product> finishing =
      steps.empty() ? problem::defer_reductions(product, {}) : steps.front().finishing();
  for (const problem::Product& step : finishing) steps.emplace_back(step, config);
  return steps;
}

Finding threads_finding() {
  try {
    return {.subject = "CPU threads", .found = true, .detail = std::to_string(thread_count())};
  } catch (const InvalidArgument& error) {
    return {.subject = "CPU threads", .detail = error.what(), .remedy = "Correct or unset GEMMSMITH_NUM_THREADS."};
  }
}

Finding eigen_finding() {
  try {
    return {.subject = "Eigen", .found = true, .detail = eigen_detail()};
  } catch (const InvalidArgument& error) {
    return {.subject = "Eigen", .detail = error.what(), .remedy = "Correct or unset GEMMSMITH_MAX_CPU_ISA."};
  }
}

Finding onednn_finding() {
  const bool found = onednn().float32 != nullptr;
  return {.subject = "oneDNN",
          .found = found,
          .detail = onednn().detail,
          .remedy = found ? "" : "It is optional, and makes large CPU products faster: pip install onednn-cpu-gomp"};
}

}  // namespace

std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options) {
  auto sequence = std::make_unique<problem::Sequence>();
  for (TiledProduct& step : plan_steps(product, choose_config(product, options.config))) {
    sequence->add(std::make_unique<TiledProduct>(std::move(step)));
  }
  return sequence;
}

std::unique_ptr<problem::Executable> prepare(const problem::OffsetsCheck& check) {
  return std::make_unique<OffsetsChecker>(check);
}

Explanation explain(const problem::Product& product, const Options& options) {
  const Config config = choose_config(product, options.config);
  Explanation explanation{.arch = "cpu", .menu = config_names()};
  if (product.batch_invariant) explanation.menu = {std::string(config.name)};
  for (const TiledProduct& step : plan_steps(product, config)) {
    explanation.steps.push_back({.purpose = step.describe(), .config = std::string(config.name)});
    explanation.workspace_bytes = std::max(explanation.workspace_bytes, step.workspace_bytes());
  }
  return explanation;
}

std::vector<Finding> diagnose() { return {threads_finding(), eigen_finding(), onednn_finding()}; }

}  // namespace gemmsmith::cpu
