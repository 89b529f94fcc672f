#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <iterator>
#include <span>
#include <string>
#include <vector>

#include "cuda/plan/families.hpp"
#include "gemmsmith/problem.hpp"

namespace gemmsmith::cuda {

struct Steps {
  std::vector<Step> steps;
  std::size_t workspace_bytes = 0;
  std::vector<std::string> menu;
  /// What the cost model expects of the product and its copies.
  double microseconds = 0;

  void add(std::vector<Step> more) { std::ranges::move(more, std::back_inserter(steps)); }
};

/// Compiles a step, and says whether ptxas spilled registers. If it is empty, nothing is compiled.
using Spills = std::function<bool(const Step&)>;

/// The steps that compute `product`. A tile that `spills` gives way to a smaller one.
Steps plan_steps(problem::Product product, const Options& options, Target target, const Spills& spills = {});

/// The steps of products that do not depend on each other, in shared launches where their kernels allow it. They have
/// one workspace. If there are several, `can_run_side_by_side` holds for each.
Steps plan_side_by_side(std::span<const problem::Product> products, const Options& options, const Target& target,
                        const Spills& spills = {});
bool can_run_side_by_side(const problem::Product& product, const Options& options);

/// The steps by which one family multiplies, once A has been converted. The last of them runs the epilogue, and
/// `product` becomes what that step computes.
Steps plan_family(const Family& family, problem::Product& product, const Request& asked, const Target& target,
                  const Spills& spills = {});

/// Whether the kernel that multiplies could serve `product`'s quantizing stores.
bool can_quantize_in_tile(const problem::Product& product, const Request& asked, const Target& target);
/// Whether that is also faster than a separate step.
bool should_quantize_in_tile(const problem::Product& product, const Options& options, const Target& target);

/// Whether the kernel of a product with no depth can give an input the result of the last store.
bool holds_whole_rows(const problem::Product& product);

/// One kernel that the tuner may time.
struct Candidate {
  /// By the cost model.
  double microseconds = 0;
  /// The ways to launch it, with the likeliest first: tile orders, schedules, or numbers of parts of K.
  std::vector<std::string> configs;
};

/// The steps of `product` with `config` forced. It also refuses one that cannot serve the product's quantizing stores.
Steps plan_with(const std::string& config, const problem::Product& product, Options options, const Target& target);

/// All that fit, whether or not the menu has them, with the fastest by the cost model first. Nothing is compiled.
std::vector<Candidate> list_candidates(const problem::Product& product, const Options& options, const Target& target);

}  // namespace gemmsmith::cuda
