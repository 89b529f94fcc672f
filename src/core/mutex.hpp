#pragma once

#include <mutex>

namespace gemmsmith {

/// A mutex that is never held as the process forks, so the child finds what it guards whole, and free to take.
class Mutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

}  // namespace gemmsmith
