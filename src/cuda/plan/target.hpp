#pragma once

#include <string>
#include <string_view>

namespace gemmsmith::cuda {

/// What planning needs to know of a GPU.
struct Target {
  /// 90 for compute capability 9.0.
  int capability = 0;
  int sms = 0;
  /// Whether `sms` is fewer than the GPU has.
  bool limited = false;

  std::string name() const { return "sm_" + std::to_string(capability); }
  bool supported() const { return capability == 90; }
  Target limited_to(int max_sms) const { return max_sms < sms ? Target{capability, max_sms, true} : *this; }
  /// How many clusters of `size` blocks run at once. Those of 4 strand some SMs, whose groups are of uneven sizes.
  int clusters_of(int size) const { return size <= 2 || limited ? sms / size : sms * 10 / 11 / size; }
};

/// The most common GPU of an architecture, given as "sm_90".
Target typical_target(std::string_view architecture);

}  // namespace gemmsmith::cuda
