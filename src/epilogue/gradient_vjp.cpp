// Vector-Jacobian products inside an epilogue.

#include "epilogue/gradient_vjp.hpp"

#include <numeric>

#include "core/fail.hpp"
#include "epilogue/gradient_tape.hpp"
#include "gemmsmith/gradient.hpp"

namespace gemmsmith {
namespace epilogue {
namespace {

bool is_constant(const Value& value) { return value.expression().operation.kind == Operation::Kind::constant; }

std::vector<Value> pull_back(const Tape& tape, std::size_t primal_count, std::span<const Value> cotangents) {
  if (cotangents.size() != tape.outputs().size()) {
    fail("vjp: got {} cotangent(s) for {} output(s). Pass one for each, in a tuple if there are several.",
         cotangents.size(), tape.outputs().size());
  }
  std::vector<Cotangents> given;
  for (const Value& cotangent : cotangents) given.push_back({{Layout{}, cotangent}});
  std::vector<int> leaves(primal_count);
  std::iota(leaves.begin(), leaves.end(), 0);

  std::vector<Value> results;
  for (const Cotangents& found : tape.pull_back(given, leaves)) {
    // The select costs nothing, and gives a zero its primal's width.
    const Value& primal = tape.value(static_cast<int>(results.size()));
    results.push_back(found.empty() ? where(true, 0.0, primal) : found.begin()->second);
  }
  return results;
}

}  // namespace

std::vector<Value> vjp_of_values(std::span<const Value> outputs, std::span<const Value> primals,
                                 std::span<const Value> cotangents) {
  const Tape tape(outputs, primals);
  for (int i = 0; i < std::ssize(primals); ++i) {
    if (is_constant(primals[i])) fail("vjp: primal {} is a constant. Make it an input.", i + 1);
    if (!tape.is_used(i)) {
      fail(
          "vjp: the outputs were not computed from primal {}, or only through another primal. Give each primal a name "
          "of its own, and compute the outputs from those names.",
          i + 1);
    }
  }
  return pull_back(tape, primals.size(), cotangents);
}

}  // namespace epilogue

Vjp vjp(const std::function<std::vector<Value>(const std::vector<Value>&)>& function,
        const std::vector<Value>& primals) {
  if (primals.empty()) fail("vjp: there are no primals. Pass the function's arguments after it.");
  std::vector<Value> leaves;
  leaves.reserve(primals.size());
  for (const Value& primal : primals) leaves.push_back(call("primal", {primal}));
  const std::vector<Value> outputs = function(leaves);
  if (outputs.empty()) fail("vjp: the function returned nothing, but must return at least one value.");
  return {outputs, [tape = epilogue::Tape(outputs, leaves), count = leaves.size()](const std::vector<Value>& given) {
            return epilogue::pull_back(tape, count, given);
          }};
}

}  // namespace gemmsmith
