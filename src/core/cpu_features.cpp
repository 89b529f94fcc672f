#include "core/cpu_features.hpp"

#include <algorithm>

#include "core/environment.hpp"
#include "core/fail.hpp"

namespace gemmsmith {
namespace {

InstructionSet supported_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return InstructionSet::avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return InstructionSet::avx2;
#endif
  return InstructionSet::baseline;
}

InstructionSet allowed_instruction_set() {
  const auto text = environment("GEMMSMITH_MAX_CPU_ISA");
  if (!text || *text == "avx512") return InstructionSet::avx512;
  if (*text == "avx2") return InstructionSet::avx2;
  if (*text == "baseline") return InstructionSet::baseline;
  fail(
      "GEMMSMITH_MAX_CPU_ISA is {}, but it must be 'baseline', 'avx2' or 'avx512'. Unset it to use all that the CPU "
      "has.",
      quoted_text(*text));
}

}  // namespace

InstructionSet instruction_set() {
  static const InstructionSet chosen = std::min(supported_instruction_set(), allowed_instruction_set());
  return chosen;
}

}  // namespace gemmsmith
