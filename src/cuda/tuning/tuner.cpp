#include "cuda/tuning/tuner.hpp"

#include <fmt/format.h>

#include <bit>
#include <cstdio>

#include "cuda/backend.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/runtime/memory.hpp"
#include "cuda/tuning/gpu_trials.hpp"
#include "cuda/tuning/records.hpp"
#include "cuda/tuning/session.hpp"
#include "gemmsmith/error.hpp"
#include "gemmsmith/system.hpp"

namespace gemmsmith::cuda::tuning {
namespace {

using problem::Product;

/// Only the menu's configs are known to give a batch-invariant call the same bits, whatever M.
bool is_tunable(const Product& product, const Options& options) {
  return options.config.empty() && !options.batch_invariant && !product.batch_invariant && product.has_positions() &&
         product.depth > 0;
}

Key key_on(const Product& product, const Options& options, int device) {
  return key_of(product, options, gpu(device).name, supported_target(device));
}

struct Recorded {
  bool exists = false;
  /// None for the default.
  std::optional<Steps> steps = {};
};

Recorded look_up(const Product& product, const Options& options, int device) {
  const Target& target = supported_target(device);
  for (const std::string& config : Records::standard().find(key_on(product, options, device))) {
    if (config.empty()) return {true};
    try {
      Steps plan = plan_with(config, product, options, target);
      for (const Step& step : plan.steps) Kernel::get(generate(step), target).cubin(true);
      return {true, std::move(plan)};
    } catch (const Error&) {
      continue;  // It no longer fits, or its kernel cannot be had here.
    }
  }
  return {};
}

bool wants(Session& session, const Product& product, const Options& options, int device) {
  {
    const std::lock_guard lock(session.mutex);
    if (session.seen.contains(key_on(product, options, device).text())) return false;
  }
  return session.options.retune || !look_up(product, options, device).exists;
}

std::string summary_of(const TuningResult& result) {
  if (result.default_seconds == 0) return result.note;
  const std::string note = result.note.empty() ? "" : "; " + result.note;
  if (result.seconds == result.default_seconds)
    return fmt::format("the default stays: {}, {:.1f} us{}", result.config, result.seconds * 1e6, note);
  return fmt::format("{} takes {:.1f} us, against {:.1f} us for {}{}", result.config, result.seconds * 1e6,
                     result.default_seconds * 1e6, result.default_config, note);
}

/// The default, until a run outside a graph capture has tuned it.
class Untuned final : public problem::Executable {
 public:
  Untuned(Product product, Options options, int device)
      : product_(std::move(product)), options_(std::move(options)), device_(device) {
    const Steps plan = plan_for({&product_, 1}, options_, supported_target(device));
    default_config_ = std::ranges::find_if(plan.steps, &Step::family)->config;
    default_ = load(plan, device);
  }

  std::size_t workspace_bytes() const override { return default_->workspace_bytes(); }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    const CurrentGpu current(device_);
    if (!is_settled_ && !is_capturing(stream)) settle(bindings, stream);
    const Executable& chosen = is_settled_ && winner_ ? *winner_ : *default_;
    if (chosen.workspace_bytes() <= workspace_bytes()) return chosen.run(bindings, stream);
    // The caller's workspace was sized for the default. Its start is shared with the call's other steps.
    const StreamBuffer larger(device_, chosen.workspace_bytes(), stream);
    problem::Bindings moved = bindings;
    moved[problem::Slot::workspace].data = larger.bytes().data();
    copy_shared_workspace(moved, bindings, stream);
    chosen.run(moved, stream);
    copy_shared_workspace(bindings, moved, stream);
  }

 private:
  void copy_shared_workspace(const problem::Bindings& to, const problem::Bindings& from, Stream stream) const {
    if (product_.workspace_bytes == 0) return;
    const auto address = [](const problem::Bindings& of) {
      return std::bit_cast<Address>(of[problem::Slot::workspace].data);
    };
    check(driver().cuMemcpyAsync(address(to), address(from), product_.workspace_bytes, stream), "copying workspace");
  }

  void settle(const problem::Bindings& bindings, Stream stream) const {
    // Two searches at once would spoil each other's times.
    static Mutex mutex;
    const std::lock_guard lock(mutex);
    if (is_settled_) return;
    const RelaxedCapture relaxed;
    const std::shared_ptr<Session> session = current_session();
    if (session && wants(*session, product_, options_, device_)) {
      check(driver().cuStreamSynchronize(stream), "finishing its work");
      const Key key = key_on(product_, options_, device_);
      TuningResult result = tune(key, session->options, bindings);
      const std::lock_guard session_lock(session->mutex);
      session->seen.insert(key.text());
      session->results.push_back(std::move(result));
      ++changes;
    }
    if (const auto steps = recorded_steps(product_, options_, device_)) winner_ = load(*steps, device_);
    is_settled_ = true;
  }

  TuningResult tune(const Key& key, const TuningOptions& limits, const problem::Bindings& bindings) const {
    GpuTrials trials(product_, options_, device_, bindings);
    const auto report = [&](const std::string& line) {
      if (limits.progress)
        std::fputs(fmt::format("gemmsmith: [{:.1f} s] {}\n", trials.elapsed(), line).c_str(), stderr);
    };
    report("tuning " + key.problem);
    TuningResult result{key.problem, default_config_, default_config_};
    const auto candidates = shortlist(list_candidates(product_, options_, supported_target(device_)), limits);
    if (candidates.empty()) {
      result.note = "not tuned, as 'allow' and 'deny' leave no config that fits";
    } else if (!trials.start(default_)) {
      result.note = "not tuned, as the GPU has no memory for scratch outputs";
    } else {
      record(key, search(candidates, trials, *limits.seconds, get_num_threads(), report), result);
    }
    report(summary_of(result));
    return result;
  }

  static void record(const Key& key, const Outcome& outcome, TuningResult& result) {
    result.times = outcome.times;
    result.rejected = outcome.rejected;
    if (outcome.default_seconds == 0) {
      result.note = outcome.times.empty() && !outcome.rejected.empty()
                        ? "not tuned, as no config gave the default's results"
                        : "not tuned, as no config could be compiled and compared in time. Raise 'seconds'";
      return;
    }
    if (!outcome.winner.empty()) result.config = outcome.winner;
    result.seconds = outcome.seconds;
    result.default_seconds = outcome.default_seconds;
    const Records records = Records::standard();
    if (const auto file = records.store(key, {outcome.winner, outcome.seconds, outcome.default_seconds})) {
      result.record = file->string();
    } else {
      result.note = fmt::format("kept for this process only, as '{}' cannot be written. Set GEMMSMITH_TUNING_DIR",
                                records.folder().string());
    }
  }

  Product product_;
  Options options_;
  int device_;
  std::string default_config_;
  std::shared_ptr<const Executable> default_;
  /// It is set before `is_settled_`, and never after.
  mutable std::unique_ptr<const Executable> winner_;
  mutable std::atomic<bool> is_settled_ = false;
};

}  // namespace

std::optional<Steps> recorded_steps(const Product& product, const Options& options, int device) {
  return is_tunable(product, options) ? look_up(product, options, device).steps : std::nullopt;
}

std::unique_ptr<problem::Executable> prepare_to_tune(const Product& product, const Options& options, int device) {
  const std::shared_ptr<Session> session = current_session();
  if (!session || !is_tunable(product, options) || !wants(*session, product, options, device)) return nullptr;
  return std::make_unique<Untuned>(product, options, device);
}

}  // namespace gemmsmith::cuda::tuning
