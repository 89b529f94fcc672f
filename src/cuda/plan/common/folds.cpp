#include "cuda/plan/common/folds.hpp"

#include <algorithm>

#include "problem/reductions.hpp"

namespace gemmsmith::cuda {
namespace {

/// Past this many turns of its threads, one block takes longer than a launch that has the whole GPU.
bool suit_one_block(const std::vector<Step>& folds) {
  constexpr std::int64_t threads = 256, most_turns = 2;
  std::int64_t turns = 0;
  for (const Step& fold : folds) {
    if (fold.product.groups || !fold.product.batch.empty()) return false;
    turns += (fold.product.rows * fold.product.width - 1) / threads;
  }
  return !folds.empty() && std::ssize(folds) <= device::FoldSizes::most && turns < most_turns;
}

}  // namespace

void finish_reductions(problem::Product& product, const Target& target, std::vector<Step>& steps) {
  const int width = steps.empty() ? 1 : steps.back().tile_width;
  const bool is_map = !steps.empty() && steps.back().family == nullptr;
  std::vector<Step> folds;
  for (const problem::Product& fold : problem::defer_reductions(product, {device::piece_rows, width, is_map}))
    folds.emplace_back(map_step(fold, target)).purpose = "fold the partial results of a reduction";
  for (std::size_t i = 0; !steps.empty() && i < product.outputs.size(); ++i)
    steps.back().tensors.outputs[i].matrix = product.outputs[i];

  // The last block knows itself by counting the others, so all must run.
  if (steps.empty() || steps.back().shape.cancels || !product.batch.empty() || !suit_one_block(folds)) {
    std::ranges::move(folds, std::back_inserter(steps));
    return;
  }
  Step& first = steps.back();
  for (std::size_t i = 0; i < folds.size(); ++i) {
    first.geometry.folds.of[i] = {folds[i].geometry.rows, folds[i].geometry.width};
    std::ranges::copy(folds[i].tensors.all(), std::back_inserter(first.tensors.of_folds));
  }
  first.folds = std::move(folds);
  first.purpose += ", and fold the reductions in the last block";
}

}  // namespace gemmsmith::cuda
