// Configs, budgets and the planner's choices, and what an export takes. None of it needs a compiler.

#include "cuda/plan/planner.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "cuda/codegen/source.hpp"
#include "cuda/device/common/ragged.hpp"
#include "cuda/plan/hopper/kernel.hpp"
#include "gemmsmith/deploy.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/validated.hpp"
#include "refusal.hpp"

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
  return Problem(epilogue, arguments).validated().task.product;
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
      .task.product;
}

/// Of an MXFP4 weight in fragment order.
problem::Product narrow_product(std::int64_t m, std::int64_t n, std::int64_t k) {
  Quantized b = Quantized::mx(Format::mxfp4, TensorView(nullptr, DType::uint8, {n, k / 2}),
                              TensorView(nullptr, DType::uint8, {n, k / 32}));
  b.fragment_order = true;
  return Problem(Epilogue(), {.a = TensorView(nullptr, DType::bfloat16, {m, k}),
                              .b = b.transposed(),
                              .outputs = {TensorView(nullptr, DType::bfloat16, {m, n})}})
      .validated()
      .task.product;
}

hopper::Config config_of(const Step& step) { return hopper::read_config(parse_config(step.config).tile).value(); }

/// The step that multiplies.
Step plan(const problem::Product& product, const Options& options = {}, int most_accumulators = 256) {
  const auto spills = [&](const Step& step) { return config_of(step).accumulators() > most_accumulators; };
  const Steps planned = plan_steps(product, options, typical_target("sm_90"), spills);
  return *std::ranges::find_if(planned.steps, [](const Step& step) { return step.family == &hopper_family; });
}

TEST(ConfigNames, ReadBackOrAreRefused) {
  for (const char* name :
       {"hopper-coop-128x256-c2x1", "hopper-pingpong-64x48-c1x1-s5-e16x2x3-rolled-columns4",
        "hopper-pingpong-192x128-c1x1-static-loadgather", "hopper-coop-128x128-c1x1-split7", "thin-16x32-w4",
        "hopper-coop-128x208-c2x1-swapped-s4", "hopper-coop-128x256-c1x2-swapped-elastic",
        "portable-64x64-w2x2-s3-rows2-split4", "portable-copygather",
        "hopper-coop-128x64-c1x1-swapped-kcluster-s4-split3", "split4-static", "narrow",
        "narrow-256x128-c1x2-k64-b1-s4-rows4", "narrow-16x64-c1x1-kcluster-g2-t2-split8"}) {
    EXPECT_EQ(to_string(parse_config(name)), name);
  }
  for (const char* name : {"hopper",
                           "hopper-coop-128x256",
                           "hopper-coop-128x256-c2x1-",
                           "hopper-coop-64x64-c1x1",
                           "hopper-coop-256x256-c1x1",
                           "hopper-coop-128x-16-c1x1",
                           "hopper-coop-128x99999999999-c1x1",
                           "hopper-coop-128x128-c3x1",
                           "hopper-coop-128x128-c1x1-e24x1x1",
                           "cpu-eigen",
                           "dynamic-",
                           "copygather-dynamic",
                           "-split4",
                           "rows8",
                           "portable-rows8",
                           "thin-16x32-split2",
                           "narrow-24x128-c1x1",
                           "narrow-16x64-c1x1-g2",
                           "narrow-16x256-c1x1-kcluster-g2",
                           "narrow-16x96-c1x1",
                           "narrow-16x128-c1x2-kcluster",
                           "narrow-16x128-c1x1-kcluster-split9"}) {
    EXPECT_THROW(parse_config(name), InvalidArgument) << name;
  }
}

TEST(SharedMemory, EveryTileFitsWithItsBuffersAligned) {
  for (const char* text : {"acc", "z = acc + v + c; z, cast(gelu(z), fp32)", "z = acc + v; z, swiglu(*pairs(z))",
                           "z = acc+a+b+c+d+e+f+g+h+v0+v1+v2+v3+v4+v5+v6+v7; z, z, z, z, z, z, z, join_halves(z, z)"}) {
    const problem::Product product = product_of(text, 512, 512, 512);
    for (int code = 0; code < 32; ++code) {
      const hopper::Config config{code % 2 == 0, (code % 2 == 0 ? 64 : 128) << (code / 2 % 2), 32 + code / 4 * 32};
      if (config.accumulators() > 208) continue;
      const std::optional<hopper::Kernel> kernel = hopper::fit(config, product, false);
      ASSERT_TRUE(kernel) << text << " " << config.name();
      const hopper::SharedLayout& shared = kernel->shared;
      EXPECT_LE(shared.total, hopper::shared_bytes);
      EXPECT_GE(kernel->stages, 3);
      EXPECT_EQ(shared.vectors % 16 + shared.stage_barriers % 8, 0);
      const auto is_aligned = [](const KernelTensor& port, int places) {
        return !port.box || (places | port.offset) % (8 * port.box->line_bytes) == 0;
      };
      for (const KernelTensor& in : kernel->tensors.inputs)
        EXPECT_TRUE(is_aligned(in, shared.inputs | shared.input_pitch));
      for (const KernelTensor& out : kernel->tensors.outputs)
        EXPECT_TRUE(is_aligned(out, shared.outputs | shared.output_pitch));
    }
  }
}

TEST(Planner, UsesAtMostSixteenConfigsOverAllM) {
  for (const std::int64_t n : {768, 4096, 14336}) {
    std::set<std::string> configs;
    for (std::int64_t m = 2; m <= 16384; m += 1 + m / 50) {
      // The number of parts of K is an argument of the kernel.
      const std::string name = plan(product_of("acc", m, n, 4096)).config;
      configs.insert(name.find("-split") == std::string::npos ? name : name.substr(0, name.find("-split")) + "-split");
    }
    EXPECT_LE(configs.size(), 16);
    EXPECT_GE(configs.size(), 5);
  }
}

TEST(Narrow, DecodesInOneLaunchFromOneMenuAtEveryM) {
  for (const std::int64_t n : {1024, 4096, 28672}) {
    std::set<std::string> tiles;
    for (std::int64_t m = 1; m <= 16384; m += 1 + m / 20) {
      const Steps planned = plan_steps(narrow_product(m, n, 4096), {}, typical_target("sm_90"));
      ASSERT_EQ(planned.steps.size(), 1);
      EXPECT_EQ(planned.steps.front().family, &narrow_family);
      tiles.insert(generate(planned.steps.front()).text);
    }
    EXPECT_LE(tiles.size(), 16);
  }
}

TEST(Narrow, SharesRowsOutEvenlyJustPastATile) {
  const Steps planned = plan_steps(narrow_product(257, 8192, 8192), {}, typical_target("sm_90"));
  EXPECT_EQ(planned.steps.front().geometry.tile_height, 160);
  EXPECT_EQ(planned.steps.front().geometry.order.count * planned.steps.front().shape.cluster, 128);
}

TEST(Narrow, JoinsShortTilesInMemoryOnlyBehindWholeOnes) {
  for (const std::int64_t m : {1, 16, 32}) {
    for (std::int64_t n = 1024; n <= 128 * 264; n += 512) {
      const std::string config = plan_steps(narrow_product(m, n, 4096), {}, typical_target("sm_90")).steps[0].config;
      EXPECT_EQ(config.find("c1x1-split"), std::string::npos) << m << "×" << n;
    }
  }
}

TEST(Narrow, KeepsItsTileWhereOnlyTheSplitSpills) {
  const auto config = [](const Spills& spills) {
    return plan_steps(narrow_product(32, 37888, 3584), {}, typical_target("sm_90"), spills).steps[0].config;
  };
  EXPECT_EQ(config({}), "narrow-32x128-c1x1-split4");
  EXPECT_EQ(config([](const Step& step) { return step.config.ends_with("split4"); }), "narrow-32x128-c1x1");
}

TEST(Narrow, KeepsTwoBlocksOffOneSmIfEachCanHaveItsOwn) {
  const auto blocks_per_sm = [](std::int64_t n) {
    const Target target = typical_target("sm_90");
    const Steps planned = plan_steps(narrow_product(1, n, 4096), {.config = "narrow-8x128-c1x1"}, target);
    return (target.shared_bytes + 1024) / (planned.steps.front().launch_shape().shared_bytes + 1024);
  };
  EXPECT_EQ(blocks_per_sm(128 * 132), 1);
  EXPECT_EQ(blocks_per_sm(128 * 133), 2);
}

TEST(Narrow, ARecordWhoseTileWouldExpandTheWeightNoLongerFits) {
  const problem::Product product = narrow_product(512, 4096, 4096);
  EXPECT_REFUSED(plan_with("hopper-coop-128x128-c1x1", product, {}, typical_target("sm_90")),
                 "an expanded copy of 'b'");
  EXPECT_EQ(plan_with("narrow-128x128-c1x1", product, {}, typical_target("sm_90")).steps.size(), 1);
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
    EXPECT_EQ(plan(product, {.config = step.config}).config, step.config);
    EXPECT_EQ(generate(plan(product, {.config = step.config})).text, generate(step).text);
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
  EXPECT_GT(plan(product_of("acc", 256, 256, 65536)).geometry.splits.parts.value, 4);
  EXPECT_EQ(plan(product_of("acc", 4224, 4096, 65536)).geometry.splits.parts.value, 1);  // Four full waves.
  EXPECT_GT(plan(product_of("acc", 4096, 4096, 65536)).geometry.splits.whole_tiles, 0);
  EXPECT_EQ(plan(product_of("acc", 256, 256, 65536), {.config = "split3"}).geometry.splits.parts.value, 3);
}

TEST(SplitK, NoPartIsEmptyAndShortOnesEndBeforeTheLongOnes) {
  for (std::int64_t tiles = 1; tiles < 300; tiles += 1 + tiles / 9) {
    for (const std::int64_t steps : {1, 2, 9, 64, 225}) {
      for (const int wanted : {1, 2, 3, 7, 256}) {
        const Division cut = divide_last_wave(tiles, 66, steps, wanted);
        const std::int64_t last = steps - (cut.parts - 1) * cut.steps;
        EXPECT_EQ(cut.whole_tiles + cut.split_tiles, tiles);
        EXPECT_TRUE(cut.parts <= wanted && last > 0 && last <= cut.steps && cut.split_tiles * cut.parts <= 1024);
        if (cut.long_parts == cut.parts) continue;
        const std::int64_t spare = 66 - cut.split_tiles * cut.long_parts;
        EXPECT_LE((cut.split_tiles + spare - 1) / spare * last, cut.steps);
      }
    }
  }
}

TEST(SplitK, IsOneLaunch) {
  for (const char* config : {"", "split5", "portable-split5", "hopper-coop-128x128-c1x1-kcluster-split5"})
    EXPECT_EQ(
        plan_steps(product_of("gelu(acc)", 256, 256, 65536), {.config = config}, typical_target("sm_90")).steps.size(),
        1);
}

TEST(SplitK, PartsOfAGroupCoverItInWholeSteps) {
  for (const device::u32 size : {0, 1, 64, 65, 1000, 4096}) {
    for (const device::u32 parts : {1, 2, 7, 100}) {
      device::u32 next = 13;
      for (device::u32 index = 0; index < parts; ++index) {
        const device::Span part = device::split_of({13, 13 + size}, index, parts);
        EXPECT_EQ(part.begin, next);
        EXPECT_TRUE(part.size() % device::stage_depth == 0 || part.end == 13 + size);
        next = part.end;
      }
      EXPECT_EQ(next, 13 + size);
    }
  }
}

TEST(Export, TakesOnlyPlainMatrices) {
  const TensorView square(nullptr, DType::bfloat16, {64, 64}), gaps(nullptr, DType::bfloat16, {64, 64}, {72, 1}, {});
  const auto exported = [&](const Operand& b) { return export_source(Work(Recipe("matmul"), {square, b}), {"sm_80"}); };
  EXPECT_NE(exported(square.transposed()).source.find("b: bfloat16 (64, 64), column-major"), std::string::npos);
  EXPECT_REFUSED(exported(gaps), "'b' has the strides (72, 1)");
  EXPECT_REFUSED(exported(concat(square, square, -1)), "'b' cannot be exported");
}

TEST(Planner, StaysWithinMaxSms) {
  for (const int sms : {1, 2, 3, 17, 100}) {
    const Step step = plan(product_of("acc", 8192, 8192, 512), {.max_sms = sms});
    EXPECT_LE(step.clusters * step.shape.cluster, sms);
  }
}

}  // namespace
}  // namespace gemmsmith::cuda
