// A libFuzzer target for the parser that GEMMSMITH_FUZZ names. tests/formats has a folder of seeds for each.
// A parser may refuse its input as an invalid argument. Any other exception is a finding, as is a crash.

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>

#include "cuda/plan/planner.hpp"
#include "cuda/runtime/disk_cache.hpp"
#include "cuda/tuning/records.hpp"
#include "gemmsmith/gemmsmith.hpp"
#include "problem/problem_list.hpp"
#include "problem/validated.hpp"

namespace gemmsmith {
namespace {

namespace fs = std::filesystem;

void require(bool condition) {
  if (!condition) std::abort();
}

void plan(const problem::Product& product, const Options& options, const char* architecture) {
  if (!product.empty()) cuda::plan_steps(product, options, cuda::typical_target(architecture));
}

void fuzz_epilogue(const std::string& text) {
  const Epilogue parsed = Epilogue::parse(text);
  try {
    require(Epilogue::parse(parsed.text()).text() == parsed.text());
  } catch (const InvalidArgument&) {
    std::abort();
  }
  // Lowering sees it only in a call.
  Arguments arguments{TensorView(nullptr, DType::bfloat16, {8, 8}), TensorView(nullptr, DType::bfloat16, {8, 64})};
  for (std::size_t i = 0; i < parsed.inputs().size(); ++i)
    arguments.inputs.emplace_back(TensorView(nullptr, DType::float32, {8, 1}));
  for (const OutputSpec& spec : infer_outputs(parsed, arguments))
    arguments.outputs.emplace_back(nullptr, spec.dtype, spec.shape);
  const Problem problem(parsed, arguments);
}

void fuzz_config(const std::string& name) {
  const cuda::Request config = cuda::parse_config(name);
  require(cuda::parse_config(cuda::to_string(config)) == config);
  static const Problem problem =
      problem::Fields("product a=bfloat16[300,512] b=bfloat16[512,640] out0=bfloat16[300,640] epilogue=acc").problem();
  plan(problem.validated().task.product, {.config = name}, "sm_90");
}

void fuzz_problem(const std::string& line) {
  const Problem problem = problem::Fields(line.substr(0, line.find('\n'))).problem();
  plan(problem.validated().task.product, problem.validated().options, line.size() % 2 == 0 ? "sm_90" : "sm_80");
}

/// Removed when the process ends.
struct Folder {
  fs::path path = fs::temp_directory_path() / ("gemmsmith-fuzz-" + std::to_string(getpid()));
  ~Folder() {
    std::error_code error;
    fs::remove_all(path, error);
  }

  void overwrite_files(const std::string& bytes) const {
    for (const auto& entry : fs::recursive_directory_iterator(path)) {
      if (entry.is_regular_file()) std::ofstream(entry.path(), std::ios::binary) << bytes;
    }
  }
};

void fuzz_record(const std::string& bytes) {
  static const Folder folder;
  static const cuda::tuning::Key key{"any", "any", "any"};
  static const cuda::tuning::Records records(folder.path);
  static const bool is_stored = records.store(key, {}).has_value();
  require(is_stored);
  folder.overwrite_files(bytes);
  for (const std::string& config : records.find(key)) fuzz_config(config);
}

void fuzz_kernel(const std::string& bytes) {
  static const Folder folder;
  const cuda::DiskCache cache(folder.path);
  const cuda::Compilation compilation{"source", {}, {90}, {}};
  if (!fs::exists(folder.path)) cache.store(compilation, {"image", "log", "13.0"});
  folder.overwrite_files(bytes);
  // The checksum lets nothing through but the seed.
  if (const auto cubin = cache.find(compilation, "")) require(cubin->image == "image" && cubin->log == "log");
}

}  // namespace
}  // namespace gemmsmith

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace gemmsmith;
  static const std::map<std::string, void (*)(const std::string&)> parsers = {{"epilogue", fuzz_epilogue},
                                                                              {"config", fuzz_config},
                                                                              {"problem", fuzz_problem},
                                                                              {"record", fuzz_record},
                                                                              {"kernel", fuzz_kernel}};
  static const char* const name = std::getenv("GEMMSMITH_FUZZ");
  const auto parser = parsers.at(name != nullptr ? name : "epilogue");
  try {
    parser(std::string(data, data + size));
  } catch (const InvalidArgument&) {
    return 0;
  }
  return 0;
}
