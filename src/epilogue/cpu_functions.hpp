#pragma once

// The array loops behind the CPU column of the table of primitives.

#include <cstddef>
#include <utility>

#include "core/cpu_features.hpp"
#include "epilogue/primitives.hpp"

namespace gemmsmith::epilogue {

template <class Loop>
[[gnu::flatten]] void run_with_baseline(const Loop& loop) {
  loop();
}

#ifdef __x86_64__
template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void run_with_avx2(const Loop& loop) {
  loop();
}

template <class Loop>
[[gnu::target("avx512bw,avx512vl"), gnu::flatten]] void run_with_avx512(const Loop& loop) {
  loop();
}
#endif

/// Runs `loop`, compiled for the widest vectors that the CPU has. Nothing is contracted, so the bits are the same.
template <class Loop>
void vectorised(const Loop& loop) {
#ifdef __x86_64__
  const InstructionSet best = instruction_set();
  if (best == InstructionSet::avx512) return run_with_avx512(loop);
  if (best == InstructionSet::avx2) return run_with_avx2(loop);
#endif
  run_with_baseline(loop);
}

template <auto function, class Result, class... Operands>
[[gnu::always_inline]] inline void apply_to_arrays(int count, Result* __restrict to, const Operands*... from) {
  // `count` is already whole blocks. Saying so spares every loop its scalar tail.
  for (int i = 0; i < (count & -cpu_block); ++i) to[i] = function(from[i]...);
}

template <auto function, class Result, class... Operands>
void apply_each(Result (* /*signature*/)(Operands...), void* result, const void* const* operands, int count) {
  [&]<std::size_t... index>(std::index_sequence<index...>) {
    vectorised([=] {
      apply_to_arrays<function>(count, static_cast<Result*>(result), static_cast<const Operands*>(operands[index])...);
    });
  }(std::index_sequence_for<Operands...>{});
}

/// The `CpuFunction` that applies a scalar function to each element.
template <auto function>
void each(void* result, const void* const* operands, int count) {
  apply_each<function>(function, result, operands, count);
}

/// These are within 5e-7 of the true value, relatively, or one step where that is subnormal.
void cpu_exp(void* result, const void* const* operands, int count);
void cpu_exp2(void* result, const void* const* operands, int count);
void cpu_log(void* result, const void* const* operands, int count);
void cpu_tanh(void* result, const void* const* operands, int count);
void cpu_erf(void* result, const void* const* operands, int count);
void cpu_over_one_plus_exp(void* result, const void* const* operands, int count);
void cpu_sigmoid(void* result, const void* const* operands, int count);

}  // namespace gemmsmith::epilogue
