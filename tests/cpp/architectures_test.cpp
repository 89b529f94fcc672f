// What differs between GPUs: targets, what is compiled for them, and the conversions that some do in software.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/number_formats.hpp"
#include "cuda/device/common/float8.hpp"
#include "cuda/routing.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/sparse24.hpp"
#include "refusal.hpp"

namespace gemmsmith::cuda {
namespace {

TEST(Target, KnowsEachArchitecture) {
  struct Case {
    const char* name;
    int level;
    int shared_bytes;
  };
  constexpr Case cases[] = {{"sm_80", 80, 166912},  {"sm_86", 80, 101376},  {"sm_87", 80, 166912},
                            {"sm_89", 89, 101376},  {"sm_90", 90, 232448},  {"sm_100", 90, 232448},
                            {"sm_103", 90, 232448}, {"sm_110", 90, 232448}, {"sm_120", 90, 101376},
                            {"sm_121", 90, 101376}, {"sm_130", 90, 101376}};
  for (const auto& [name, level, shared_bytes] : cases) {
    const Target target = typical_target(name);
    EXPECT_EQ(target.name(), name);
    EXPECT_EQ(target.level(), level) << name;
    EXPECT_EQ(target.shared_bytes, shared_bytes) << name;
    EXPECT_EQ(target.is_known(), target.capability != 130) << name;
  }
  EXPECT_EQ(typical_target("sm_90a").name(), "sm_90");
  EXPECT_EQ(typical_target("sm_120f").name(), "sm_120");
}

TEST(Target, RefusesOldGpusAndOtherNames) {
  for (const char* name : {"sm_75", "sm_9", "sm_", "sm_a", "sm_090", "sm_-90", "sm_90 ", "sm_9000", "90", "h100"}) {
    EXPECT_REFUSED(typical_target(name), "from sm_80 (Ampere) on");
  }
}

TEST(Target, EmulatesOnlyWhatTheHardwareCanRun) {
  const Target hopper = typical_target("sm_90");
  for (const char* name : {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "sm_130"}) {
    const Target target = emulated_target(name, hopper);
    EXPECT_EQ(target.name(), name);
    EXPECT_EQ(target.sms, hopper.sms);
    EXPECT_EQ(target.shared_bytes, typical_target(name).shared_bytes);
    EXPECT_EQ(target.limited_to(1).emulated_on, 90);
  }
  EXPECT_REFUSED(emulated_target("sm_89", typical_target("sm_80")), "sm_89 has instructions that sm_80 lacks");
  EXPECT_REFUSED(emulated_target("sm_120", typical_target("sm_89")), "sm_120 has instructions that sm_89 lacks");
  EXPECT_REFUSED(emulated_target("sm_90", typical_target("sm_100")), "sm_90 has instructions that sm_100 lacks");
  EXPECT_REFUSED(emulated_target("sm_80", typical_target("sm_86")), "166912 bytes of shared memory");
}

TEST(Compiler, MakesMachineCodeIfItCanAndElseTheNewestPtx) {
  constexpr int known[] = {75, 80, 86, 87, 89, 90, 100, 120};
  EXPECT_EQ(compiled_name({86}, known), "sm_86");
  EXPECT_EQ(compiled_name({90}, known), "sm_90a");
  EXPECT_EQ(compiled_name({120}, known), "sm_120a");
  EXPECT_EQ(compiled_name({88}, known), "compute_87");
  EXPECT_EQ(compiled_name({110}, known), "compute_100");
  EXPECT_EQ(compiled_name({130}, known), "compute_120");
  EXPECT_EQ(compiled_name({120}, std::span(known).first(6)), "compute_90");
  EXPECT_EQ(compiled_name({.capability = 90, .through_ptx = true}, known), "compute_90");
  EXPECT_THROW(compiled_name({80}, std::span(known).last(3)), Error);
}

Kernel& small_kernel(const Target& target) {
  return Kernel::get(route_source(DType::bfloat16, 8, false, false), target);
}
Kernel& emulated_kernel(std::string_view name) { return small_kernel(emulated_target(name, typical_target("sm_90"))); }

TEST(Compiler, EmulatedArchitecturesOfOneLevelShareKernels) {
  EXPECT_EQ(&emulated_kernel("sm_80"), &emulated_kernel("sm_86"));
  EXPECT_EQ(&emulated_kernel("sm_120"), &small_kernel(typical_target("sm_90")));
  EXPECT_NE(&emulated_kernel("sm_86"), &emulated_kernel("sm_89"));
  EXPECT_NE(&emulated_kernel("sm_86"), &small_kernel(typical_target("sm_86")));
  EXPECT_NE(&emulated_kernel("sm_120"), &emulated_kernel("sm_130"));
}

/// Only beside a driver does NVRTC keep a cache of its own.
TEST(Compiler, ARepeatedCompilationStillReportsSpills) {
  if (!nvrtc().failure.empty()) GTEST_SKIP() << nvrtc().failure;
  const Compilation compilation{
      R"(extern "C" __global__ void one(int* x) { *x = 1; })", {}, {80}, {"--ptxas-options=-v"}};
  for (int i = 0; i < 2; ++i) EXPECT_NE(compile(compilation).log.find("0 bytes spill stores"), std::string::npos);
}

TEST(Compiler, ALaterGpuGetsPtx) {
  if (!nvrtc().failure.empty()) GTEST_SKIP() << nvrtc().failure;
  const std::string& emulated = emulated_kernel("sm_130").cubin(true)->image;
  EXPECT_NE(emulated.find("\n.target sm_90\n"), std::string::npos);
  // The driver reads up to the terminator.
  EXPECT_EQ(emulated.find('\0'), emulated.size() - 1);
  const std::string& real = small_kernel(typical_target("sm_990")).cubin(true)->image;
  EXPECT_NE(real.find("\n.target sm_" + std::to_string(std::ranges::max(nvrtc().capabilities)) + "\n"),
            std::string::npos);
}

TEST(Compiler, KernelsWithoutEpiloguesCompileAtEachLevelWithoutSpills) {
  if (!nvrtc().failure.empty()) GTEST_SKIP() << nvrtc().failure;
  for (const char* name : {"sm_80", "sm_89", "sm_120"}) {
    const Target target = typical_target(name);
    if (std::ranges::count(nvrtc().capabilities, target.capability) == 0) continue;
    for (const KernelSource& source :
         {route_source(DType::bfloat16, 128, false, false), sort_source(DType::int32, false),
          few_slots_source(DType::int32, 128, false), sparse24_source(DType::float8_e4m3fn)}) {
      const std::string& log = Kernel::get(source, target).cubin(true)->log;
      EXPECT_NE(log.find(" 0 bytes stack frame, 0 bytes spill stores"), std::string::npos) << name << log;
      EXPECT_EQ(log.find("warning"), std::string::npos) << name << log;
    }
  }
}

TEST(SoftwareFloat8, RoundsAsTheCpuDoes) {
  // Every tie has zeros in its low half, so these are all the ties and their neighbours, and every binade's ends.
  for (std::uint32_t high = 0; high < 1 << 16; ++high) {
    for (const std::uint32_t low : {0, 1, 0x7FFF, 0x8000, 0xFFFF}) {
      const std::uint32_t word = high << 16 | low;
      const auto value = std::bit_cast<float>(word);
      ASSERT_EQ(device::float8_code<false>(word), std::isnan(value) ? 0x7F : to_float8_e4m3fn(value)) << word;
      ASSERT_EQ(device::float8_code<true>(word), std::isnan(value) ? 0x7F : to_float8_e5m2(value)) << word;
    }
  }
}

TEST(SoftwareFloat8, WidensEveryPair) {
  for (std::uint32_t pair = 0; pair < 1 << 16; ++pair) {
    const std::uint32_t halves = device::small_halves_of_e4m3((pair & 0xFF) << 8 | (pair & 0xFF00) << 16);
    for (const int half : {0, 1}) {
      const float value = from_float16(halves >> 16 * half) * 256;
      const float expected = from_float8_e4m3fn(pair >> 8 * half);
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(value) : to_float16(value) == to_float16(expected)) << pair;
    }
  }
}

}  // namespace
}  // namespace gemmsmith::cuda
