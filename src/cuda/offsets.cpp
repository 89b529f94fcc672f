#include "cuda/offsets.hpp"

#include <unistd.h>

#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <new>
#include <optional>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/gpu.hpp"
#include "cuda/runtime/kernel.hpp"

namespace gemmsmith::cuda {
namespace {

using device::BadOffset;

/// One for each GPU, or null before the first check. The memory is the library's own, so it outlives any context.
std::atomic<BadOffset*> reports = nullptr;

/// The address at which the kernels of `context` write their GPU's report.
BadOffset* report_for(const Context& context, int device) {
  static Mutex mutex;
  static auto& addresses = *new std::map<const Context*, BadOffset*>;
  const std::lock_guard lock(mutex);
  BadOffset*& mapped = addresses[&context];
  if (mapped != nullptr) return mapped;
  const std::size_t bytes = round_up(gpu_count() * std::int64_t{sizeof(BadOffset)}, getpagesize());
  if (reports == nullptr) reports = new (std::align_val_t(getpagesize())) BadOffset[bytes / sizeof(BadOffset)];
  const CurrentContext current(context);
  const RelaxedCapture relaxed;
  const int status = driver().cuMemHostRegister_v2(reports, bytes, constant::host_portable | constant::host_mapped);
  if (status != constant::already_registered) check(status, "mapping memory of the host");
  Address address = 0;
  check(driver().cuMemHostGetDevicePointer_v2(&address, reports, 0), "mapping memory of the host");
  return mapped = std::bit_cast<BadOffset*>(address) + device;
}

std::optional<BadOffset> take_report(int device) {
  BadOffset* const all = reports.load(std::memory_order_acquire);
  if (all == nullptr || device < 0 || device >= gpu_count()) return std::nullopt;
  const std::atomic_ref rule(all[device].rule);
  if (rule.load(std::memory_order_acquire) == BadOffset::Rule::none) return std::nullopt;
  BadOffset bad = all[device];
  bad.rule = rule.exchange(BadOffset::Rule::none);
  return bad.rule != BadOffset::Rule::none ? std::optional(bad) : std::nullopt;
}

class OffsetsChecker final : public problem::Executable {
 public:
  OffsetsChecker(const problem::OffsetsCheck& check, int device)
      : check_(check), device_(device), kernel_(check_offsets_source(), {device::check_offsets_threads}, device) {}

  std::size_t workspace_bytes() const override { return check_.workspace_bytes(); }

  void run(const problem::Bindings& bindings, Stream stream) const override {
    const CurrentGpu current(device_);
    const problem::Matrix& given = check_.given;
    const int size = size_of(given.dtype);
    device::CheckOffsetsParameters parameters{
        {reinterpret_cast<const device::u8*>(given.data(bindings)), given.row_stride * size, 0, size == 8 ? 1U : 0U,
         static_cast<device::u32>(given.rows)},
        check_.rules,
        reinterpret_cast<device::u32*>(bindings[problem::Slot::workspace].data + check_.copy),
        report_for(Context::of(stream), device_)};
    kernel_.run(1, &parameters, stream);
    if (!checks_are_on() || is_capturing(stream)) return;
    const RelaxedCapture relaxed;
    check(driver().cuStreamSynchronize(stream), "checking offsets");
    if (const std::optional<BadOffset> bad = take_report(device_)) fail("{}", problem::describe(*bad));
  }

 private:
  problem::OffsetsCheck check_;
  int device_;
  Launchable kernel_;
};

}  // namespace

KernelSource check_offsets_source() {
  return plain_source({"check_offsets", "offsets/check.cuh"}, "CheckOffsetsParameters", device::check_offsets_threads);
}

std::unique_ptr<problem::Executable> prepare(const problem::OffsetsCheck& check, int device) {
  return std::make_unique<OffsetsChecker>(check, device);
}

void raise_reported(std::string_view call, Device device) {
  if (device.kind != Device::Kind::cuda) return;
  if (const std::optional<BadOffset> bad = take_report(device.index)) {
    fail("{}: nothing was run, because an earlier call on {} had bad data, and took all its groups as empty. There, {}",
         call, to_string(device), problem::describe(*bad));
  }
}

}  // namespace gemmsmith::cuda
