#pragma once

#include <cstdint>

namespace gemmsmith {

/// The builds of gemmsmith's own loops. Each includes those before it.
enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

/// The best that this CPU has and GEMMSMITH_MAX_CPU_ISA allows. The variable is read once.
InstructionSet instruction_set();

}  // namespace gemmsmith
