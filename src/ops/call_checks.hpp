#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>

#include "gemmsmith/tensor.hpp"

namespace gemmsmith::ops {

/// The rules that the tensors of a call with named arguments keep.
class CallChecks {
 public:
  /// `name` has its quotes. A null `tensor` is an argument that was left out.
  struct Argument {
    std::string_view name;
    const TensorView* tensor;
  };

  /// Checks each tensor's sizes, and that it is on the first one's device. The last `outputs` are written.
  CallChecks(std::string_view call, std::span<const Argument> arguments, std::size_t outputs);

  void require_type(const TensorView& tensor, std::initializer_list<DType> types) const;
  /// `rule` says why it must have that shape.
  void require_shape(const TensorView& tensor, const Dims& shape, std::string_view rule) const;
  /// That it has an axis of `what` last, and returns how many tokens its other axes hold.
  std::int64_t require_tokens(const TensorView& tensor, std::string_view what) const;
  void require_expert_count(const TensorView& tensor, std::int64_t count) const;
  /// That there is memory behind every tensor, and that no output shares any. This is the last check before a call
  /// runs, so it also raises what its GPU has reported.
  void require_memory() const;

  std::string_view name_of(const TensorView& tensor) const;

 private:
  std::string_view call_;
  std::span<const Argument> arguments_;
  std::size_t outputs_;
};

/// `shape` with another size on its last axis.
inline Dims with_last(Dims shape, std::int64_t size) {
  shape[-1] = size;
  return shape;
}

}  // namespace gemmsmith::ops
