#include "gemmsmith/sparse.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "cpu/sparse24.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/sparse24.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/validated.hpp"
#include "refusal.hpp"

namespace gemmsmith {
namespace {

Sparse24 allocated(const Dims& shape, DType dtype) {
  const auto place = [](const PackedTensor& layout) {
    TensorView view = Tensor({static_cast<std::int64_t>(layout.bytes) / size_of(layout.dtype)}, layout.dtype);
    view.shape = layout.shape;
    view.strides = layout.strides;
    return view;
  };
  const Sparse24Layout layout = sparse24_layout(shape, dtype);
  return {place(layout.values), place(layout.positions)};
}

const std::vector<float> weight = {1, 0, 0, 0, 2, 5, 0, 6, 0, 7, 0, 0, 3, 0, 4, 0};
Tensor dense_weight() { return Tensor::from_floats(weight, {8, 2}, DType::bfloat16); }

TEST(Sparse, EitherOrientationCompressesMultipliesAndExpands) {
  const Tensor dense = dense_weight(), back({8, 2}, DType::bfloat16), out({2}, DType::float32);
  const Tensor x = Tensor::from_floats(std::vector<float>{1, 2, 3, 4, 5, 6, 7, 8}, {8}, DType::bfloat16);
  const Sparse24 b = allocated({8, 2}, DType::bfloat16), a = allocated({8, 2}, DType::bfloat16).transposed();
  sparse24(dense, b);
  sparse24(dense.view().transposed(), a);
  matmul(x, b, out);
  EXPECT_EQ(out.to_floats(), (std::vector<float>{60, 74}));
  matmul(a, x, out);
  EXPECT_EQ(out.to_floats(), (std::vector<float>{60, 74}));
  to_dense(a.transposed(), back);
  EXPECT_EQ(back.to_floats(), weight);
}

TEST(Sparse, TheCpuReadsAnyRangeOfK) {
  const Sparse24 b = allocated({8, 2}, DType::bfloat16);
  sparse24(dense_weight(), b);
  const cpu::Block kept{static_cast<std::byte*>(b.values.data), DType::bfloat16, 2, 4, b.values.strides[1], 1};
  const cpu::Block records{static_cast<std::byte*>(b.positions.data), DType::int64, 2, 2, 1, 2};
  for (int first = 0; first < 8; ++first) {
    for (int size = 1; first + size <= 8; ++size) {
      std::vector<float> lines(18, -1);
      cpu::SparseLines{kept, records, {first, size}}.load(lines.data(), 9);
      for (int i = 0; i < 18; ++i) EXPECT_EQ(lines[i], i % 9 < size ? weight[2 * (first + i % 9) + i / 9] : -1);
    }
  }
}

TEST(Sparse, ARefusedWeightWritesNothing) {
  const Sparse24 b = allocated({8, 2}, DType::bfloat16);
  sparse24(dense_weight(), b);
  EXPECT_REFUSED(sparse24(Tensor::from_floats(std::vector<float>(16, 1), {8, 2}, DType::bfloat16), b),
                 "b[0:4, 0] is [1, 1, 1, 1]");
  const Tensor back({8, 2}, DType::bfloat16);
  to_dense(b, back);
  EXPECT_EQ(back.to_floats(), weight);
}

TEST(Sparse, OtherLayoutsAreRefused) {
  const Tensor x({3, 8}, DType::bfloat16), out({3, 2}, DType::float32);
  const Sparse24 good = allocated({8, 2}, DType::bfloat16);
  EXPECT_REFUSED(matmul(x, Sparse24{Tensor({4, 2}, DType::bfloat16), good.positions}, out), "contiguous along axis -2");
  EXPECT_REFUSED(matmul(x, Sparse24{good.values, Tensor({1, 2}, DType::int64)}, out), "needs (2, 2)");
  EXPECT_REFUSED(matmul(x, Sparse24{good.values, Tensor({2, 2}, DType::int32)}, out), "must be int64");
  EXPECT_REFUSED(sparse24(Tensor({12, 2}, DType::bfloat16), good), "'out' is (8, 2), but the result is (12, 2)");
  EXPECT_REFUSED(sparse24_layout({6, 2}, DType::int8), "multiple of 4");

  const Epilogue plain = Epilogue::parse("return acc");
  const Plan plan(Problem(plain, {x, good, {}, {out}}));
  EXPECT_REFUSED(plan.run({x, good.values, {}, {out}}), "the positions of 'b' is no tensor");
}

TEST(Sparse, EveryPanelOfPositionsStartsOn16Bytes) {
  const Tensor x({3, 200}, DType::bfloat16), out({3, 5}, DType::float32);
  const Problem gated(matmul_epilogue({.activation = "swiglu"}), {x, allocated({200, 10}, DType::bfloat16), {}, {out}});
  const problem::Product& product = gated.validated().task.product;
  ASSERT_EQ(product.b_positions.size(), 2U);
  for (const problem::Matrix& panel : product.b_positions) {
    EXPECT_EQ(panel.offset % 16, 0);
    EXPECT_EQ(panel.row_stride % 2, 0);
    EXPECT_EQ(panel.rows, 200);
    EXPECT_EQ(panel.columns, 5);
    EXPECT_EQ(panel.blocks, (problem::Blocks{.rows = 64}));
  }
  EXPECT_EQ(product.b.front().rows, 100);
}

TEST(Sparse, KernelsCompileWithoutSpills) {
  if (!cuda::nvrtc().failure.empty()) GTEST_SKIP() << cuda::nvrtc().failure;
  for (const auto& [dtype, target] : {std::pair(DType::bfloat16, "sm_90"), std::pair(DType::int8, "sm_80")}) {
    const std::string& log =
        cuda::Kernel::get(cuda::sparse24_source(dtype), cuda::typical_target(target)).cubin(true)->log;
    EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos) << log;
    EXPECT_EQ(log.find("warning"), std::string::npos) << log;
  }
}

}  // namespace
}  // namespace gemmsmith
