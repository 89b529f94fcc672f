#include "cpu/thread_pool.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace gemmsmith::cpu {
namespace {

thread_local Check interrupt_check = nullptr;

void allow_interrupt() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point due;
  if (interrupt_check == nullptr) return;
  const Clock::time_point now = Clock::now();
  if (now < due) return;
  due = now + std::chrono::milliseconds(50);
  interrupt_check();
}

/// Waking a thread takes as long as a small product. So a thread waits awake for a moment, giving way to any other.
template <class Condition>
void linger_until(const Condition& is_met) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!is_met() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

/// One call of `parallel_for`. It lives on the caller's stack.
struct Job {
  const std::function<void(std::int64_t)>& task;
  std::int64_t count;
  std::atomic<std::int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error = {};
  /// Workers round and flush subnormals as the caller does, or a result would depend on who computed it.
  std::fenv_t float_modes = {};
  /// How many more workers may join, and how many are at work. Both change under the pool's mutex.
  int vacancies = 0;
  std::atomic<int> helpers = 0;

  void run_tasks() {
    try {
      for (std::int64_t index = next++; index < count; index = next++) {
        task(index);
        allow_interrupt();
      }
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  /// The caller works too, so a job ends even if every worker is busy with another caller's.
  void run(Job& job) {
    offer(job);
    job.run_tasks();
    std::unique_lock lock(mutex_);
    std::erase(open_jobs_, &job);
    lock.unlock();
    linger_until([&] { return job.helpers == 0; });
    if (job.helpers == 0) return;
    lock.lock();
    helper_left_.wait(lock, [&] { return job.helpers == 0; });
  }

 private:
  void offer(Job& job) {
    const int wanted = job.vacancies;
    {
      const std::scoped_lock lock(mutex_);
      start_workers(wanted);
      open_jobs_.push_back(&job);
    }
    ++offers_;
    for (int i = 0; i < wanted; ++i) job_offered_.notify_one();
  }

  void start_workers(int wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // A process at its limit of threads gets the same result from those that it has.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      if (open_jobs_.empty()) {
        const std::uint64_t seen = offers_;
        lock.unlock();
        linger_until([&] { return offers_ != seen; });
        lock.lock();
      }
      job_offered_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.vacancies == 0) open_jobs_.erase(open_jobs_.begin());
      ++job.helpers;
      lock.unlock();
      std::fesetenv(&job.float_modes);
      job.run_tasks();
      lock.lock();
      if (--job.helpers == 0) helper_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_offered_;
  std::condition_variable helper_left_;
  std::vector<Job*> open_jobs_;
  std::atomic<std::uint64_t> offers_ = 0;
  int workers_ = 0;
};

// A pool is never destroyed, because its workers outlive `main`. The child of a fork has none of them, and may have
// inherited a locked mutex, so it abandons the pool and starts another.
std::atomic<Pool*> current_pool = nullptr;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

Check exchange_interrupt_check(Check check) { return std::exchange(interrupt_check, check); }

void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task) {
  if (count <= 1 || threads <= 1) {
    for (std::int64_t index = 0; index < count; ++index) {
      if (index > 0) allow_interrupt();
      task(index);
    }
    return;
  }
  Job job{.task = task, .count = count, .vacancies = static_cast<int>(std::min<std::int64_t>(count, threads)) - 1};
  std::fegetenv(&job.float_modes);
  pool().run(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace gemmsmith::cpu
