#pragma once

// The derivative of any list of jobs, which is how a backward pass is differentiated again.

#include <cstddef>
#include <map>
#include <optional>
#include <set>

#include "work/builder.hpp"

namespace gemmsmith::gradient {

/// Goes through jobs in reverse. Each root that they write gets a float32 twin for its gradient, which any view of it
/// maps onto. The jobs must write no element twice, except to add to it.
class Tape {
 public:
  explicit Tape(work::Builder& builder) : builder_(builder) {}

  /// A copy of `tensor` for the jobs to read, whose gradient will be found.
  TensorView source(const TensorView& tensor);
  /// Calls `add_jobs`, which adds those to differentiate.
  template <class AddJobs>
  auto record(const AddJobs& add_jobs) {
    first_ = builder_.steps.size();
    const bool was_taped = std::exchange(builder_.is_taped, true);
    auto result = add_jobs();
    builder_.is_taped = was_taped;
    find_varying();
    return result;
  }
  void seed(const TensorView& result, const TensorView& cotangent);
  void pull_back();
  /// None if nothing has reached it.
  std::optional<TensorView> gradient(const TensorView& tensor);

 private:
  void find_varying();
  /// Memory for the next term of a tensor's gradient, if it depends on a source.
  std::optional<TensorView> term_for(const TensorView& tensor);
  void reverse(const work::ProductCall& call);

  work::Builder& builder_;
  std::size_t first_ = 0, end_ = 0;
  std::set<int> varying_;
  /// By root.
  std::map<int, TensorView> twins_;
  /// The tensors and terms of the job that is being reversed.
  std::vector<std::pair<TensorView, TensorView>> terms_;
};

}  // namespace gemmsmith::gradient
