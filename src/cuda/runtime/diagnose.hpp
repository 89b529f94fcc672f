#pragma once

#include <vector>

#include "gemmsmith/system.hpp"

namespace gemmsmith::cuda {

std::vector<Finding> diagnose();

}  // namespace gemmsmith::cuda
