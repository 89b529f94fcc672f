#include "gemmsmith/plan.hpp"
#include "ops/layout_cache.hpp"

namespace gemmsmith {

Plan Plan::cached(const Epilogue& epilogue, const Arguments& arguments, const Options& options) {
  static auto& cache = *new LayoutCache<Plan>;
  thread_local problem::Signature signature;
  signature.assign(arguments);
  return cache.get({signature, options, &epilogue}, [&] { return Plan(Problem(epilogue, arguments, options)); });
}

}  // namespace gemmsmith
