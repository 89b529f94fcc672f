#pragma once

#include <cstdint>
#include <functional>

namespace gemmsmith::cpu {

/// Calls `task` once for each index below `count`, on at most `threads` threads, of which the caller is one. After a
/// task throws, no other is started, and the exception reaches the caller once those in progress have ended.
///
/// Any number of threads may call it at once, and so may the child of a fork.
void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task);

/// Sets what `parallel_for` calls now and then between this thread's tasks, and returns what it called before. See
/// `InterruptCheck`. So a caller of `parallel_for` must hold no `thread_local` memory across its tasks.
using Check = void (*)();
Check exchange_interrupt_check(Check check);

}  // namespace gemmsmith::cpu
