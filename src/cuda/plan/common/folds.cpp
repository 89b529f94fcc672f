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
  std::vector<Step> folds;
  for (const problem::Product& fold : problem::defer_reductions(product, {device::piece_rows, width}))
    folds.emplace_back(map_step(fold, target)).purpose = "fold the partial results of a reduction";
  for (std::size_t i = 0; !steps.empty() && i < product.outputs.size(); ++i)
    steps.back().tensors.outputs[i].matrix = product.outputs[i];

  const bool is_plain = !steps.empty() && steps.back().family != nullptr && product.batch.empty();
  if (!is_plain || !suit_one_block(folds)) {
    std::ranges::move(folds, std::back_inserter(steps));
    return;
  }
  Step& multiply = steps.back();
  for (std::size_t i = 0; i < folds.size(); ++i) {
    multiply.geometry.folds.of[i] = {folds[i].geometry.rows, folds[i].geometry.width};
    std::ranges::copy(folds[i].tensors.all(), std::back_inserter(multiply.tensors.of_folds));
  }
  multiply.folds = std::move(folds);
  multiply.purpose += ", and fold the reductions in the last block";
}

}  // namespace gemmsmith::cuda
