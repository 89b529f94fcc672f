#pragma once

#include <memory>
#include <vector>

#include "gemmsmith/plan.hpp"
#include "gemmsmith/system.hpp"
#include "problem/executable.hpp"
#include "problem/offsets.hpp"

namespace gemmsmith::cpu {

/// Operands may be of any types. An `options.config` that does not apply is refused.
std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options);
std::unique_ptr<problem::Executable> prepare(const problem::OffsetsCheck& check);
Explanation explain(const problem::Product& product, const Options& options);

int thread_count();
void set_thread_count(int count);

std::vector<Finding> diagnose();

}  // namespace gemmsmith::cpu
