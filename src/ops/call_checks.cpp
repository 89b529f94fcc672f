#include "ops/call_checks.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "cuda/offsets.hpp"
#include "problem/overlap.hpp"
#include "problem/ragged.hpp"
#include "problem/tensor_checks.hpp"

namespace gemmsmith::ops {

CallChecks::CallChecks(std::string_view call, std::span<const Argument> arguments, std::size_t outputs)
    : call_(call), arguments_(arguments), outputs_(outputs) {
  const Argument& first = arguments.front();
  for (const auto& [name, tensor] : arguments) {
    if (tensor != nullptr) problem::check_tensor(call, name, *tensor, first.tensor->device, first.name);
  }
}

std::string_view CallChecks::name_of(const TensorView& tensor) const {
  return std::ranges::find(arguments_, &tensor, &Argument::tensor)->name;
}

void CallChecks::require_type(const TensorView& tensor, std::initializer_list<DType> types) const {
  if (std::ranges::find(types, tensor.dtype) != types.end()) return;
  std::vector<std::string_view> names;
  for (const DType type : types) names.push_back(to_string(type));
  fail<InvalidType>("{}: {} is {}, but here it must be {}. Convert it.", call_, name_of(tensor),
                    to_string(tensor.dtype), fmt::join(names, " or "));
}

void CallChecks::require_shape(const TensorView& tensor, const Dims& shape, std::string_view rule) const {
  if (tensor.shape == shape) return;
  fail("{}: {} is {}, but it needs {}. Pass one of {}.", call_, name_of(tensor), to_string(tensor.shape), rule,
       to_string(shape));
}

std::int64_t CallChecks::require_tokens(const TensorView& tensor, std::string_view what) const {
  if (tensor.shape.empty()) {
    fail("{}: {} has no axes, but its last must hold {}. Add one.", call_, name_of(tensor), what);
  }
  const std::int64_t tokens = element_count(with_last(tensor.shape, 1));
  if (tokens > INT32_MAX) {
    fail("{}: {} is {}, but there must be fewer than 2^31 tokens. Split the call.", call_, name_of(tensor),
         to_string(tensor.shape));
  }
  return tokens;
}

void CallChecks::require_expert_count(const TensorView& tensor, std::int64_t count) const {
  if (count >= 1 && count <= problem::max_groups) return;
  fail("{}: {} is {}, which makes {} experts, but there must be from 1 to {}.", call_, name_of(tensor),
       to_string(tensor.shape), count, problem::max_groups);
}

void CallChecks::require_memory() const {
  cuda::raise_reported(call_, arguments_.front().tensor->device);
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    const auto& [name, tensor] = arguments_[i];
    if (tensor == nullptr || element_count(tensor->shape) == 0) continue;
    problem::check_address(call_, name, *tensor);
    if (i + outputs_ < arguments_.size()) continue;
    problem::check_output(call_, name, *tensor, tensor->shape);
    for (const Argument& other : arguments_.first(i)) {
      if (other.tensor == nullptr || !problem::overlap(*other.tensor, *tensor)) continue;
      fail("{}: {} shares memory with {}, but an output must have its own. Write to another tensor.", call_, name,
           other.name);
    }
  }
}

}  // namespace gemmsmith::ops
