#include <gtest/gtest.h>

#include <random>

#include "gemmsmith/deploy.hpp"
#include "refusal.hpp"
#include "tensors.hpp"

namespace gemmsmith {
namespace {

Floats floats_of(const std::optional<TensorView>& view) { return Tensor::copy_of(view.value(), {}).to_floats(); }

TensorView unread(const Dims& shape, DType dtype = DType::bfloat16) { return {nullptr, dtype, shape}; }

TEST(Work, AnMlpGoesForwardAndBackward) {
  const Tensor x = tensor({1, 2, -1, 1}, {2, 2}), up = tensor({1, 1, 1, 0}, {2, 2}), down = tensor({2, 3}, {1, 2});
  const Work forward(Recipe("mlp activation=relu").training({true, false, true, true}), {x, std::nullopt, up, down});
  const Tensors results = forward.run();
  EXPECT_EQ(floats_of(results[0]), (Floats{9, 0}));
  EXPECT_TRUE(forward.results()[1].value().is_kept);
  EXPECT_EQ(forward.saved(), (std::vector{0, 2, 3, 5}));

  const Work backward = forward.backward(results, {filled({2, 1}, 1)});
  const Tensors gradients = backward.run();
  EXPECT_EQ(floats_of(gradients[0]), (Floats{5, 2, 0, 0}));
  EXPECT_FALSE(gradients[1]);
  EXPECT_EQ(floats_of(gradients[2]), (Floats{2, 4, 3, 6}));
  EXPECT_EQ(floats_of(gradients[3]), (Floats{3, 1}));
  EXPECT_EQ(backward.flops(), 2 * forward.flops());
}

TEST(Work, ALoraLayerGoesForwardAndBackward) {
  const Tensor x = tensor({1, 2}, {1, 2}), w = tensor({1, 0, 1, 1}, {2, 2});
  const Tensor a = tensor({3, 1}, {1, 2}), b = tensor({1, 2}, {2, 1});
  const Work forward(Recipe("lora wanted=1011"), {x, w, a, b, std::nullopt, 2.0});
  const Tensors results = forward.run();
  EXPECT_EQ(floats_of(results[0]), (Floats{11, 23}));
  const Work backward = forward.backward(results, {filled({1, 2}, 1)});
  const Tensors gradients = backward.run();
  EXPECT_EQ(floats_of(gradients[0]), (Floats{20, 7}));
  EXPECT_EQ(floats_of(gradients[2]), (Floats{6, 12}));
  EXPECT_EQ(floats_of(gradients[3]), (Floats{10, 10}));
  EXPECT_EQ(backward.problems().size(), 4);
}

TEST(Work, TakesMorePartsThanAPlan) {
  const Tensor one = filled({2, 8}, 1), two = filled({2, 8}, 2), w = filled({16, 1}, 1), out = filled({2, 3}, 0);
  const Tensor twice = filled({16, 1}, 2), whole = filled({16, 3}, 1);
  fused(Epilogue(), {concat(one, two, -1), whole, {}, {out}});
  EXPECT_EQ(out.to_floats(), Floats(6, 24));
  const Operand parts = concat({w, twice, w}, -1);
  matmul(concat(one, two, -1), parts, out);
  EXPECT_EQ(out.to_floats(), (Floats{24, 48, 24, 24, 48, 24}));
  EXPECT_REFUSED(fused(Epilogue(), {concat(one, two, -1), parts, {}, {out}}), "more than two parts");
}

TEST(Work, FusedRunsAnEpilogueOfSeveralPasses) {
  const Value z = acc() * input("scale"), q = heads(z, 2);
  const Epilogue centred({input("scale")}, {join_heads(q - amax(q, {.axis = {-1}, .keepdims = true})), argmax(z)});
  const Tensor a = tensor({1, -1}, {2, 1}), b = tensor({1, 4, 4, 2}, {1, 4});
  const Tensor y = filled({2, 4}, 0), index = filled({2}, 9, DType::int32);
  const Arguments arguments{a, b, {2.0}, {y, index}};
  fused(centred, arguments);
  EXPECT_EQ(y.to_floats(), (Floats{-6, 0, 0, -4, 0, -6, -4, 0}));
  EXPECT_EQ(index.to_floats(), (Floats{1, 0}));
  EXPECT_REFUSED(Problem(centred, arguments), "several passes");
}

TEST(Work, AReusedSumNeverOverwritesAnInputEarly) {
  const Epilogue norm = Epilogue::parse("s = sum(x * x, axis=-1, keepdims=True); return x * rsqrt(s) * g, s");
  const Tensor a = filled({2, 0}, 0), b = filled({0, 4}, 0), x = filled({2, 4}, 1), g = filled({2, 1}, 2);
  const Arguments arguments{a, b, {x, g}, {filled({2, 4}, 0), g}};
  EXPECT_REFUSED(Problem(norm, arguments), "several passes");
  EXPECT_REFUSED(fused(norm, arguments), "shares memory");
}

TEST(Work, RunsInTheCallersWorkspace) {
  const Tensor x = filled({3, 8}, 1), w = filled({8, 8}, 1), y = filled({3, 8}, 0);
  const Work work(Recipe("mlp activation=relu"), {x, w, w, w}, {y});
  const Tensor memory({static_cast<std::int64_t>(work.workspace_bytes()) + 1}, DType::int8, default_device());
  const std::span workspace(static_cast<std::byte*>(memory.view().data) + 1, work.workspace_bytes());
  work.run(workspace, nullptr);
  EXPECT_EQ(y.to_floats(), Floats(24, 512));
  EXPECT_REFUSED(work.run(workspace.first(8), nullptr), "'workspace'");
  EXPECT_REFUSED(Work(work.recipe(), work.arguments()).run(workspace, nullptr), "not among the outputs");
}

TEST(Work, AGradientThatIsNotWantedCostsNoJob) {
  const auto jobs = [](const std::string& wanted) {
    const Work forward(Recipe("linear wanted=" + wanted), {unread({4, 8}), unread({16, 8})});
    return forward.backward({unread({4, 16})}, {unread({4, 16})}).problems().size();
  };
  EXPECT_EQ(jobs("11"), 2);
  EXPECT_EQ(jobs("10"), 1);
}

TEST(Work, ExtentsHoldForOtherSizes) {
  const Recipe recipe("product epilogue=quantize(swiglu(*halves(acc)), e4m3, block=(1, 128))");
  const Work known(recipe, {unread({2, 5, 8}), unread({8, 512})});
  const std::vector<Dims> shapes = {{3, 70, 16}, {16, 600}};
  const Work other(recipe, {unread(shapes[0]), unread(shapes[1])});
  for (int result = 0; result < 2; ++result) {
    Dims shape;
    for (const Extent& extent : known.results()[result].value().extents) {
      std::int64_t sum = extent.divisor - 1;
      for (Extent::Term term : extent.terms) {
        for (const auto [leaf, axis] : term.axes) term.factor *= shapes[leaf][axis];
        sum += term.factor;
      }
      shape.push_back(sum / extent.divisor * extent.multiple);
    }
    EXPECT_EQ(shape, other.results()[result].value().shape);
  }
}

TEST(Work, MistakesAreNamed) {
  const TensorView square = unread({8, 8});
  EXPECT_REFUSED(Recipe("attention"), "no kind of recipe");
  EXPECT_REFUSED(Recipe("matmul version=2"), "later version");
  EXPECT_REFUSED(Recipe("matmul colour=red"), "colour");
  EXPECT_REFUSED(Recipe("backward of=matmul"), "wants no gradient");
  EXPECT_REFUSED(Work(Recipe("matmul"), {square}), "'b'");
  EXPECT_REFUSED(Work(Recipe("combine"), {square, square, square, square}), "more arguments");
  EXPECT_REFUSED(Work(Recipe("matmul"), {square, square}).run(), "'a'");
  EXPECT_REFUSED(Work(Recipe("matmul wanted=1"), {square, square}).backward({square}, {unread({8, 4})}), "cotangent 0");
  EXPECT_REFUSED(export_source(Work(Recipe("mlp"), {square, square, square, square}), {"sm_80"}), "a single product");
}

TEST(Work, AConcatAlongAnAxisThatItsPartsLackIsRefused) {
  const Leaf matrix(unread({4, 4}, DType::bfloat16)), vector(unread({4}, DType::bfloat16));
  for (const auto& [axis, part] : {std::pair("-2", vector), {"9", matrix}, {"-4294967297", matrix}}) {
    Bundle bundle;
    bundle.leaves = {matrix, part, part};
    bundle.forms = std::string("t,concat:") + axis + ",t,t,";
    EXPECT_NE(refusal_of([&] { Work(Recipe("matmul"), bundle); }).find("do not both have"), std::string::npos) << axis;
  }
}

TEST(Work, AnyArgumentsAreEitherPlannedOrRefused) {
  const std::vector<std::string> recipes = {"matmul activation=swiglu",
                                            "linear",
                                            "mlp",
                                            "linear_cross_entropy",
                                            "linear_cross_entropy reduction=none",
                                            "moe",
                                            "route top_k=2",
                                            "combine",
                                            "sort_by_expert num_experts=2",
                                            "quantize format=mxfp4",
                                            "quantize format=int8 block=[1,2]",
                                            "dequantize",
                                            "sparse24",
                                            "to_dense",
                                            "product epilogue=amax(acc * c, axis=-1), acc"};
  const std::vector<std::string> forms = {
      "quantized:0:0,", "quantized:1:32:mxfp4,", "sparse:4:1:0:0,", "concat:-1,", "concat:-2,", "group,", "x,"};
  std::mt19937 random(0);
  const auto pick = [&](const auto& choices) { return *(choices.begin() + random() % choices.size()); };
  int planned = 0;
  for (int round = 0; round < 20000; ++round) {
    Bundle bundle;
    std::vector<bool> wanted;
    for (int count = 1 + static_cast<int>(random() % 7); count > 0; --count) {
      Dims shape;
      for (int rank = pick(std::array{0, 1, 2, 2, 2, 2, 3}); rank > 0; --rank)
        shape.push_back(pick(std::array{0, 1, 2, 4, 4, 4, 4, 4, 4}));
      const DType dtype = random() % 3 != 0 ? DType::bfloat16
                                            : pick(std::array{DType::int32, DType::int8, DType::uint8, DType::float32});
      bundle.leaves.push_back(random() % 8 == 0 ? Leaf() : random() % 16 == 0 ? Leaf(2.0) : Leaf(unread(shape, dtype)));
      bundle.forms += random() % 8 == 0 ? pick(forms) : "t,";
      wanted.push_back(random() % 4 == 0);
    }
    const auto plan = [&] {
      const Work work(Recipe(pick(recipes)).training(wanted), bundle);
      if (!work.recipe().wanted().empty()) work.saved();
    };
    planned += refusal_of(plan) == "no error" ? 1 : 0;
  }
  EXPECT_GT(planned, 100);
}

}  // namespace
}  // namespace gemmsmith
