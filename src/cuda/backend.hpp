#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cuda {

struct Steps;
struct Target;

/// The planner's own choice, whatever has been tuned, for one product or for several side by side.
Steps plan_for(std::span<const problem::Product> products, const Options& options, const Target& target);
/// Compiles and loads the kernels of `plan`.
std::unique_ptr<problem::Executable> load(const Steps& plan, int device);

/// Plans, compiles and loads the kernels for a product on a GPU, as its tuning record says if it has one.
std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options, int device);
/// With the tuning records of `device`, if there is one.
Explanation explain(const problem::Product& product, const Options& options, const Target& target,
                    std::optional<int> device = {});

/// The same for products that share launches: see `plan_side_by_side`. A tuning record, which is of a product alone,
/// does not apply to them.
std::unique_ptr<problem::Executable> prepare_side_by_side(std::span<const problem::Product> products,
                                                          const Options& options, int device);
Explanation explain_side_by_side(std::span<const problem::Product> products, const Options& options,
                                 const Target& target);

}  // namespace gemmsmith::cuda
