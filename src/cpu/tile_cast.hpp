#pragma once

#include <memory>

#include "problem/executable.hpp"
#include "problem/tile_cast.hpp"

namespace gemmsmith::cpu {

std::unique_ptr<problem::Executable> prepare(const problem::TileCast& cast);

}  // namespace gemmsmith::cpu
