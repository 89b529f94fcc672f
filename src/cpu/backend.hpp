#pragma once

#include <memory>
#include <vector>

#include "gemmsmith/plan.hpp"
#include "gemmsmith/system.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cpu {

/// Operands may be of any types. An `options.config` that does not apply is refused.
std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options);
/// Only refuses bad offsets, as a ragged product with any positions does before it writes.
std::unique_ptr<problem::Executable> prepare_check(const problem::Groups& groups);
Explanation explain(const problem::Product& product, const Options& options);

int thread_count();
void set_thread_count(int count);

std::vector<Finding> diagnose();

}  // namespace gemmsmith::cpu
