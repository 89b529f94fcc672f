#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/export.hpp"

namespace gemmsmith {

/// Where a gated activation finds gate and up: in the left and right halves, or in even and odd columns.
enum class GateLayout : std::uint8_t { halves, pairs };

namespace detail {
class TracedActivation;
}

/// The activation of `matmul` or `moe`. It is traced when it is made, and is cheap to copy.
class GEMMSMITH_API Activation {
 public:
  /// A built-in one, such as "swiglu".
  template <std::convertible_to<std::string_view> Name>
  Activation(const Name& name) : traced_(named(name)) {}
  /// A function of (x), or of (gate, up).
  template <std::invocable<Value> Function>
  Activation(const Function& function) : Activation(1, [&](std::span<const Value> v) { return function(v[0]); }) {}
  template <std::invocable<Value, Value> Function>
  Activation(const Function& function)
      : Activation(2, [&](std::span<const Value> v) { return function(v[0], v[1]); }) {}

  bool is_gated() const;

 private:
  friend class detail::TracedActivation;
  Activation(int arity, const std::function<Value(std::span<const Value>)>& function);
  static std::shared_ptr<const detail::TracedActivation> named(std::string_view name);
  std::shared_ptr<const detail::TracedActivation> traced_;
};

}  // namespace gemmsmith
