#pragma once

// The array loops behind the CPU column of the table of primitives.

#include <cstddef>
#include <utility>

namespace gemmsmith::epilogue {

template <auto function, class Result, class... Operands>
void apply_each(Result (* /*signature*/)(Operands...), void* result, const void* const* operands, int count) {
  [&]<std::size_t... index>(std::index_sequence<index...>) {
    [count](Result* __restrict to, const Operands*... from) {
      for (int i = 0; i < count; ++i) to[i] = function(from[i]...);
    }(static_cast<Result*>(result), static_cast<const Operands*>(operands[index])...);
  }(std::index_sequence_for<Operands...>{});
}

/// The `CpuFunction` that applies a scalar function to each element.
template <auto function>
void each(void* result, const void* const* operands, int count) {
  apply_each<function>(function, result, operands, count);
}

void cpu_exp(void* result, const void* const* operands, int count);
void cpu_log(void* result, const void* const* operands, int count);
void cpu_tanh(void* result, const void* const* operands, int count);
void cpu_erf(void* result, const void* const* operands, int count);
void cpu_sigmoid(void* result, const void* const* operands, int count);

}  // namespace gemmsmith::epilogue
