#include "ops/activation.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "core/mutex.hpp"

namespace gemmsmith {
namespace {

/// Whether a name is enough to call it by.
bool is_complete_activation(const FunctionInfo& info) {
  return info.is_activation && std::ranges::all_of(std::span(info.parameters).subspan(info.positional),
                                                   [](const FunctionInfo::Parameter& parameter) {
                                                     return parameter.default_value.has_value();
                                                   });
}

const FunctionInfo& require_complete_activation(std::string_view name) {
  std::vector<std::string_view> names;
  for (const FunctionInfo& info : functions()) {
    if (!is_complete_activation(info)) continue;
    if (info.name == name) return info;
    names.push_back(info.name);
  }
  fail("'activation' is {}, but the named ones are {}. Write any other, or one that needs a limit, as a function.",
       quoted_text(name), fmt::join(names, ", "));
}

std::vector<Value> split(const Value& value, int arity, GateLayout layout) {
  if (arity == 1) return {value};
  if (layout == GateLayout::pairs) return pairs(value);
  const auto [gate, up] = halves(value);
  return {gate, up};
}

}  // namespace

detail::TracedActivation::TracedActivation(int arity, const std::function<Value(std::span<const Value>)>& function)
    : is_gated_(arity == 2) {
  for (const std::string_view bias : {"", "bias", "bias_in"}) {
    std::vector<Value> inputs;
    const Value value = bias.empty() ? acc() : acc() + inputs.emplace_back(input(bias));
    for (const GateLayout layout : {GateLayout::halves, GateLayout::pairs})
      traces_.emplace(std::pair(bias, layout), Trace{inputs, function(split(value, arity, layout))});
  }
  // What no epilogue can hold is refused now.
  Epilogue({}, {traces_.at({"", GateLayout::halves}).result}, "'activation'");
}

const Epilogue& detail::TracedActivation::epilogue(const Use& use) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = epilogues_.find(use); found != epilogues_.end()) return found->second;
  const bool is_moe = use.call == Call::moe;
  auto [inputs, result] = traces_.at({!use.has_bias ? "" : is_moe ? "bias_in" : "bias", use.layout});
  if (use.accumulates) result = result + inputs.emplace_back(input("out"));
  const Epilogue made(inputs,
                      use.format ? quantize(result, *use.format, {activation_block(*use.format)}) : std::vector{result},
                      is_moe ? "moe" : "matmul");
  return epilogues_.emplace(use, made).first->second;
}

Activation::Activation(int arity, const std::function<Value(std::span<const Value>)>& function)
    : traced_(std::make_shared<detail::TracedActivation>(arity, function)) {}

std::shared_ptr<const detail::TracedActivation> Activation::named(std::string_view name) {
  static Mutex mutex;
  static auto& known = *new std::map<std::string_view, Activation>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(name); found != known.end()) return found->second.traced_;
  const FunctionInfo& info = require_complete_activation(name);
  const auto function = [&](std::span<const Value> values) { return call(info.name, {values.begin(), values.end()}); };
  return known.emplace(info.name, Activation(info.positional, function)).first->second.traced_;
}

bool Activation::is_gated() const { return traced_->is_gated(); }

}  // namespace gemmsmith
