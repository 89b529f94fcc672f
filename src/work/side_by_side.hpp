#pragma once

// Products that do not depend on each other, and so may share launches: see `Builder::side_by_side`.

#include <span>
#include <string>
#include <vector>

#include "work/builder.hpp"

namespace gemmsmith::work {

/// Neighbouring steps that run side by side, or one step alone.
struct Company {
  std::span<const Step> steps;

  /// In a list of problems.
  std::string line() const;
  std::vector<ops::Job> jobs() const;
};

std::vector<Company> companies_of(std::span<const Step> steps);

}  // namespace gemmsmith::work
