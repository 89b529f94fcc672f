#include "problem/picks.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "problem/operands.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::problem {

void place_picks(const TensorView& picks, Validated& problem) {
  check_index_type(problem.epilogue.name(), "'picks'", picks);
  for (Task* task : {&problem.task, problem.in_tile ? &*problem.in_tile : nullptr}) {
    // Where all matrices share their B, the batch has become rows.
    if (task == nullptr || task->product.batch.empty()) continue;
    Product& product = task->product;
    const auto reduces = [](const epilogue::Store& store) { return store.port.fold != nullptr; };
    if (picks.shape.size() != 1 || picks.shape[0] < 1 || picks.shape[0] > most_picks || product.batch.size() > 1 ||
        product.groups || product.gather || std::ranges::any_of(product.epilogue.stores, reduces)) {
      fail("'picks' is {}, but must be 1 to {} indices into the one batch axis of a dense product with no reduction.",
           to_string(picks.shape), most_picks);
    }
    if (product.depth > 0) product.picks = column_of(picks, Slot::picks, product.batch);
  }
}

}  // namespace gemmsmith::problem
