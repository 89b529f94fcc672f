#include <gtest/gtest.h>

#include <algorithm>

#include "epilogue/gradient.hpp"
#include "epilogue/primitives.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "refusal.hpp"

namespace gemmsmith {
namespace {

using epilogue::differentiate;
using epilogue::Gradient;
using epilogue::GradientRequest;

using Values = std::vector<Value>;

GradientRequest everything(const Epilogue& epilogue, const std::vector<Dims>& shapes) {
  const std::vector<bool> per_output(epilogue.output_count(), true);
  return {8, 2, shapes, std::vector<bool>(shapes.size() + 1, true), per_output, per_output};
}

Gradient gradient_of(const std::string& text, const std::vector<Dims>& shapes = {}) {
  const Epilogue epilogue = Epilogue::parse(text);
  return differentiate(epilogue, everything(epilogue, shapes));
}

TEST(Vjp, EveryRealPrimitiveThatAGraphCanNameHasADerivative) {
  for (const epilogue::Primitive& row : epilogue::primitives()) {
    const bool is_named = refusal_of([&] { call(row.name, Values(row.arity(), acc())); }) == "no error";
    EXPECT_EQ(row.derivative != nullptr, is_named && row.result() == epilogue::Type::real) << row.name;
  }
}

TEST(Vjp, OperatorsAndTextGiveOneGraph) {
  const Value z = input("z");
  const auto [gate, up] = halves(z);
  const auto [outputs, pullback] = vjp([](const Values& x) { return Values{swiglu(x[0], x[1])}; }, {gate, up});
  const Values gradients = pullback({acc()});
  EXPECT_EQ(Epilogue({z}, {join_halves(gradients[0], gradients[1]), outputs[0]}).text(),
            Epilogue::parse("g = primal(halves(z)[0]); u = primal(halves(z)[1]); h = swiglu(g, u)\n"
                            "return join_halves(*vjp(h, (g, u), acc)), h")
                .text());
}

TEST(Vjp, SwigluTakesOneSigmoidAndNoMoreArithmeticThanByHand) {
  EXPECT_EQ(Epilogue::parse("inputs g, u; return vjp(swiglu(g, u), (g, u), acc)").text(),
            Epilogue::parse("inputs g, u; s = activation_sigmoid(g); d = acc * u\n"
                            "return d * s + d * g * (s - s * s), acc * (g * s)")
                .text());
}

TEST(Vjp, SharedValuesAreWalkedOnce) {
  const auto squarings = [](const Values& x) {
    Value value = x[0];
    for (int i = 0; i < 200; ++i) value = value * value;
    return Values{value};
  };
  const std::string text = Epilogue({}, vjp(squarings, {acc()}).pullback({acc()})).text();
  EXPECT_EQ(std::ranges::count(text, '+'), 200);
}

TEST(Vjp, TextRefusesPrimalsThatItCannotTellApart) {
  EXPECT_REFUSED(Epilogue::parse("vjp(swiglu(*halves(z)), halves(z), acc)"), "not computed from primal 1");
  EXPECT_REFUSED(Epilogue::parse("vjp(z * z, (z, z), acc)"), "not computed from primal");
  EXPECT_REFUSED(Epilogue::parse("c = 2.0; vjp(c * z, c, acc)"), "is a constant");
  EXPECT_REFUSED(Epilogue::parse("vjp((z, -z), z, acc)"), "1 cotangent(s) for 2 output(s)");
  EXPECT_REFUSED(Epilogue::parse("vjp(z, 'z', acc)"), "a string");
}

TEST(Differentiate, ALinearLayerSavesAndCopiesNothing) {
  const Gradient gradient = gradient_of("acc + bias + residual", {{8}, {5, 8}});
  EXPECT_EQ(gradient.saved, std::nullopt);
  EXPECT_EQ(gradient.gradients[0].cotangent, 0);
  EXPECT_EQ(gradient.gradients[1].output, 0);
  EXPECT_EQ(gradient.gradients[2].cotangent, 0);
  EXPECT_EQ(gradient.backward.value().epilogue.text(),
            Epilogue::parse("sum(cotangent0, axis=-2, keepdims=True)").text());
  EXPECT_EQ(gradient.backward.value().arguments, std::vector{2});
  EXPECT_FALSE(gradient_of("acc").backward);
}

TEST(Differentiate, AnOutputIsSavedOnlyIfItHoldsAllThatIsNeeded) {
  EXPECT_EQ(gradient_of("z = acc + bias; return gelu(z), z", {{8}}).saved, 1);
  EXPECT_EQ(gradient_of("relu(acc + bias)", {{8}}).saved, 0);
  EXPECT_EQ(gradient_of("gelu(acc + bias)", {{8}}).saved, 1);
  EXPECT_EQ(gradient_of("z = acc * s; return z, gelu(z)", {{}}).saved, 2);
  EXPECT_EQ(gradient_of("m = acc > 0; return m, where(m, acc, 0)").saved, 2);
  EXPECT_EQ(gradient_of("z = cast(acc, bf16, stochastic, 1); return z, gelu(z)").saved, 2);
  EXPECT_EQ(gradient_of("gelu(acc)").forward.text(), Epilogue::parse("gelu(acc), acc").text());
}

TEST(Differentiate, WhatIsSavedFollowsWhatIsWantedAndReusableButNotTheCotangents) {
  const Epilogue epilogue = Epilogue::parse("z = acc * s; return z, gelu(z)");
  GradientRequest request = everything(epilogue, {{}});
  request.wanted[1] = false;
  request.has_cotangent[1] = false;
  EXPECT_EQ(differentiate(epilogue, request).saved, 0);
  request.reusable[0] = false;
  EXPECT_EQ(differentiate(epilogue, request).saved, 2);
}

TEST(Differentiate, ReductionsAreDescribed) {
  const Gradient gradient =
      gradient_of("acc + 1, sum(acc, initial=total), absmax(halves(acc)[0], -1, True, 2)", {Dims{}});
  EXPECT_FALSE(gradient.reduced[0]);
  EXPECT_EQ(gradient.reduced[1].value().initial_input, 0);
  const Gradient::Reduction& largest = gradient.reduced[2].value();
  EXPECT_EQ(largest.reducer->name, "absmax");
  EXPECT_EQ(largest.initial_constant, 2);
  EXPECT_EQ(largest.columns, 4);
  EXPECT_EQ(gradient.saved, 3);
  EXPECT_EQ(gradient.unreduced.value().epilogue.text(), Epilogue::parse("halves(saved)[0]").text());
}

TEST(Differentiate, AnInputPerGroupIsSummedWithinItsGroup) {
  const Epilogue epilogue = Epilogue::parse("acc + x");
  const auto backward = [&](int rank, const Dims& shape) {
    GradientRequest request = everything(epilogue, {shape});
    request.rank = rank;
    request.per_group = {true};
    return differentiate(epilogue, request).backward.value().epilogue.text();
  };
  const auto sum_of = [](const std::string& options) {
    return Epilogue::parse("sum(cotangent0, " + options + ")").text();
  };
  for (const int rank : {2, 3}) {
    EXPECT_EQ(backward(rank, {8}), sum_of("-2, True, per_group=True"));
    EXPECT_EQ(backward(rank, {}), sum_of("(-2, -1), True, per_group=True"));
  }
  EXPECT_EQ(backward(3, {5, 1}), sum_of("-1, True, per_group=True"));
  EXPECT_EQ(backward(2, {5, 1}), sum_of("-1, True"));
  EXPECT_TRUE(gradient_of("sum(acc, 0, per_group=True)").reduced[0].value().per_group);
}

TEST(Differentiate, LimitsAreExplained) {
  EXPECT_REFUSED(gradient_of("acc * a * b * c * d * e * f * g * h", std::vector<Dims>(8)), "fewer gradients");
  EXPECT_REFUSED(gradient_of("y = gelu(acc); return y, y, y, y, y, y, y, y"), "already has 8 outputs");
  std::string chain = "y = acc";
  for (int i = 0; i < 1000; ++i) chain += "; y = tanh(y)";
  EXPECT_REFUSED(gradient_of(chain + "; return y"), "1024 nodes");
}

}  // namespace
}  // namespace gemmsmith
