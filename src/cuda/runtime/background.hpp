#pragma once

// The threads that compile ahead of need. They exist only while there is work, and never call the driver.

#include <functional>

namespace gemmsmith::cuda {

/// How many there may be: GEMMSMITH_COMPILE_THREADS, or else one less than the CPUs, from 1 to 16.
int background_threads();

/// Has one of them run `task`, whose errors are dropped. So is the task itself, if too many wait or the process ends
/// first. `fork` and `exit` wait for the tasks that have started, and a child has none.
void run_in_background(std::function<void()> task);

/// Waits for the tasks that have started. No other ever will.
void stop_background();

/// Returns once no task is left.
void wait_for_background();

}  // namespace gemmsmith::cuda
