// Configs, budgets and the planner's choices, with no compiler.

#include "cuda/plan/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cuda/device/ragged.hpp"
#include "cuda/plan/hopper_step.hpp"
#include "cuda/plan/shared_layout.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::cuda {
namespace {

/// Inputs whose names start with 'v' are row vectors, and the others are fp32 matrices.
problem::Product product_of(const char* text, std::int64_t m, std::int64_t n, std::int64_t k) {
  const Epilogue epilogue = Epilogue::parse(text);
  Arguments arguments{TensorView(nullptr, DType::bfloat16, {m, k}),
                      TensorView(nullptr, DType::bfloat16, {n, k}).transposed()};
  for (const std::string& name : epilogue.inputs()) {
    arguments.inputs.emplace_back(TensorView(nullptr, DType::float32, name[0] == 'v' ? Dims{n} : Dims{m, n}));
  }
  for (const OutputSpec& spec : infer_outputs(epilogue, arguments)) {
    arguments.outputs.emplace_back(nullptr, spec.dtype, spec.shape);
  }
  return Problem(epilogue, arguments).validated().work.product;
}

/// `groups` experts of `n` columns, over `m` rows that are gathered from a matrix of `k` columns, `k_stride` apart.
problem::Product experts_of(std::int64_t groups, std::int64_t m, std::int64_t n, std::int64_t k,
                            std::int64_t k_stride = 1) {
  return Problem(Epilogue(), {.a = TensorView(nullptr, DType::bfloat16, {100, k}, {k * k_stride, k_stride}, {}),
                              .b = TensorView(nullptr, DType::bfloat16, {groups, k, n}),
                              .outputs = {TensorView(nullptr, DType::bfloat16, {m, n})},
                              .offsets = TensorView(nullptr, DType::int32, {groups + 1}),
                              .gather = TensorView(nullptr, DType::int32, {m})})
      .validated()
      .work.product;
}

const Config& config_of(const Step& step) { return std::get<HopperKernel>(step.kernel).config; }

/// The step that multiplies.
Step plan(const problem::Product& product, const Options& options = {}, int most_accumulators = 256) {
  const auto spills = [&](const Step& step) { return config_of(step).accumulators() > most_accumulators; };
  const Steps planned = plan_steps(product, options, typical_target("sm_90"), spills);
  return *std::ranges::find_if(planned.steps,
                               [](const Step& step) { return std::holds_alternative<HopperKernel>(step.kernel); });
}

TEST(ConfigNames, ReadBackOrAreRefused) {
  for (const char* name :
       {"hopper-coop-128x256-c2x1", "hopper-pingpong-64x48-c1x1-s5-e16x2x3-rolled-columns4",
        "hopper-pingpong-192x128-c1x1-static-loadgather", "hopper-coop-128x128-c1x1-split7", "thin-16x32-w4",
        "hopper-coop-128x208-c2x1-swapped-s4", "hopper-coop-128x256-c1x2-swapped-elastic"}) {
    EXPECT_EQ(to_string(parse_config(name)), name);
  }
  for (const char* name : {"hopper", "hopper-coop-128x256", "hopper-coop-128x256-c2x1-", "hopper-coop-64x64-c1x1",
                           "hopper-coop-256x256-c1x1", "hopper-coop-128x-16-c1x1", "hopper-coop-128x99999999999-c1x1",
                           "hopper-coop-128x128-c3x1", "hopper-coop-128x128-c1x1-e24x1x1", "cpu-eigen", "dynamic-",
                           "copygather-dynamic"}) {
    EXPECT_THROW(parse_config(name), InvalidArgument) << name;
  }
}

TEST(SharedMemory, EveryTileFitsWithItsBuffersAligned) {
  for (const char* text : {"acc", "z = acc + v + c; z, cast(gelu(z), fp32)", "z = acc + v; z, swiglu(*pairs(z))",
                           "z = acc+a+b+c+d+e+f+g+h+v0+v1+v2+v3+v4+v5+v6+v7; z, z, z, z, z, z, z, join_halves(z, z)"}) {
    const problem::Product product = product_of(text, 512, 512, 512);
    for (int code = 0; code < 32; ++code) {
      const Config config{code % 2 == 0, (code % 2 == 0 ? 64 : 128) << (code / 2 % 2), 32 + code / 4 * 32};
      if (config.accumulators() > 208) continue;
      const std::optional<Fitted> fitted = fit(config, product);
      ASSERT_TRUE(fitted) << text << " " << to_string(config);
      const SharedLayout& shared = fitted->kernel.shared;
      EXPECT_LE(shared.total, hopper_shared_bytes);
      EXPECT_GE(fitted->kernel.stages, 3);
      EXPECT_EQ(shared.vectors % 16 + shared.stage_barriers % 8, 0);
      for (std::size_t i = 1 + product.b.size(); i < fitted->tensors.size(); ++i) {
        const KernelTensor& port = fitted->tensors[i];
        const bool is_output = i >= fitted->tensors.size() - product.outputs.size();
        const int places = is_output ? shared.outputs | shared.output_pitch : shared.inputs | shared.input_pitch;
        EXPECT_TRUE(!port.box || (places | port.offset) % (8 * port.box->line_bytes) == 0);
      }
    }
  }
}

TEST(Planner, UsesAtMostTwelveConfigsOverAllM) {
  for (const std::int64_t n : {768, 4096, 14336}) {
    std::set<std::string> configs;
    for (std::int64_t m = 2; m <= 16384; m += 1 + m / 50) {
      // The number of parts of K is an argument of the kernel.
      const std::string name = plan(product_of("acc", m, n, 4096)).config;
      configs.insert(name.find("-split") == std::string::npos ? name : name.substr(0, name.find("-split")) + "-split");
    }
    EXPECT_LE(configs.size(), 12);
    EXPECT_GE(configs.size(), 5);
  }
}

TEST(Planner, PicksAWidthThatFillsOneWave) {
  const Step step = plan(product_of("acc", 1024, 5120, 4096));
  EXPECT_EQ(step.geometry.order.count * step.shape.cluster, 128);
}

TEST(Planner, PutsNeighboursOnTheOperandThatTheyRequestMost) {
  const auto order = [](const char* config) {
    return plan(product_of("acc", 8192, 8192, 8192), {.config = config}).geometry.order;
  };
  EXPECT_EQ(order("hopper-coop-128x128-c2x1").at<0>(1).row, 0);
  EXPECT_EQ(order("hopper-coop-128x128-c1x2").at<0>(1).column, 0);
  EXPECT_EQ(order("hopper-coop-128x256-c2x1").bands.thickness.value, 8);
}

TEST(Planner, GivesAGraphThatSpillsASmallerTile) {
  const problem::Product product = product_of("acc", 8192, 8192, 8192);
  EXPECT_GT(config_of(plan(product)).accumulators(), 64);
  EXPECT_LE(config_of(plan(product, {}, 64)).accumulators(), 64);
}

TEST(Planner, GathersInTheLoaderUnlessItCannotOrIsAskedToCopy) {
  EXPECT_TRUE(plan(experts_of(8, 64, 512, 512)).product.gather);
  EXPECT_FALSE(plan(experts_of(8, 64, 512, 512, 2)).product.gather);
  EXPECT_FALSE(plan(experts_of(8, 64, 512, 512), {.config = "copygather"}).product.gather);
  EXPECT_FALSE(plan(experts_of(8, 64, 512, 512), {.config = "hopper-coop-128x128-c1x2"}).product.gather);
  EXPECT_THROW(plan(experts_of(8, 64, 512, 512), {.config = "hopper-coop-128x128-c1x2-loadgather"}), InvalidArgument);
}

TEST(Planner, NamesAConfigThatGivesTheSameStep) {
  for (const std::int64_t m : {64, 65536}) {
    const problem::Product product = experts_of(128, m, 4096, 2048);
    const Step step = plan(product);
    EXPECT_EQ(config_of(plan(product, {.config = step.config})), config_of(step));
  }
}

TEST(Planner, TakesTicketsWhereTilesOutnumberBlocksWithNoStepBefore) {
  const Step large = plan(product_of("acc", 8192, 8192, 8192));
  EXPECT_TRUE(large.takes_tickets);
  EXPECT_FALSE(large.schedule);
  EXPECT_FALSE(plan(experts_of(128, 8, 1536, 2048)).schedule);
  EXPECT_FALSE(plan(product_of("acc", 1024, 1024, 8192)).takes_tickets);
  EXPECT_FALSE(plan(product_of("acc", 8192, 8192, 8192), {.config = "static"}).takes_tickets);
}

TEST(Planner, SplitsKOnlyWhereTilesAreTooFew) {
  EXPECT_GT(plan(product_of("acc", 256, 256, 65536)).geometry.splits.value, 4);
  EXPECT_EQ(plan(product_of("acc", 4096, 4096, 65536)).geometry.splits.value, 1);
  EXPECT_EQ(plan(product_of("acc", 256, 256, 65536), {.config = "split3"}).geometry.splits.value, 3);
}

TEST(SplitK, PartsOfAGroupCoverItInWholeSteps) {
  for (const device::u32 size : {0, 1, 64, 65, 1000, 4096}) {
    for (const device::u32 parts : {1, 2, 7, 100}) {
      device::u32 next = 13;
      for (device::u32 index = 0; index < parts; ++index) {
        const device::Span part = device::part_of({13, 13 + size}, index, parts);
        EXPECT_EQ(part.begin, next);
        EXPECT_TRUE(part.size() % device::stage_depth == 0 || part.end == 13 + size);
        next = part.end;
      }
      EXPECT_EQ(next, 13 + size);
    }
  }
}

TEST(Planner, StaysWithinMaxSms) {
  for (const int sms : {1, 2, 3, 17, 100}) {
    const Step step = plan(product_of("acc", 8192, 8192, 512), {.max_sms = sms});
    EXPECT_LE(step.clusters * step.shape.cluster, sms);
  }
}

}  // namespace
}  // namespace gemmsmith::cuda
