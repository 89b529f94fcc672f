#include "cuda/tuning/gpu_trials.hpp"

#include <bit>

#include "core/arithmetic.hpp"
#include "cuda/backend.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/runtime/memory.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cuda::tuning {
namespace {

using problem::Matrix;
using problem::Slot;

constexpr std::int64_t alignment = 256;
constexpr std::int64_t window_bytes = 64 << 10;
constexpr std::int64_t most_windows = 16;
/// Calls take turns among copies of B, since a model's weights are not in the L2 cache when their turn comes.
constexpr std::int64_t rotated_bytes = 128 << 20;
constexpr std::int64_t most_copies = 32;
/// Long enough to hide a graph's launch.
constexpr double replay_seconds = 5e-4;
constexpr int most_calls = 64;

std::vector<Matrix> written_by(const problem::Product& product) {
  std::vector<Matrix> written = product.outputs;
  for (std::size_t i = 0; i < product.output_scales.size(); ++i) {
    if (product.epilogue.stores[i].quantizing) written.push_back(product.output_scales[i]);
  }
  return written;
}

}  // namespace

GpuTrials::GpuTrials(const problem::Product& product, const Options& options, int device,
                     const problem::Bindings& bindings)
    : product_(product), options_(options), device_(device), callers_(bindings), scratch_(bindings) {}

GpuTrials::Range GpuTrials::range_of(const Matrix& matrix) const {
  const int size = size_of(matrix.dtype);
  Range range{matrix.offset, matrix.offset + size};
  const auto extend = [&](std::int64_t last, std::int64_t stride) {
    (stride < 0 ? range.begin : range.end) += std::max<std::int64_t>(last, 0) * stride * size;
  };
  extend((matrix.blocks.first_row + matrix.rows - 1) / matrix.blocks.rows, matrix.row_stride);
  extend((matrix.blocks.first_column + matrix.columns - 1) / matrix.blocks.columns, matrix.column_stride);
  for (int axis = 0; axis < product_.batch.size(); ++axis) extend(product_.batch[axis] - 1, matrix.batch_strides[axis]);
  return range;
}

GpuTrials::Range GpuTrials::range_of(int slot, const std::vector<Matrix>& matrices) const {
  std::optional<Range> all;
  for (const Matrix& matrix : matrices) {
    if (matrix.slot != slot) continue;
    const Range range = range_of(matrix);
    all = all ? Range{std::min(all->begin, range.begin), std::max(all->end, range.end)} : range;
  }
  return all.value_or(Range());
}

std::byte* GpuTrials::stand_in(int slot, Range range) {
  try {
    memory_.push_back(allocate(device_, range.end - range.begin + 2 * alignment));
  } catch (const Error&) {
    return nullptr;
  }
  const auto skew = std::bit_cast<std::uintptr_t>(callers_[slot].data + range.begin) % alignment;
  return static_cast<std::byte*>(memory_.back().get()) + skew - range.begin;
}

void GpuTrials::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes == 0) return;
  cuda::check(
      driver().cuMemcpyAsync(std::bit_cast<Address>(to), std::bit_cast<Address>(from), bytes, stopwatch_.stream()),
      "copying memory");
  cuda::check(driver().cuStreamSynchronize(stopwatch_.stream()), "trying a config");
}

void GpuTrials::add_windows(const Matrix& output) {
  const auto [begin, end] = range_of(output);
  const std::int64_t bytes = std::min(window_bytes, end - begin);
  const std::int64_t count = std::min(ceil_div(end - begin, window_bytes), most_windows);
  const int size = size_of(output.dtype);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t element = i == 0 ? 0 : (end - begin - bytes) / size * i / (count - 1);
    windows_.push_back({output.slot, begin + element * size, output.dtype, std::vector<std::byte>(bytes)});
  }
}

void GpuTrials::copy_weights() {
  std::vector<Matrix> read = product_.inputs;
  for (const problem::Segment& segment : segments_of(product_)) {
    read.push_back(segment.a);
    read.insert(read.end(), segment.b.begin(), segment.b.end());
  }
  weights_ = {callers_[Slot::b].data};
  const Range range = range_of(Slot::b, read);
  const std::int64_t bytes = range.end - range.begin;
  if (bytes == 0) return;
  while (std::ssize(weights_) < std::min(ceil_div(rotated_bytes, bytes), most_copies)) {
    std::byte* data = stand_in(Slot::b, range);
    if (data == nullptr) return;
    copy(data + range.begin, weights_.front() + range.begin, bytes);
    weights_.push_back(data);
  }
}

bool GpuTrials::start(std::shared_ptr<const problem::Executable> standard) {
  const std::vector<Matrix> written = written_by(product_);
  for (int slot = 0; slot < Slot::workspace; ++slot) {
    const Range range = range_of(slot, written);
    if (range.end == range.begin) continue;
    scratch_[slot].data = stand_in(slot, range);
    if (scratch_[slot].data == nullptr) return false;
  }
  for (const Matrix& output : written) add_windows(output);
  const Runner* runner = first_run("", std::move(standard));
  if (runner == nullptr) return false;
  for (Window& window : windows_) window.expected = read(window, *runner);
  copy_weights();
  return true;
}

GpuTrials::Runner* GpuTrials::first_run(const std::string& config,
                                        std::shared_ptr<const problem::Executable> executable) {
  if (const std::size_t bytes = executable->workspace_bytes(); bytes > workspace_bytes_) {
    std::byte* data = stand_in(Slot::workspace, {0, static_cast<std::int64_t>(bytes)});
    if (data == nullptr) return nullptr;
    // The call's earlier steps have filled its start.
    copy(data, callers_[Slot::workspace].data, product_.workspace_bytes);
    scratch_[Slot::workspace].data = data;
    workspace_bytes_ = bytes;
  }
  // It is NaN in every float type, so what a config fails to write shows.
  const std::vector poison(window_bytes, std::byte{0xFF});
  for (const Window& window : windows_)
    copy(scratch_[window.slot].data + window.offset, poison.data(), window.expected.size());
  executable->run(scratch_, stopwatch_.stream());
  return &runners_.insert_or_assign(config, Runner{std::move(executable), scratch_}).first->second;
}

std::vector<std::byte> GpuTrials::read(const Window& window, const Runner& runner) const {
  std::vector<std::byte> bytes(window.expected.size());
  copy(bytes.data(), runner.bindings[window.slot].data + window.offset, bytes.size());
  return bytes;
}

bool GpuTrials::compile(const std::string& config) {
  const Target& target = gpu(device_).target;
  try {
    return std::ranges::none_of(plan_with(config, product_, options_, target).steps, [&](const Step& step) {
      const Cubin& cubin = *Kernel::get(generate(step), target).cubin(true);
      return step.family != nullptr && !step.family->tolerates_spills && is_degraded(cubin);
    });
  } catch (const Error&) {
    return false;
  }
}

Trials::Check GpuTrials::check(const std::string& config) {
  std::shared_ptr<const problem::Executable> executable;
  try {
    executable = load(plan_with(config, product_, options_, gpu(device_).target), device_);
  } catch (const Error&) {
    return Check::cannot_run;
  }
  const Runner* runner = first_run(config, std::move(executable));
  if (runner == nullptr) return Check::cannot_run;
  const auto agrees = [&](const Window& window) { return agree(read(window, *runner), window.expected, window.dtype); };
  return std::ranges::all_of(windows_, agrees) ? Check::agrees : Check::differs;
}

double GpuTrials::time(const std::string& config) {
  Runner& runner = runners_.at(config);
  const auto call = [&](int count, Stream stream) {
    runner.bindings[Slot::b].data = weights_[count % weights_.size()];
    runner.executable->run(runner.bindings, stream);
  };
  if (calls_ == 0) {
    const Stopwatch::Recording one = stopwatch_.record(call, 1);
    stopwatch_.seconds_per_call(one);
    const double wanted = std::clamp(replay_seconds / stopwatch_.seconds_per_call(one), 1.0, 1.0 * most_calls);
    // A call that fills a replay by itself is not waiting for its weights.
    calls_ = wanted == 1 ? 1 : static_cast<int>(round_up(static_cast<std::int64_t>(wanted), std::ssize(weights_)));
  }
  if (!runner.recording) stopwatch_.seconds_per_call(runner.recording.emplace(stopwatch_.record(call, calls_)));
  return stopwatch_.seconds_per_call(*runner.recording);
}

double GpuTrials::elapsed() { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

}  // namespace gemmsmith::cuda::tuning
