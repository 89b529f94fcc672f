#include "ops/jobs.hpp"

#include <unordered_set>

#include "core/mutex.hpp"
#include "cpu/backend.hpp"
#include "cpu/quantize.hpp"
#include "cuda/backend.hpp"
#include "cuda/compile_ahead.hpp"
#include "cuda/offsets.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/quantize.hpp"
#include "cuda/runtime/background.hpp"
#include "cuda/runtime/gpu.hpp"
#include "ops/scratch.hpp"
#include "problem/reuse.hpp"

namespace gemmsmith::ops {
namespace {

class Calling final : public problem::Executable {
 public:
  Calling(const Job& job, Job::Run run, std::size_t bytes) : tensors_(job.slots), run_(std::move(run)), bytes_(bytes) {
    for (const Job::Use& use : job.tensors) tensors_[use.slot] = use.tensor;
  }

  std::size_t workspace_bytes() const override { return bytes_; }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    std::vector<TensorView> tensors = tensors_;
    for (std::size_t slot = 0; slot < tensors.size(); ++slot) tensors[slot].data = bindings[slot].data;
    run_(tensors, bindings[problem::Slot::workspace].data, stream);
  }

 private:
  std::vector<TensorView> tensors_;
  Job::Run run_;
  std::size_t bytes_;
};

class InTurn final : public problem::Executable {
 public:
  void add(std::unique_ptr<problem::Executable> job) { jobs_.push_back(std::move(job)); }

  std::size_t workspace_bytes() const override {
    std::size_t most = 0;
    for (const auto& job : jobs_) most = std::max(most, job->workspace_bytes());
    return most;
  }

  void run(const problem::Bindings& bindings, Stream stream) const override { jobs_.front()->run(bindings, stream); }

  void run_side_by_side(std::span<const problem::Bindings> calls, Stream stream) const override {
    for (std::size_t i = 0; i < jobs_.size(); ++i) jobs_[i]->run(calls[i], stream);
  }

 private:
  std::vector<std::unique_ptr<problem::Executable>> jobs_;
};

}  // namespace

Hardware hardware_of(Device device) {
  return device.kind == Device::Kind::cpu ? Hardware() : cuda::supported_target(device.index);
}

Hardware hardware_named(std::string_view arch, Device device) {
  return arch.empty() ? hardware_of(device) : arch == "cpu" ? Hardware() : cuda::typical_target(arch);
}

std::vector<Part> parts_of(const problem::Validated& problem, const Hardware& hardware) {
  if (hardware && problem.in_one_pass && cuda::holds_whole_rows(*problem.in_one_pass))
    return {{*problem.in_one_pass, problem.options}};
  std::vector<Part> parts;
  if (problem.offsets_check) parts.push_back({*problem.offsets_check});
  for (const auto& [product, purpose] : problem.preparations) {
    parts.push_back({product, problem.options, purpose});
    // A forced config is meant for the call's own product, and may not fit another that multiplies.
    if (product.depth > 0) parts.back().options.config.clear();
  }
  const bool in_tile = hardware && problem.in_tile &&
                       cuda::should_quantize_in_tile(problem.in_tile->product, problem.options, *hardware);
  const problem::Task& task = in_tile ? *problem.in_tile : problem.task;
  parts.push_back({task.product, problem.options});
  for (const problem::Quantization& quantization : task.quantizations) parts.push_back({quantization, problem.options});
  return parts;
}

std::unique_ptr<problem::Executable> prepare(const std::vector<Part>& parts, Device device) {
  const bool on_cpu = device.kind == Device::Kind::cpu;
  auto steps = std::make_unique<problem::Sequence>();
  for (const auto& [what, options, purpose] : parts) {
    if (const auto* check = std::get_if<problem::OffsetsCheck>(&what)) {
      steps->add(on_cpu ? cpu::prepare(*check) : cuda::prepare(*check, device.index));
    } else if (const auto* blocks = std::get_if<problem::Quantization>(&what)) {
      steps->add(on_cpu ? cpu::prepare(*blocks) : cuda::prepare(*blocks, options, device.index));
    } else if (const auto& product = std::get<problem::Product>(what); !product.empty()) {
      steps->add(on_cpu ? cpu::prepare(product, options) : cuda::prepare(product, options, device.index));
    } else if (!options.config.empty()) {
      // Only a back end knows its configs, so one is asked even if there is nothing to compute.
      on_cpu ? cpu::explain(product, options) : cuda::explain(product, options, cuda::supported_target(device.index));
    }
  }
  return steps;
}

std::optional<SideBySide> side_by_side(std::span<const Job> jobs, const Hardware& hardware) {
  if (jobs.size() < 2 || !hardware) return std::nullopt;
  SideBySide all;
  for (const Job& job : jobs) {
    const std::vector<Part> parts = job.parts ? job.parts(hardware) : std::vector<Part>();
    const auto* product = parts.size() == 1 ? std::get_if<problem::Product>(&parts[0].what) : nullptr;
    if (product == nullptr || !cuda::can_run_side_by_side(*product, parts[0].options)) return std::nullopt;
    const Options& own = parts[0].options;
    if (all.products.empty()) all.options = own;
    if (own.precision != all.options.precision || own.config != all.options.config) return std::nullopt;
    all.products.push_back(*product);
  }
  return all;
}

std::optional<Explanation> explain_side_by_side(std::span<const Job> jobs, const Hardware& hardware) {
  const std::optional<SideBySide> all = side_by_side(jobs, hardware);
  if (!all || !hardware) return std::nullopt;
  Explanation explanation = cuda::explain_side_by_side(all->products, all->options, *hardware);
  explanation.workspace_bytes = with_alignment_slack(explanation.workspace_bytes);
  return explanation;
}

std::unique_ptr<problem::Executable> prepare(std::span<const Job> jobs, Device device) {
  const Hardware hardware = hardware_of(device);
  if (const std::optional<SideBySide> all = side_by_side(jobs, hardware))
    return cuda::prepare_side_by_side(all->products, all->options, device.index);
  const auto alone = [&](const Job& job) {
    return job.direct ? job.direct() : prepare(job.parts ? job.parts(hardware) : std::vector<Part>(), device);
  };
  if (jobs.size() == 1) return alone(jobs.front());
  auto in_turn = std::make_unique<InTurn>();
  for (const Job& job : jobs) in_turn->add(alone(job));
  return in_turn;
}

void compile_ahead(const OtherJobs& others, Device device) {
  if (device.kind == Device::Kind::cpu || cuda::background_threads() == 0) return;
  {
    static Mutex mutex;
    static auto& seen = *new std::unordered_set<std::string>;
    const std::lock_guard lock(mutex);
    if (!seen.insert(others.key).second) return;
  }
  const cuda::Target target = cuda::supported_target(device.index);
  for (const Job& job : others.make()) {
    for (const auto& [what, options, purpose] : job.parts ? job.parts(target) : std::vector<Part>()) {
      const auto* product = std::get_if<problem::Product>(&what);
      if (product == nullptr || product->empty()) continue;
      cuda::compile_in_background({*product}, options, target);
      cuda::compile_ahead({product, 1}, options, target);
    }
  }
}

Job multiplying(const Epilogue& epilogue, const Arguments& arguments, const Options& options,
                const std::optional<TensorView>& picks) {
  Job job{{}, problem::Entry(epilogue, arguments, options, picks).line(), [=](const Hardware& hardware) {
            return parts_of(problem::of_step(epilogue, arguments, options, picks).validated(), hardware);
          }};
  if (picks) job.tensors.push_back({problem::Slot::picks, *picks});
  problem::for_each_tensor(arguments, [&](const TensorView& tensor, int slot) {
    job.tensors.push_back({slot, tensor, slot >= problem::Slot::first_output});
  });
  return job;
}

Job& Job::use(const TensorView* tensor, bool is_written) {
  if (tensor != nullptr) tensors.push_back({slots, *tensor, is_written});
  ++slots;
  return *this;
}

Job& Job::being(const Part& part, const problem::Entry& entry) {
  line = entry.line();
  parts = [part](const Hardware& /*hardware*/) { return std::vector{part}; };
  return *this;
}

Job& Job::calling(const Run& run, std::size_t bytes) {
  direct = [executable = Calling(*this, run, bytes)] { return std::make_unique<Calling>(executable); };
  return *this;
}

}  // namespace gemmsmith::ops
