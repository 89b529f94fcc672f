#include <algorithm>
#include <atomic>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "cpu/backend.hpp"

namespace gemmsmith::cpu {
namespace {

constexpr int max_threads = 1024;

/// 0 until it is first set or asked for.
std::atomic<int> chosen_count = 0;

int default_count() {
  return environment_number("GEMMSMITH_NUM_THREADS", 1, max_threads, "to use every CPU")
      .value_or(std::min(usable_cpus(), max_threads));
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
