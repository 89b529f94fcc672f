#include "core/mutex.hpp"

#include <pthread.h>

namespace gemmsmith {
namespace {

/// Every holder of a `Mutex` shares this, and `fork` takes it alone. It lets readers pass a waiting writer, which a
/// thread that holds one mutex and takes another relies on.
pthread_rwlock_t fork_gate = PTHREAD_RWLOCK_INITIALIZER;

[[maybe_unused]] const int registered =
    pthread_atfork([] { pthread_rwlock_wrlock(&fork_gate); }, [] { pthread_rwlock_unlock(&fork_gate); },
                   [] { pthread_rwlock_init(&fork_gate, nullptr); });

}  // namespace

void Mutex::lock() {
  pthread_rwlock_rdlock(&fork_gate);
  mutex_.lock();
}

void Mutex::unlock() {
  mutex_.unlock();
  pthread_rwlock_unlock(&fork_gate);
}

}  // namespace gemmsmith
