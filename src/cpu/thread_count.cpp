#include <sched.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <thread>

#include "core/fail.hpp"
#include "core/shared_library.hpp"
#include "cpu/backend.hpp"

namespace gemmsmith::cpu {
namespace {

constexpr int max_threads = 1024;

/// 0 until it is first set or asked for.
std::atomic<int> chosen_count = 0;

int usable_cpus() {
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof mask, &mask) == 0;
  return std::clamp(known ? CPU_COUNT(&mask) : static_cast<int>(std::thread::hardware_concurrency()), 1, max_threads);
}

int default_count() {
  const auto text = environment("GEMMSMITH_NUM_THREADS");
  if (!text) return usable_cpus();
  int count = 0;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, count).ptr != end || count < 1 || count > max_threads) {
    fail("GEMMSMITH_NUM_THREADS is {}, but it must be a whole number from 1 to {}. Unset it to use every CPU.",
         quoted_text(*text), max_threads);
  }
  return count;
}

}  // namespace

int thread_count() {
  int count = chosen_count;
  if (count == 0) chosen_count.compare_exchange_strong(count, default_count());
  return chosen_count;
}

void set_thread_count(int count) {
  if (count < 1 || count > max_threads) {
    fail("set_num_threads: 'count' is {}, but it must be from 1 to {}. This process may use {} CPUs.", count,
         max_threads, usable_cpus());
  }
  chosen_count = count;
}

}  // namespace gemmsmith::cpu
