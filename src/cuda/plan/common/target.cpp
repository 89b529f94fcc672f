#include "cuda/plan/common/target.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"

namespace gemmsmith::cuda {
namespace {

constexpr int kib = 1024;

constexpr Target known_targets[] = {
    {.capability = 80, .sms = 108, .shared_bytes = 163 * kib},   // A100
    {.capability = 86, .sms = 82, .shared_bytes = 99 * kib},     // RTX 3090
    {.capability = 87, .sms = 16, .shared_bytes = 163 * kib},    // Jetson AGX Orin
    {.capability = 89, .sms = 128, .shared_bytes = 99 * kib},    // RTX 4090
    {.capability = 90, .sms = 132, .shared_bytes = 227 * kib},   // H100
    {.capability = 100, .sms = 148, .shared_bytes = 227 * kib},  // B200
    {.capability = 103, .sms = 148, .shared_bytes = 227 * kib},  // B300
    {.capability = 110, .sms = 20, .shared_bytes = 227 * kib},   // Jetson AGX Thor
    {.capability = 120, .sms = 170, .shared_bytes = 99 * kib},   // RTX 5090
    {.capability = 121, .sms = 48, .shared_bytes = 99 * kib},    // DGX Spark
};

const Target* find_known(int capability) {
  const auto* found = std::ranges::find(known_targets, capability, &Target::capability);
  return found != std::end(known_targets) ? found : nullptr;
}

/// 0 if it is no such name. The suffixes with which compilers name an architecture's own features change nothing.
int capability_of(std::string_view name) {
  if (!name.starts_with("sm_") || name.starts_with("sm_0")) return 0;
  name.remove_prefix(3);
  if (name.ends_with('a') || name.ends_with('f')) name.remove_suffix(1);
  int capability = 0;
  const char* end = std::from_chars(name.data(), name.data() + name.size(), capability).ptr;
  return end == name.data() + name.size() && name.size() <= 3 ? capability : 0;
}

}  // namespace

bool Target::is_known() const { return find_known(capability) != nullptr; }

Target typical_target(std::string_view architecture) {
  const Target target{.capability = capability_of(architecture), .sms = 128, .shared_bytes = 99 * kib};
  if (!target.supported()) {
    fail(
        "the architecture is {}, but {}, named by their compute capability. Name one such as 'sm_80', 'sm_90' or "
        "'sm_120'.",
        quoted_text(architecture), supported_gpus);
  }
  const Target* known = find_known(target.capability);
  return known != nullptr ? *known : target;
}

Target emulated_target(std::string_view architecture, const Target& hardware) {
  Target target = typical_target(architecture);
  if (target.level() > hardware.level() || (target.has_wgmma() && !hardware.has_wgmma())) {
    fail("{} has instructions that {} lacks. Name an older architecture.", target.name(), hardware.name());
  }
  if (target.shared_bytes > hardware.shared_bytes) {
    fail("{} has {} bytes of shared memory for a block, and this GPU has {}. Name an architecture with less.",
         target.name(), target.shared_bytes, hardware.shared_bytes);
  }
  target.sms = hardware.sms;
  target.emulated_on = hardware.capability;
  return target;
}

}  // namespace gemmsmith::cuda
