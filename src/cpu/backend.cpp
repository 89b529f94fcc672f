#include "cpu/backend.hpp"

#include "cpu/config.hpp"
#include "cpu/onednn.hpp"
#include "cpu/tiled_product.hpp"
#include "gemmsmith/error.hpp"

namespace gemmsmith::cpu {
namespace {

Finding threads_finding() {
  try {
    return {.subject = "CPU threads", .found = true, .detail = std::to_string(thread_count())};
  } catch (const InvalidArgument& error) {
    return {.subject = "CPU threads", .detail = error.what(), .remedy = "Correct or unset GEMMSMITH_NUM_THREADS."};
  }
}

Finding onednn_finding() {
  const bool found = onednn().float32 != nullptr;
  return {.subject = "oneDNN",
          .found = found,
          .detail = onednn().detail,
          .remedy = found ? "" : "It is optional, and makes large CPU products faster: pip install onednn-cpu-gomp"};
}

}  // namespace

std::unique_ptr<problem::Executable> prepare(const problem::Product& product, const Options& options) {
  return std::make_unique<TiledProduct>(product, choose_config(product, options.config));
}

Explanation explain(const problem::Product& product, const Options& options) {
  const Config config = choose_config(product, options.config);
  return {.target = "cpu",
          .steps = {{.purpose = TiledProduct(product, config).describe(), .config = std::string(config.name)}},
          .menu = config_names()};
}

std::vector<Finding> diagnose() {
  return {threads_finding(), {.subject = "Eigen", .found = true, .detail = eigen_detail()}, onednn_finding()};
}

}  // namespace gemmsmith::cpu
