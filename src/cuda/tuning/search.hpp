#pragma once

// Which configs to try, in what order, and which has won. Nothing here knows of a GPU.

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "cuda/plan/planner.hpp"
#include "gemmsmith/tensor.hpp"
#include "gemmsmith/tuning.hpp"

namespace gemmsmith::cuda::tuning {

/// What a search asks of the machine. The default config has the empty name.
class Trials {
 public:
  virtual ~Trials() = default;
  /// Whether the config gives a kernel that is worth timing. Several threads call this at once, and beside
  /// the other functions.
  virtual bool compile(const std::string& config) = 0;
  enum class Check : std::uint8_t { agrees, differs, cannot_run };
  /// Runs it once, and compares its results with the default's.
  virtual Check check(const std::string& config) = 0;
  /// One measurement of the seconds per call, of the default or of a config that agrees with it.
  virtual double time(const std::string& config) = 0;
  /// Seconds since tuning began.
  virtual double elapsed() = 0;
};

struct Outcome {
  /// Empty if the default stays.
  std::string winner;
  /// They are 0 if there was nothing to compare, or no time.
  double seconds = 0;
  double default_seconds = 0;
  std::map<std::string, double> times;
  std::vector<std::string> rejected;
};

/// What the patterns and the cap leave of `candidates`.
std::vector<Candidate> shortlist(std::vector<Candidate> candidates, const TuningOptions& options);

/// Compiles the candidates on up to `threads`, times each one's first config and then the other configs of the best
/// few, and has the fastest meet the default in a final. It leaves out what would take it past `seconds`.
Outcome search(std::span<const Candidate> candidates, Trials& trials, double seconds, int threads,
               const std::function<void(const std::string&)>& report);

/// Whether `times` are less than the default's, which were taken in the same rounds, by more than the noise.
bool beats(std::span<const double> times, std::span<const double> default_times);

/// Whether two runs of elements differ by no more than another order of summation explains.
bool agree(std::span<const std::byte> found, std::span<const std::byte> expected, DType dtype);

}  // namespace gemmsmith::cuda::tuning
