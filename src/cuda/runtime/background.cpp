#include "cuda/runtime/background.hpp"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core/environment.hpp"

namespace gemmsmith::cuda {
namespace {

constexpr std::size_t most_waiting = 1024;

class Pool {
 public:
  /// A child of a fork cannot destroy its parent's pool. It keeps the address, or a leak checker would report that.
  explicit Pool(const Pool* inherited = nullptr) : inherited_(inherited) {}

  void add(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (workers_.empty()) workers_.resize(background_threads());
    if (workers_.empty() || tasks_.size() >= most_waiting) return;
    tasks_.push_back(std::move(task));
    hire();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return is_idle(); });
  }

  /// Ends every thread once its task is done, and returns with the mutex held. No thread starts until `resume`.
  void halt() {
    std::unique_lock lock(mutex_);
    ++halts_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return is_idle(); });
    for (Worker& worker : workers_) worker.join();
    lock.release();
  }

  /// One fork is often the first of several, each of which would otherwise wait for new tasks.
  void resume() {
    --halts_;
    rests_until_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
    for (std::size_t i = 0; i < std::min(tasks_.size(), workers_.size()); ++i) hire();
    mutex_.unlock();
  }

  void stop() {
    halt();
    mutex_.unlock();
  }

 private:
  struct Worker {
    std::thread thread;
    bool is_busy = false;
    void join() {
      if (thread.joinable()) thread.join();
    }
  };

  bool is_idle() const { return std::ranges::none_of(workers_, &Worker::is_busy); }

  void hire() {
    const auto worker = std::ranges::find(workers_, false, &Worker::is_busy);
    if (halts_ > 0 || worker == workers_.end()) return;
    worker->join();
    try {
      worker->thread = std::thread([this, worker] { work(*worker); });
      worker->is_busy = true;
    } catch (const std::system_error&) {
      return;  // The call that needs a kernel compiles it.
    }
  }

  void work(Worker& worker) {
    pthread_setname_np(pthread_self(), "gemmsmith-nvrtc");
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, rests_until_, [&] { return halts_ > 0; });
    while (halts_ == 0 && !tasks_.empty()) {
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      try {
        task();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a call that needs the kernel raises it.
      }
      lock.lock();
    }
    worker.is_busy = false;
    changed_.notify_all();
  }

  [[maybe_unused]] const Pool* inherited_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::vector<Worker> workers_;
  int halts_ = 0;
  std::chrono::steady_clock::time_point rests_until_;
};

Pool* pool = new Pool;

/// Handlers run before a fork in the reverse order of registration. This must run before `Mutex` shuts out the tasks,
/// so it is registered only on first use.
void register_handlers() {
  pthread_atfork([] { pool->halt(); }, [] { pool->resume(); }, [] { pool = new Pool(pool); });
  std::atexit([] { pool->stop(); });
}

/// NVRTC registers destructors as it compiles, which `exit` would run before any earlier handler. Those of the
/// exiting thread's variables come first of all.
struct MainThreadExit {
  ~MainThreadExit() {
    if (gettid() == getpid()) pool->stop();
  }
};

bool watch_this_thread() {
  thread_local const MainThreadExit watch;
  return true;
}

[[maybe_unused]] const bool watches_loading_thread = watch_this_thread();

}  // namespace

int background_threads() {
  constexpr int most_by_default = 16, most = 1024;
  static const int count = environment_number("GEMMSMITH_COMPILE_THREADS", 0, most, "to use all CPUs but one")
                               .value_or(std::clamp(usable_cpus() - 1, 1, most_by_default));
  return count;
}

void run_in_background(std::function<void()> task) {
  static std::once_flag registered;
  std::call_once(registered, register_handlers);
  watch_this_thread();
  pool->add(std::move(task));
}

void stop_background() { pool->stop(); }

void wait_for_background() { pool->wait(); }

}  // namespace gemmsmith::cuda
