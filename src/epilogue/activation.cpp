#include "gemmsmith/activation.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "core/mutex.hpp"
#include "epilogue/graph.hpp"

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

}  // namespace

Epilogue Activation::named(std::string_view name) {
  static Mutex mutex;
  static auto& known = *new std::map<std::string_view, Activation>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(name); found != known.end()) return found->second.formula_;
  const FunctionInfo& info = require_complete_activation(name);
  const Activation made = info.positional == 1
                              ? Activation([&](const Value& x) { return call(name, {x}); })
                              : Activation([&](const Value& gate, const Value& up) { return call(name, {gate, up}); });
  return known.emplace(info.name, made).first->second.formula_;
}

Activation Activation::parse(std::string_view text) {
  const Epilogue parsed = Epilogue::parse(text, "'activation'");
  const std::vector<std::string>& names = parsed.inputs();
  const bool is_gated = std::ranges::is_permutation(names, std::array{"gate", "up"});
  const bool reads_acc = std::ranges::any_of(parsed.graph().expanded.nodes, [](const epilogue::Node& node) {
    return node.operation.kind == epilogue::Operation::Kind::acc;
  });
  if (parsed.output_count() != 1 || reads_acc || (!is_gated && names != std::vector<std::string>{"x"})) {
    fail(
        "the activation is {}, but it must give one value, from 'gate' and 'up' or from 'x' alone. Write it like "
        "\"swiglu(gate, up)\" or \"gelu(x)\".",
        quoted_text(text));
  }
  if (!is_gated) return [&](const Value& x) { return parsed.apply(acc(), {x}).front(); };
  return [&](const Value& gate, const Value& up) {
    return parsed.apply(acc(), names.front() == "gate" ? std::vector{gate, up} : std::vector{up, gate}).front();
  };
}

std::vector<Value> Activation::arguments_in(const Value& z, GateLayout layout) const {
  if (!is_gated() && layout == GateLayout::pairs)
    fail("'gate_layout' is pairs, but there is no gated activation. Choose one, such as swiglu.");
  if (!is_gated()) return {z};
  if (layout == GateLayout::pairs) return pairs(z);
  const auto [gate, up] = halves(z);
  return {gate, up};
}

}  // namespace gemmsmith
