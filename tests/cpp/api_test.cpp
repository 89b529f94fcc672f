// The public C++ API, on the GPU if there is one and otherwise on the CPU.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>
#include <vector>

#include "gemmsmith/gemmsmith.hpp"
#include "tensors.hpp"

namespace gemmsmith {
namespace {

TEST(Api, MatmulAddsABiasActivatesAndAccumulates) {
  // An odd K makes a GPU copy both operands, in workspace that the call finds for itself.
  const Tensor weight = filled({24, 7}, -1);
  const Tensor bias = filled({24}, 10, DType::float32);
  const Tensor out = filled({5, 24}, 100, DType::float32);
  matmul(filled({5, 7}, 1), weight.view().transposed(), out,
         {.bias = bias, .activation = "relu_sq", .accumulate = true});
  EXPECT_EQ(out.to_floats(), std::vector<float>(120, 109));
}

TEST(Api, MatmulTakesAFunctionAsItsActivation) {
  const Tensor out = filled({5, 12}, 0, DType::float32);
  matmul(filled({5, 7}, 1), filled({7, 24}, 1), out,
         {.bias = 1, .activation = [](const Value& gate, const Value& up) { return gate * up - 4; }});
  EXPECT_EQ(out.to_floats(), std::vector<float>(60, 60));
}

TEST(Api, APlanRunsAgainWithOtherTensorsAndNumbers) {
  const Value alpha = input("alpha");
  const Epilogue scaled({alpha}, {cast(alpha * acc(), DType::float16)});
  const Tensor a = filled({3, 9, 33}, 1);
  const Tensor b = filled({33, 8}, 1);
  const OutputSpec spec = infer_outputs(scaled, {a, b, {1.0}}).at(0);
  EXPECT_EQ(spec.shape, (Dims{3, 9, 8}));
  EXPECT_EQ(spec.dtype, DType::float16);

  const Tensor first(spec.shape, spec.dtype, default_device());
  const Plan plan{Problem(scaled, {a, b, {1.0}, {first}})};
  const Tensor scratch({static_cast<std::int64_t>(plan.workspace_bytes()) + 1}, DType::boolean, default_device());
  const std::span workspace(static_cast<std::byte*>(scratch.view().data) + 1, plan.workspace_bytes());
  for (const double number : {2.0, -0.5}) {
    const Tensor out(spec.shape, spec.dtype, default_device());
    plan.run({a, b, {number}, {out}}, workspace);
    EXPECT_EQ(out.to_floats(), std::vector<float>(216, 33 * number));
  }
  EXPECT_THROW(plan.run({a, filled({33, 9}, 1), {1.0}, {first}}, workspace), InvalidArgument);
  EXPECT_THROW(plan.run({a, b, {}, {first}}, workspace), InvalidArgument);
  EXPECT_THROW(plan.run({a, b, {1.0}, {TensorView(nullptr, spec.dtype, spec.shape, default_device())}}, workspace),
               InvalidArgument);
}

TEST(Api, ArgumentsKeepTemporaryTensorsAlive) {
  const Tensor out = filled({2, 2}, 0);
  const Arguments arguments{filled({2, 2}, 1), filled({2, 2}, 1).view().transposed(), {}, {out}};
  const Tensor would_reuse_their_memory[] = {filled({2, 2}, 7), filled({2, 2}, 7)};
  fused({}, arguments);
  EXPECT_EQ(out.to_floats(), std::vector<float>(4, 2));
}

TEST(Api, ANumberThatOnlyMeetsFloatsMayBeOfEitherKind) {
  const Tensor out = filled({8, 8}, 0);
  const auto with = [&](const Input& number) {
    return Arguments{filled({8, 8}, 1), filled({8, 8}, 1), {number}, {out}};
  };
  const Epilogue scaled = Epilogue::parse("s * acc + 1");
  Plan(Problem(scaled, with(1))).run(with(0.5));
  EXPECT_EQ(out.to_floats().front(), 5);
  EXPECT_EQ(explain(Problem(scaled, with(1)), "sm_90").steps.at(0).source,
            explain(Problem(scaled, with(0.5)), "sm_90").steps.at(0).source);
  EXPECT_THROW(Plan(Problem(Epilogue::parse("row() % s"), with(2))).run(with(0.5)), InvalidType);
  fused(Epilogue::parse("acc * 1e10 / (100000 * 100000) + s"), with(1));
  EXPECT_EQ(out.to_floats().front(), 9);
}

TEST(Api, ReducesRoundsAndJoinsWeights) {
  const Tensor first = filled({8, 16}, 1);
  const Tensor second = filled({8, 16}, 2);
  const Tensor rounded = filled({4, 32}, 0);
  const Tensor total = filled({4}, 1, DType::float32);
  const Value so_far = input("so_far");
  const Epilogue epilogue({so_far}, {cast(acc(), DType::bfloat16, Rounding::stochastic, UINT64_MAX),
                                     sum(acc(), {.axis = {-1}, .initial = so_far})});
  EXPECT_EQ(Epilogue::parse(epilogue.text()).text(), epilogue.text());
  fused(epilogue, {filled({4, 8}, 1), concat(first, second, -1), {total}, {rounded, total}});
  EXPECT_EQ(total.to_floats(), std::vector<float>(4, 1 + 16 * 8 + 16 * 16));
  EXPECT_EQ(rounded.to_floats().at(15), 8);
  EXPECT_EQ(rounded.to_floats().at(16), 16);
}

TEST(Api, TheChildOfAForkMayCallWhateverOtherThreadsWereDoing) {
  const auto multiplies = [] {
    const Tensor ones = Tensor::from_floats(std::vector(4, 1.0F), {2, 2}, DType::float32);
    const Tensor out({2, 2}, DType::float32);
    matmul(ones, ones, out);
    return out.to_floats().front() == 2;
  };
  ASSERT_TRUE(multiplies());
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) multiplies();
  });
  for (int child = 0; child < 60; ++child) {
    if (fork() == 0) {
      alarm(20);
      _exit(multiplies() ? 0 : 1);
    }
    int status = -1;
    wait(&status);
    ASSERT_EQ(status, 0);
  }
}

TEST(Api, AnOutputMayNotBeReadElsewhereThanItIsWritten) {
  const Value z = input("z");
  const auto [left, right] = halves(z);
  const Tensor a = filled({4, 8}, 1);
  const Tensor b = filled({8, 8}, 1);
  const Tensor wide = filled({4, 16}, 2);
  EXPECT_THROW(fused({{z}, {join_pairs(left + acc(), right)}}, {a, b, {wide}, {wide}}), InvalidArgument);
  fused({{z}, {join_halves(right + acc(), left + acc())}}, {a, b, {wide}, {wide}});
  EXPECT_EQ(wide.to_floats(), std::vector<float>(64, 10));
}

TEST(Api, ExplainNamesTheCopyThatAnOperandNeeds) {
  const auto describe = [](std::int64_t k) {
    const auto view = [](const Dims& shape) { return TensorView(nullptr, DType::float16, shape); };
    return explain(Problem({}, {view({64, k}), view({k, 64}), {}, {view({64, 64})}}), "sm_90");
  };
  EXPECT_EQ(describe(64).steps.size(), 1);
  EXPECT_EQ(describe(64).workspace_bytes, 0);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "copy 'a'", describe(65).steps.at(0).purpose);
  EXPECT_GE(describe(65).workspace_bytes, 64 * 65 * 2);
}

}  // namespace
}  // namespace gemmsmith
