#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gemmsmith::cuda {

/// What planning and compiling need to know of a GPU.
struct Target {
  /// 90 for compute capability 9.0.
  int capability = 0;
  int sms = 0;
  /// Whether `sms` is fewer than the GPU has.
  bool limited = false;

  /// The most that one block may have. An SM has 1 KiB more, and each block takes 1 KiB beyond what it asks for.
  int shared_bytes = 232448;
  /// The capability of the GPU that stands in for this one, or 0.
  int emulated_on = 0;
  /// A bit for each form that has been verified on this machine: see forms.hpp.
  unsigned proven = 0;

  bool has_wgmma() const { return capability == 90; }
  bool has_tcgen05() const { return capability == 100 || capability == 103; }
  /// Whether `mma.sync` applies scales of blocks.
  bool has_scaled_mma() const { return capability == 120 || capability == 121; }
  /// Whether cuda/model stands in for those two.
  bool is_modelled() const { return emulated_on != 0 && emulated_on != capability; }
  /// Whether `mma.sync` takes fp8.
  bool multiplies_fp8() const { return capability >= 89; }
  /// Whether it does so only by converting each instruction's operands to float16.
  bool converts_fp8() const { return capability >= 90 && capability < 120; }
  /// Whether a kernel can start before the previous one ends, and wait for it.
  bool has_dependent_launch() const { return capability >= 90; }
  /// The instructions that device code may use, which it knows as GEMMSMITH_ARCH: those of sm_80, sm_89 or sm_90.
  int level() const { return capability >= 90 ? 90 : capability == 89 ? 89 : 80; }
  /// Whether the library has heard of the architecture.
  bool is_known() const;
  std::string name() const { return "sm_" + std::to_string(capability); }
  bool supported() const { return capability >= 80; }
  auto operator<=>(const Target&) const = default;
  Target limited_to(std::optional<int> max_sms) const {
    return max_sms && *max_sms < sms ? Target{capability, *max_sms, true, shared_bytes, emulated_on, proven} : *this;
  }
  /// How many clusters of `size` blocks, up to 8, run at once. Those of more than 2 strand some SMs, since a cluster
  /// lies within one group of SMs. These are the numbers that an H100 with 132 reports.
  int clusters_of(int size) const {
    constexpr int of_132[] = {132, 66, 39, 30, 22, 17, 15, 15};
    return limited ? sms / size : sms * of_132[size - 1] / 132;
  }
};

constexpr const char* supported_gpus = "gemmsmith has kernels for GPUs from sm_80 (Ampere) on";

/// The most common GPU of an architecture, given as "sm_90". An unknown one gets the least shared memory of any.
Target typical_target(std::string_view architecture);

/// An architecture with the SMs of `hardware`, which is to run its kernels. Refuses one that asks too much of that.
Target emulated_target(std::string_view architecture, const Target& hardware);

}  // namespace gemmsmith::cuda
