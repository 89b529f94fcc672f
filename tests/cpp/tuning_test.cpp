// Tuning's candidates, search, decision and records, with no GPU and no compiler.

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <future>
#include <set>
#include <thread>

#include "cuda/tuning/records.hpp"
#include "cuda/tuning/search.hpp"
#include "gemmsmith/error.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::cuda::tuning {
namespace {

using namespace std::chrono_literals;
using Names = std::vector<std::string>;

problem::Product product_of(std::int64_t m, std::int64_t n, std::int64_t k, DType dtype = DType::bfloat16,
                            const char* text = "return acc") {
  return Problem(Epilogue::parse(text), {.a = TensorView(nullptr, dtype, {m, k}),
                                         .b = TensorView(nullptr, dtype, {n, k}).transposed(),
                                         .outputs = {TensorView(nullptr, dtype, {m, n})}})
      .validated()
      .task.product;
}

Key key(const problem::Product& product) { return key_of(product, {}, "H100", typical_target("sm_90")); }

TEST(Tuning, CandidatesAreRankedAndLegalAndGoBeyondTheMenu) {
  for (const char* architecture : {"sm_90", "sm_86"}) {
    const Target target = typical_target(architecture);
    const problem::Product product = product_of(256, 1024, 4096);
    const std::vector<Candidate> all = list_candidates(product, {}, target);
    EXPECT_GT(all.size(), 24U);
    EXPECT_TRUE(std::ranges::is_sorted(all, {}, &Candidate::microseconds));
    EXPECT_EQ(shortlist(all, {.allow = {"hopper-*"}}).empty(), !target.has_wgmma());
    EXPECT_FALSE(shortlist(all, {.allow = {"portable-*-split*"}}).empty());
    EXPECT_FALSE(shortlist(all, {.allow = {"*-columns4"}}).empty());
    for (const Candidate& candidate : shortlist(all, {.max_kernels = 16})) {
      for (const std::string& config : candidate.configs) EXPECT_NO_THROW(plan_with(config, product, {}, target));
    }
  }
}

TEST(Tuning, CandidatesHoldTheWholeMenuAndNoConfigTwice) {
  const Target target = typical_target("sm_90");
  for (const problem::Product& product : {product_of(1300, 4096, 4096), product_of(16, 512, 8192)}) {
    std::set<std::string> names;
    for (const Candidate& candidate : list_candidates(product, {}, target)) {
      for (const std::string& config : candidate.configs) EXPECT_TRUE(names.insert(config).second) << config;
    }
    const Steps plan = plan_steps(product, {}, target);
    for (const std::string& config : plan.menu) EXPECT_TRUE(names.contains(config)) << config;
  }
}

TEST(Tuning, PatternsApplyBeforeTheCap) {
  const std::vector<Candidate> all = {{1, {"a", "a-rows2"}}, {2, {"b", "b-rows2", "b-rows4"}}, {3, {"c-rows2"}}};
  const auto left = shortlist(all, {.max_kernels = 1, .allow = {"*-rows?"}, .deny = {"a*", "*4"}});
  ASSERT_EQ(left.size(), 1U);
  EXPECT_EQ(left[0].configs, Names{"b-rows2"});
}

/// A config takes as many microseconds as its name starts with, and the default 100.
struct FakeTrials : Trials {
  bool compile(const std::string& config) override {
    clock += compile_seconds;
    if (config.ends_with("slow")) was_overtaken = checked.get_future().wait_for(10s) == std::future_status::ready;
    return !config.ends_with("spills");
  }
  Check check(const std::string& config) override {
    if (config.ends_with("quick")) checked.set_value();
    return config.ends_with("wrong") ? Check::differs : Check::agrees;
  }
  double time(const std::string& config) override {
    clock += time_seconds;
    timed.insert(config);
    return unit * (config.empty() ? 100 : std::stod(config));
  }
  double elapsed() override { return clock; }
  Outcome run(const std::vector<Candidate>& candidates, int threads = 1, double seconds = 5) {
    return search(candidates, *this, seconds, threads, [](const std::string&) {});
  }

  double compile_seconds = 0;
  double time_seconds = 0;
  std::atomic<double> clock = 0;
  std::set<std::string> timed;
  double unit = 1e-6;
  std::promise<void> checked;
  bool was_overtaken = false;
};

TEST(Tuning, TheFastestRightConfigWins) {
  FakeTrials trials;
  const Outcome outcome = trials.run({{0, {"10 wrong"}},
                                      {0, {"20 spills"}},
                                      {0, {"95", "80", "30 wrong"}},
                                      {0, {"90"}},
                                      {0, {"97"}},
                                      {0, {"120", "121"}}},
                                     4);
  EXPECT_EQ(outcome.winner, "80");
  EXPECT_EQ(outcome.rejected, (Names{"10 wrong", "30 wrong"}));
  EXPECT_EQ(outcome.times.size(), 5U);
  EXPECT_DOUBLE_EQ(outcome.times.at("120"), 120e-6);
  EXPECT_EQ(trials.timed, (std::set<std::string>{"", "95", "80", "90", "97", "120"}));
}

TEST(Tuning, AWinnerMustBeatTheNoise) {
  const Outcome outcome = FakeTrials().run({{0, {"99.5"}}});
  EXPECT_EQ(outcome.winner, "");
  EXPECT_DOUBLE_EQ(outcome.seconds, 1e-4);
  using Times = std::vector<double>;
  EXPECT_FALSE(beats(Times{90, 104, 96, 88, 101}, Times{100, 100, 100, 100, 100}));
  EXPECT_TRUE(beats(Times{96, 106, 116, 300, 136}, Times{100, 110, 120, 130, 140}));
}

TEST(Tuning, ASearchEndsInTime) {
  std::vector<Candidate> many;
  many.reserve(100);
  for (int i = 0; i < 100; ++i) many.push_back({0, {std::to_string(50 + i), std::to_string(200 + i)}});
  for (const double time_seconds : {0.001, 0.02, 0.05, 0.1}) {
    FakeTrials trials;
    trials.unit = time_seconds / 100;
    trials.compile_seconds = 0.7;
    trials.time_seconds = time_seconds;
    const Outcome outcome = trials.run(many);
    EXPECT_LE(trials.elapsed(), 5);
    if (time_seconds < 0.1) {
      EXPECT_EQ(outcome.winner, "50");
    }
  }
}

TEST(Tuning, ASlowCompilationHoldsUpNoOtherKernel) {
  FakeTrials trials;
  EXPECT_EQ(trials.run({{0, {"10 slow"}}, {0, {"50 quick"}}}, 2, 0.5).winner, "50 quick");
  EXPECT_TRUE(trials.was_overtaken);
}

TEST(Tuning, FewCompilationsQueueForTheCompiler) {
  struct Queueing final : FakeTrials {
    bool compile(const std::string&) override {
      const int sharers = ++running;
      most = std::max(most.load(), sharers);
      std::this_thread::sleep_for(20ms);
      --running;
      return true;
    }
    std::atomic<int> running = 0;
    std::atomic<int> most = 0;
  } trials;
  EXPECT_EQ(trials.run(std::vector<Candidate>(16, {0, {"50"}}), 16).winner, "50");
  EXPECT_LE(trials.most, 4);
}

TEST(Tuning, ResultsAgreeOnlyWithinRounding) {
  const auto same = [](const std::vector<float>& found, DType dtype = DType::float32) {
    const std::vector<float> expected = {100, 0, NAN};
    return agree(std::as_bytes(std::span(found)), std::as_bytes(std::span(expected)), dtype);
  };
  EXPECT_TRUE(same({100.01F, 0.01F, NAN}));
  EXPECT_FALSE(same({100.01F, 0, NAN}, DType::int32));
  EXPECT_FALSE(same({101, 0, NAN}));
  EXPECT_FALSE(same({100, NAN, NAN}));
  EXPECT_FALSE(same({INFINITY, 0, NAN}));
}

TEST(Tuning, AKeyHoldsAllButTheExactM) {
  const std::string text = key(product_of(2048, 512, 512)).text();
  EXPECT_EQ(key(product_of(2001, 512, 512)).text(), text);
  for (const problem::Product& other :
       {product_of(1024, 512, 512), product_of(2048, 520, 512), product_of(2048, 512, 520),
        product_of(2048, 512, 512, DType::float16), product_of(2048, 512, 512, DType::bfloat16, "return relu(acc)")}) {
    EXPECT_NE(key(other).text(), text);
  }
  EXPECT_NE(key_of(product_of(2048, 512, 512), {.max_sms = 8}, "H100", typical_target("sm_90")).text(), text);
}

TEST(Tuning, RecordsAreWholeUnderRivalWritersAndCanBeCopied) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / ("gemmsmith-records-" + std::to_string(getpid()));
  const Key own = key(product_of(8, 64, 64));
  const Records records(root / "here");
  {
    std::vector<std::jthread> writers(8);
    for (std::jthread& writer : writers) writer = std::jthread([&] { records.store(own, {"thin-16x32"}); });
  }
  EXPECT_EQ(records.find(own), Names(8, "thin-16x32"));
  const fs::path latest = records.store(own, {}).value();
  fs::copy(root / "here", root / "there", fs::copy_options::recursive);
  EXPECT_EQ(Records(root / "there").find(own).front(), "");
  EXPECT_TRUE(records.find(key(product_of(9, 64, 64))).empty());
  std::ofstream(latest) << "gemmsmith tuning record 1\n" << own.text() << "config: thin-16";
  EXPECT_EQ(records.find(own), Names(8, "thin-16x32"));
  fs::remove_all(root);
}

TEST(Tuning, BadLimitsAreRefused) {
  EXPECT_THROW(Tuning({.seconds = -1}), InvalidArgument);
  EXPECT_TRUE(Tuning().results().empty());
}

}  // namespace
}  // namespace gemmsmith::cuda::tuning
