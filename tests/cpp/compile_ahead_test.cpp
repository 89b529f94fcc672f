// Compiling in the background, which needs no GPU. Each case that has threads runs in a process of its own.

#include "cuda/compile_ahead.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <set>
#include <thread>

#include "core/mutex.hpp"
#include "cuda/backend.hpp"
#include "cuda/plan/common/tokens.hpp"
#include "cuda/plan/planner.hpp"
#include "cuda/runtime/background.hpp"
#include "cuda/runtime/kernel.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/validated.hpp"

/// NVRTC orders its own accesses with atomics that ThreadSanitizer cannot see.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() { return "race:libnvrtc.so\n"; }

namespace gemmsmith::cuda {
namespace {

using namespace std::chrono_literals;

/// A layer with a residual, the gradient of its weight, or a layer of experts.
enum class Use : std::uint8_t { layer, gradient, experts };

problem::Product product_for(Use use, std::int64_t tokens, std::int64_t n = 3072, std::int64_t k = 1024) {
  const auto matrix = [](std::int64_t rows, std::int64_t columns) {
    return TensorView(nullptr, DType::bfloat16, {rows, columns});
  };
  Arguments arguments{matrix(tokens, k), matrix(n, k).transposed(), {matrix(tokens, n)}, {matrix(tokens, n)}};
  if (use == Use::gradient)
    arguments = {matrix(tokens, n).transposed(), matrix(tokens, k), {matrix(n, k)}, {matrix(n, k)}};
  if (use == Use::experts) {
    arguments.b = TensorView(nullptr, DType::bfloat16, {16, k, n});
    arguments.offsets = TensorView(nullptr, DType::int32, {17});
  }
  return Problem(Epilogue::parse("acc + x"), arguments).validated().task.product;
}

std::string source_of(const problem::Product& product) {
  return generate(plan_steps(product, {}, typical_target("sm_90")).steps.back()).text;
}

TEST(TokenLadder, ReachesTheKernelOfEveryNumberOfTokens) {
  for (const Use use : {Use::layer, Use::gradient, Use::experts}) {
    const problem::Product first = product_for(use, 200);
    std::set<std::string> foreseen;
    for (const std::int64_t tokens : token_counts(first)) foreseen.insert(source_of(with_tokens(first, tokens)));
    EXPECT_LE(foreseen.size(), 24U);
    for (std::int64_t tokens = 2; tokens < 20000; tokens += 1 + tokens / 9)
      EXPECT_TRUE(foreseen.contains(source_of(product_for(use, tokens)))) << static_cast<int>(use) << " " << tokens;
  }
}

class Background : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
  void TearDown() override { std::filesystem::remove_all(cache()); }

  /// Each test has its own, as shards of the program may run at once.
  static std::filesystem::path cache() {
    const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
    return std::filesystem::path(testing::TempDir()) / ("gemmsmith-" + name);
  }
  static void configure(const char* threads) {
    alarm(200);
    setenv("GEMMSMITH_COMPILE_THREADS", threads, 1);
    setenv("GEMMSMITH_CACHE_DIR", cache().c_str(), 1);
  }
  static std::ptrdiff_t cached_kernels() {
    std::error_code none;
    return std::distance(std::filesystem::directory_iterator(cache() / "kernels", none), {});
  }
};

TEST_F(Background, LeavesNothingForLaterCallsToCompile) {
  if (!nvrtc().failure.empty()) GTEST_SKIP() << nvrtc().failure;
  const auto run = [] {
    configure("2");
    const Target target = typical_target("sm_80");
    compile_ahead(std::array{product_for(Use::layer, 200, 256, 256)}, {}, target);
    wait_for_background();
    const std::ptrdiff_t before = cached_kernels();
    for (const std::int64_t tokens : {1, 3, 77, 900, 30000})
      plan_for(std::array{product_for(Use::layer, tokens, 256, 256)}, {}, target);
    std::exit(before > 1 && cached_kernels() == before ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(Background, ForkAndExitAreSafeInTheMiddleOfACompilation) {
  if (!nvrtc().failure.empty()) GTEST_SKIP() << nvrtc().failure;
  const auto run = [] {
    configure("3");
    const Target target = typical_target("sm_90");
    compile_ahead(std::array{product_for(Use::layer, 200)}, {}, target);
    std::this_thread::sleep_for(100ms);
    const pid_t child = fork();
    if (child == 0) {
      plan_for(std::array{product_for(Use::layer, 1)}, {}, target);
      compile_ahead(std::array{product_for(Use::gradient, 200)}, {}, target);
    }
    int status = 0;
    if (child != 0) waitpid(child, &status, 0);
    compile_ahead(std::array{product_for(Use::experts, 200)}, {}, target);
    std::this_thread::sleep_for(100ms);
    std::exit(status == 0 ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(Background, AForkWaitsOnlyForStartedTasksAndTheParentGoesOn) {
  const auto run = [] {
    configure("4");
    static std::atomic<int> done = 0;
    constexpr int tasks = 400;
    for (int i = 0; i < tasks; ++i) {
      run_in_background([] {
        Mutex mutex;
        const std::lock_guard lock(mutex);
        std::this_thread::sleep_for(5ms);
        if (++done % 2 == 0) throw std::runtime_error("dropped");
      });
    }
    const pid_t child = fork();
    wait_for_background();
    if (child == 0) _exit(done < tasks ? 0 : 1);
    int status = 0;
    waitpid(child, &status, 0);
    std::exit(status == 0 && done == tasks ? 0 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST_F(Background, CanBeTurnedOff) {
  const auto run = [](const char* threads) {
    configure(threads);
    try {
      compile_ahead(std::array{product_for(Use::layer, 200)}, {}, typical_target("sm_90"));
    } catch (const InvalidArgument& error) {
      std::fputs(error.what(), stderr);
    }
    wait_for_background();
    std::exit(static_cast<int>(cached_kernels()));
  };
  EXPECT_EXIT(run("0"), testing::ExitedWithCode(0), "^$");
  EXPECT_EXIT(run("many"), testing::ExitedWithCode(0), "GEMMSMITH_COMPILE_THREADS is .* from 0 to 1024");
}

}  // namespace
}  // namespace gemmsmith::cuda
