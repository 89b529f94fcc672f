#pragma once

// Kernels that no real GPU had run when they were written. Each *form* of them becomes a default only on a machine
// where `gemmsmith verify` has found it right and faster.

#include <cstdint>
#include <string_view>
#include <vector>

#include "cuda/plan/common/target.hpp"

namespace gemmsmith::cuda {

enum class Form : std::uint8_t { sixteen_bits, tf32, fp8, int8, block_scaled };

/// Users see the names, and stored verdicts hold them.
constexpr std::string_view name_of(Form form) {
  constexpr std::string_view names[] = {"16-bit", "tf32", "fp8", "int8", "block-scaled"};
  return names[static_cast<int>(form)];
}

/// Its bit in `Target::proven`.
constexpr unsigned bit_of(Form form) { return 1U << static_cast<int>(form); }
inline bool is_proven(Form form, const Target& target) { return (target.proven & bit_of(form)) != 0; }

/// Those that the architecture has the instructions for. sm_103 has none for int8.
inline std::vector<Form> forms_of(const Target& target) {
  if (target.has_scaled_mma()) return {Form::block_scaled};
  if (!target.has_tcgen05()) return {};
  std::vector<Form> forms = {Form::sixteen_bits, Form::tf32, Form::fp8, Form::int8, Form::block_scaled};
  if (target.capability == 103) std::erase(forms, Form::int8);
  return forms;
}

}  // namespace gemmsmith::cuda
