#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/thread_pool.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cpu {
namespace {

/// Runs `task` on `threads` threads at the same time, and says whether that many turned up.
bool meet(int threads, const std::function<void()>& task = [] {}) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  std::atomic<int> arrived = 0;
  parallel_for(threads, threads, [&](std::int64_t) {
    ++arrived;
    while (arrived < threads && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    task();
  });
  return std::chrono::steady_clock::now() < deadline;
}

TEST(CpuThreads, EightCallersEachRunEveryTaskOnce) {
  std::vector<std::vector<int>> runs(8, std::vector<int>(100));
  {
    std::vector<std::jthread> callers;
    callers.reserve(runs.size());
    for (std::vector<int>& counts : runs) {
      callers.emplace_back([&counts] {
        for (int round = 0; round < 200; ++round)
          parallel_for(100, 1 + round % 5, [&](std::int64_t i) { ++counts[i]; });
      });
    }
  }
  for (const std::vector<int>& counts : runs) EXPECT_EQ(std::ranges::count(counts, 200), 100);
}

TEST(CpuThreads, AWorkersExceptionReachesTheCallerAndThePoolGoesOn) {
  const auto throw_in_workers = [caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() != caller) throw std::range_error("from a worker");
  };
  EXPECT_THROW(meet(4, throw_in_workers), std::range_error);
  EXPECT_TRUE(meet(4));
}

TEST(CpuThreads, WorkersTakeOnTheCallersFloatModes) {
  ASSERT_TRUE(meet(3));
  std::atomic<int> rounding_up = 0;
  std::fesetround(FE_UPWARD);
  meet(3, [&] { rounding_up += std::fegetround() == FE_UPWARD ? 1 : 0; });
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(rounding_up, 3);
}

TEST(CpuThreads, TheChildOfAForkGetsItsOwnWorkers) {
  ASSERT_TRUE(meet(3));
  const pid_t child = fork();
  if (child == 0) _exit(meet(3) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

[[noreturn]] void print_thread_count(const char* setting) {
  setenv("GEMMSMITH_NUM_THREADS", setting, 1);
  std::cerr << "count: " << diagnose().front().detail << ";";
  _exit(0);
}

TEST(CpuThreads, TheDefaultCountComesFromTheEnvironment) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, in which no count has been read yet.
  EXPECT_EXIT(print_thread_count("7"), testing::ExitedWithCode(0), "count: 7;");
  for (const char* bad : {"0", "-2", "3x", "many", "99999999999"}) {
    EXPECT_EXIT(print_thread_count(bad), testing::ExitedWithCode(0), "GEMMSMITH_NUM_THREADS is .* from 1 to 1024");
  }
}

TEST(CpuThreads, ACountOutOfRangeIsRefused) {
  const int before = thread_count();
  EXPECT_THROW(set_thread_count(0), InvalidArgument);
  EXPECT_THROW(set_thread_count(1025), InvalidArgument);
  EXPECT_EQ(thread_count(), before);
}

}  // namespace
}  // namespace gemmsmith::cpu
