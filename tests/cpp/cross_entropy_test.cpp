#include <gtest/gtest.h>

#include <cmath>

#include "tensors.hpp"

namespace gemmsmith {
namespace {

TEST(CrossEntropy, GoesForwardAndBackward) {
  // The probabilities are 1/4 and 3/4, and the second token is ignored.
  const Tensor x = filled({2, 1}, 1, DType::float32), weight = tensor({0, std::log(3.0F)}, {2, 1}, DType::float32);
  const Tensor target = Tensor::from_floats(Floats{0, -100}, {2}, DType::int32, default_device());
  const Work forward(Recipe("linear_cross_entropy wanted=01"), {x, weight, target});
  const Tensors results = forward.run();
  EXPECT_NEAR(Tensor::copy_of(results[0].value(), {}).to_floats()[0], std::log(4.0F), 1e-6);
  const Tensor cotangent = filled({}, 2);
  const Work backward = forward.backward(results, {cotangent});
  const Floats gradient = Tensor::copy_of(backward.run()[1].value(), {}).to_floats();
  EXPECT_NEAR(gradient[0], -1.5, 1e-6);
  EXPECT_NEAR(gradient[1], 1.5, 1e-6);
  EXPECT_EQ(backward.flops(), 0);
}

TEST(CrossEntropy, ItsWorkspaceDoesNotGrowWithTheTokens) {
  constexpr std::int64_t classes = 128256, width = 64, chunk_bytes = 4096 * classes * 2;
  const auto bytes = [](const std::string& fields, std::int64_t tokens) {
    const TensorView x(nullptr, DType::bfloat16, {tokens, width}), weight(nullptr, DType::bfloat16, {classes, width});
    const TensorView target(nullptr, DType::int64, {tokens});
    return Work(Recipe("linear_cross_entropy " + fields), {x, weight, target}).workspace_bytes();
  };
  EXPECT_LT(bytes("wanted=11", 100000), chunk_bytes * 5 / 4);
  EXPECT_LT(bytes("", 100000), chunk_bytes / 8);
}

}  // namespace
}  // namespace gemmsmith
