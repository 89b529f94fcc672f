#include <gtest/gtest.h>

#include <random>

#include "gemmsmith/gemmsmith.hpp"

namespace gemmsmith {
namespace {

std::string refusal(const std::string& text) {
  try {
    Epilogue::parse(text);
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "no error";
}

std::string repeated(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

TEST(EpilogueText, OperatorsAndTextGiveOneCanonicalForm) {
  const Value bias = input("bias");
  const Value z = 0.5 * acc() + bias;
  const Epilogue built({bias}, {z, cast(gelu(z), DType::float32)});
  EXPECT_EQ(built.text(), "version 1\ninputs bias\nv1 = 0.5 * acc + bias\nreturn v1, cast(gelu(v1), float32)\n");
  for (const char* text : {"z = .5*acc + bias; z, cast(gelu(z), fp32)",
                           "\xEF\xBB\xBF# A layer\r\n\r\ninputs bias\r\nreturn (5e-1 * acc + bias,  # first\r\n"
                           "\tcast(gelu(x=(0.5 * acc) + bias), dtype='float32'),)\r\n"}) {
    EXPECT_EQ(Epilogue::parse(text).text(), built.text());
  }
}

TEST(EpilogueText, AReductionPerGroupReadsBack) {
  const Epilogue built({}, {sum(acc(), {.axis = {0}, .initial = 1, .per_group = true})});
  EXPECT_EQ(built.text(), "version 1\nreturn sum(acc, axis=0, per_group=True, initial=1)\n");
  EXPECT_EQ(Epilogue::parse(built.text()).text(), built.text());
  EXPECT_EQ(Epilogue::parse("amax(acc, per_group=False)").text(), Epilogue::parse("amax(acc)").text());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "'per_group' must be True or False", refusal("sum(acc, per_group=1)"));
}

TEST(EpilogueText, OperatorsBindAsInPython) {
  const std::pair<const char*, const char*> cases[] = {
      {"-acc ** 2", "-(acc ** 2)"},
      {"2 ** -acc ** 2", "2 ** (-(acc ** 2))"},
      {"acc \\\r\n - 1", "acc - 1"},
      {"sum(acc, axis=None)", "sum(acc)"},
      {"acc - 1 - 2", "(acc - 1) - 2"},
      {"acc / 2 * 3 + 1", "((acc / 2) * 3) + 1"},
      {"row() & 1 == 0", "(row() & 1) == 0"},
      {"row() | 1 ^ 2 & 3 + 4", "row() | (1 ^ (2 & (3 + 4)))"},
      {"swiglu(*halves(acc))", "g, u = halves(acc); swiglu(up=u, gate=g)"},
      {"clamp(acc, 0, max=1)", "clamp(min=0, max=1, x=acc)"}};
  for (const auto& [terse, explicit_form] : cases) {
    EXPECT_EQ(Epilogue::parse(terse).text(), Epilogue::parse(explicit_form).text()) << terse;
  }
}

TEST(EpilogueText, RandomGraphsReadBackUnchanged) {
  constexpr const char* operators[] = {"+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<", ">=", "!="};
  std::mt19937 random(4);
  for (int trial = 0; trial < 500; ++trial) {
    const std::vector<Value> inputs = {input("v1"), input("exp")};
    std::vector<Value> values = {acc(), inputs[0], inputs[1], column(), -3, -0.0, 1e-42, 3e38, 1e9, true, -HUGE_VAL};
    const auto any = [&] { return values[random() % values.size()]; };
    for (int step = 0; step < 30; ++step) {
      switch (random() % 8) {
        case 0: values.push_back(call(random() % 2 == 0 ? "-" : "~", {any()})); break;
        case 1: values.push_back(swiglu_oai(any(), any(), any())); break;
        case 2: values.push_back(join_halves(pairs(any(), 4)[3], cast(any(), DType::boolean))); break;
        default: values.push_back(call(operators[random() % std::size(operators)], {any(), any()}));
      }
    }
    const Epilogue built(inputs, {values.back(), any()});
    ASSERT_EQ(Epilogue::parse(built.text()).text(), built.text());
  }
}

TEST(EpilogueText, ErrorsNameThePlaceAndTheCause) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "no outputs"},
      {"z = acc\nreturn z +", "line 2, column 11: expected a value"},
      {"acc $ 2", "'$'"},
      {"gleu(acc)", "no function 'gleu'"},
      {"inputs bias; acc + bais", "'bais' is neither an input nor assigned"},
      {"version 2; acc", "Upgrade gemmsmith"},
      {"relu(halves(acc))", "2 values stand where one is needed"},
      {"acc \u2212 1", "a character that is not ASCII"},
      {"max(acc, 0)", "swiglu_oai, row, column, cast, quantize, vjp"},
      {"swiglu_oai(acc, acc)", "needs a value for 'limit'"},
      {"0 < acc < 1", "do not chain"},
      {"cast(acc, float8)", "'float8' is not a type"},
      {"inputs x, x; acc", "two inputs are named 'x'"},
      {repeated("(", 30000) + "acc", "nest 64 deep"},
      {repeated("-", 30000) + "acc", "nest 64 deep"},
      {"acc" + repeated("+1", 1500), "at most 1024 nodes"},
      {"acc" + repeated("+1", 30000), "at most 1024 nodes"},
      {repeated(" ", 70000), "the limit is 65536"},
      {"acc" + repeated(",acc", 8), "from 1 to 8"},
      {"a+b+c+d+e+f+g+h+i+j+k+l+m+n+o+p+q", "the limit is 16"}};
  for (const auto& [text, cause] : cases) EXPECT_PRED_FORMAT2(testing::IsSubstring, cause, refusal(text));
}

}  // namespace
}  // namespace gemmsmith
