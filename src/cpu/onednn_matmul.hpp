#pragma once

#include "core/shared_library.hpp"
#include "cpu/multiplier.hpp"
#include "gemmsmith/tensor.hpp"

namespace gemmsmith::cpu {

/// Finds oneDNN 3's matmul primitive in `library`, and says whether it is there. It is the only documented way to
/// that library's bfloat16 kernels.
bool load_onednn_matmul(const SharedLibrary& library);

/// A `MultiplyPacked` for `dtype`, float32 or bfloat16. The caller keeps oneDNN to this thread.
void onednn_matmul(DType dtype, const Factor& a, const void* b, std::int64_t columns, float* sums, bool add);
/// A `MultiplyRow`, likewise.
void onednn_row_matmul(const void* a, const Factor& b, float* sums, bool add);

}  // namespace gemmsmith::cpu
