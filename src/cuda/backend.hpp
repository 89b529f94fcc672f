#pragma once

#include <memory>
#include <string_view>

#include "gemmsmith/plan.hpp"
#include "problem/executable.hpp"

namespace gemmsmith::cuda {

struct Steps;
struct Target;

/// The planner's own choice, whatever has been tuned.
Steps plan_for(const problem::Product& product, const Options& options, const Target& target);
/// Compiles and loads the kernels of `plan`.
std::unique_ptr<problem::Executable> load(const Steps& plan, int device);

/// Plans, compiles and loads the kernels for a product on a GPU, as its tuning record says if it has one.
std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options, int device);
/// Whether a kernel can serve `product`'s quantizing stores by itself.
bool quantizes_in_tile(const problem::Product& product, const Options& options, int device);
bool quantizes_in_tile(const problem::Product& product, const Options& options, std::string_view architecture);

Explanation explain(const problem::Product& product, const Options& options, int device);
/// The same for a typical GPU of an architecture, such as "sm_90".
Explanation explain(const problem::Product& product, const Options& options, std::string_view architecture);

}  // namespace gemmsmith::cuda
