#pragma once

#include <functional>
#include <vector>

#include "gemmsmith/tensor.hpp"

namespace gemmsmith::cuda {

/// Captures at least `min_calls` calls in a CUDA graph, and returns the seconds per call of each of several replays.
std::vector<double> time_replays(int device, const std::function<void(int, Stream)>& call, int min_calls);

}  // namespace gemmsmith::cuda
