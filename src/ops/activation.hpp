#pragma once

#include <map>
#include <optional>

#include "core/mutex.hpp"
#include "gemmsmith/activation.hpp"

namespace gemmsmith::detail {

/// How an expert layer's activation is quantized.
constexpr Block activation_block(Format format) { return {1, is_mx(format) ? 32 : 128}; }

/// What an `Activation` holds: its value in each place where a call may put it, and the epilogues made of those.
class TracedActivation {
 public:
  enum class Call : std::uint8_t { matmul, moe };
  struct Use {
    Call call = Call::matmul;
    bool has_bias = false;
    GateLayout layout = GateLayout::halves;
    bool accumulates = false;
    std::optional<Format> format = {};

    auto operator<=>(const Use&) const = default;
  };

  TracedActivation(int arity, const std::function<Value(std::span<const Value>)>& function);
  static const TracedActivation& of(const Activation& activation) { return *activation.traced_; }

  bool is_gated() const { return is_gated_; }
  /// Its inputs are the bias if there is one, then `out` if it accumulates. With a `format` it quantizes.
  const Epilogue& epilogue(const Use& use) const;

 private:
  struct Trace {
    std::vector<Value> inputs;
    Value result;
  };

  bool is_gated_;
  /// By the name of the bias, which may be empty.
  std::map<std::pair<std::string_view, GateLayout>, Trace> traces_;
  mutable Mutex mutex_;
  mutable std::map<Use, Epilogue> epilogues_;
};

}  // namespace gemmsmith::detail
