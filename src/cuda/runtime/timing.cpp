#include "cuda/runtime/timing.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "cuda/runtime/gpu.hpp"

namespace gemmsmith::cuda {
namespace {

using Owned = Stopwatch::Owned;

Owned make_stream() {
  Handle stream = nullptr;
  check(driver().cuStreamCreate(&stream, constant::stream_non_blocking), "creating a stream");
  return {stream, driver().cuStreamDestroy_v2};
}

Owned make_event() {
  Handle event = nullptr;
  check(driver().cuEventCreate(&event, 0), "creating an event");
  return {event, driver().cuEventDestroy_v2};
}

}  // namespace

Stopwatch::Stopwatch() : stream_(make_stream()) {}

Stopwatch::Recording Stopwatch::record(const std::function<void(int, Stream)>& call, int calls) const {
  const Driver& api = driver();
  Handle graph = nullptr;
  check(api.cuStreamBeginCapture_v2(stream(), constant::capture_relaxed), "starting a graph");
  try {
    for (int count = 0; count < calls; ++count) call(count, stream());
  } catch (...) {
    if (api.cuStreamEndCapture(stream(), &graph) == 0) api.cuGraphDestroy(graph);
    throw;
  }
  check(api.cuStreamEndCapture(stream(), &graph), "capturing a graph");
  const Owned owner(graph, api.cuGraphDestroy);
  Handle executable = nullptr;
  check(api.cuGraphInstantiateWithFlags(&executable, graph, 0), "preparing a graph");
  return {{executable, api.cuGraphExecDestroy}, calls};
}

double Stopwatch::seconds_per_call(const Recording& recording) const {
  const Driver& api = driver();
  const Owned start = make_event();
  const Owned end = make_event();
  check(api.cuEventRecord(start.get(), stream()), "timing a graph");
  check(api.cuGraphLaunch(recording.graph.get(), stream()), "replaying a graph");
  check(api.cuEventRecord(end.get(), stream()), "timing a graph");
  check(api.cuEventSynchronize(end.get()), "replaying a graph");
  float milliseconds = 0;
  check(api.cuEventElapsedTime(&milliseconds, start.get(), end.get()), "timing a graph");
  return milliseconds / 1e3 / recording.calls;
}

std::vector<double> time_replays(int device, const std::function<void(int, Stream)>& call, int min_calls) {
  const CurrentGpu current(device);
  synchronize(device);
  const Stopwatch stopwatch;

  // A replay lasts about 4 ms: long enough to hide its launch, and with the pauses too short to throttle the card.
  const Stopwatch::Recording trial = stopwatch.record(call, min_calls);
  stopwatch.seconds_per_call(trial);
  const double rounds = std::min(4e-3 / stopwatch.seconds_per_call(trial), 200.0) / min_calls;
  const Stopwatch::Recording recording = stopwatch.record(call, min_calls * std::max(static_cast<int>(rounds), 1));
  stopwatch.seconds_per_call(recording);
  std::vector<double> times(9);
  for (double& time : times) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    time = stopwatch.seconds_per_call(recording);
  }
  return times;
}

}  // namespace gemmsmith::cuda
