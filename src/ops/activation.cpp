#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "core/mutex.hpp"
#include "gemmsmith/experts.hpp"

namespace gemmsmith {
namespace {

/// Whether a name is enough to call it by.
bool is_complete_activation(const FunctionInfo& info) {
  return info.is_activation && std::ranges::all_of(std::span(info.parameters).subspan(info.positional),
                                                   [](const FunctionInfo::Parameter& parameter) {
                                                     return parameter.default_value.has_value();
                                                   });
}

const FunctionInfo& require_activation(std::string_view name) {
  std::vector<std::string_view> names;
  for (const FunctionInfo& info : functions()) {
    if (!is_complete_activation(info)) continue;
    if (info.name == name) return info;
    names.push_back(info.name);
  }
  fail("moe: 'activation' is {}, but the named ones are {}. Write any other, or one that needs a limit, as a function.",
       quoted_text(name), fmt::join(names, ", "));
}

std::vector<Value> split(const Value& value, int arity, GateLayout layout) {
  if (arity == 1) return {value};
  if (layout == GateLayout::pairs) return pairs(value);
  const auto [gate, up] = halves(value);
  return {gate, up};
}

}  // namespace

struct Activation::Traces {
  bool is_gated = false;
  /// By whether there is a bias, and by layout.
  Epilogue epilogues[2][2] = {};
};

Activation::Activation(int arity, const std::function<Value(std::span<const Value>)>& function) {
  Traces traces{.is_gated = arity == 2};
  const Value bias = input("bias_in");
  for (const GateLayout layout : {GateLayout::halves, GateLayout::pairs}) {
    const auto index = static_cast<int>(layout);
    traces.epilogues[0][index] = Epilogue({}, {function(split(acc(), arity, layout))}, "moe");
    traces.epilogues[1][index] = Epilogue({bias}, {function(split(acc() + bias, arity, layout))}, "moe");
  }
  traces_ = std::make_shared<const Traces>(std::move(traces));
}

Activation Activation::named(std::string_view name) {
  static Mutex mutex;
  static auto& known = *new std::map<std::string_view, Activation>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(name); found != known.end()) return found->second;
  const FunctionInfo& info = require_activation(name);
  const auto function = [&](std::span<const Value> values) { return call(info.name, {values.begin(), values.end()}); };
  return known.emplace(info.name, Activation(info.positional, function)).first->second;
}

bool Activation::is_gated() const { return traces_->is_gated; }

const Epilogue& Activation::epilogue(bool has_bias, GateLayout layout) const {
  return traces_->epilogues[has_bias ? 1 : 0][layout == GateLayout::pairs ? 1 : 0];
}

}  // namespace gemmsmith
