#pragma once

/// The whole public API: fused matrix multiplication, `outputs = epilogue(A·B, inputs)`, on a GPU or the CPU.

#include "gemmsmith/activation.hpp"
#include "gemmsmith/deploy.hpp"
#include "gemmsmith/epilogue.hpp"
#include "gemmsmith/error.hpp"
#include "gemmsmith/experts.hpp"
#include "gemmsmith/formats.hpp"
#include "gemmsmith/gradient.hpp"
#include "gemmsmith/matmul.hpp"
#include "gemmsmith/plan.hpp"
#include "gemmsmith/problem.hpp"
#include "gemmsmith/quantize.hpp"
#include "gemmsmith/quantized.hpp"
#include "gemmsmith/sparse.hpp"
#include "gemmsmith/system.hpp"
#include "gemmsmith/tensor.hpp"
#include "gemmsmith/tuning.hpp"
#include "gemmsmith/work.hpp"
