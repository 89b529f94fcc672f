// What users stored with a release keeps opening. The samples are never changed, only added to.

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "cuda/runtime/disk_cache.hpp"
#include "cuda/tuning/records.hpp"
#include "problem/problem_list.hpp"
#include "problem/validated.hpp"

namespace gemmsmith::cuda::formats {
namespace {

namespace fs = std::filesystem;

class StoredFormats : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists(samples)) GTEST_SKIP() << "needs the checkout that it was built from";
  }

  static std::vector<std::string> configs_in(const fs::path& folder) {
    const Problem problem = problem::Fields(
                                "product a=bfloat16[2048,1024] b=bfloat16[1024,1536]:[1,1024] in0=bfloat16[1536] "
                                "out0=bfloat16[2048,1536] epilogue=gelu(acc + bias)")
                                .problem();
    const problem::Product& product = problem.validated().task.product;
    return tuning::Records(folder).find(tuning::key_of(product, {}, "NVIDIA H100 80GB HBM3", typical_target("sm_90")));
  }

  const fs::path samples = fs::path(__FILE__).parent_path().parent_path() / "formats";
  const std::vector<std::string> recorded = {"hopper-pingpong-128x192-c1x2-rows4"};
};

TEST_F(StoredFormats, ATuningRecordStillServesItsProblem) { EXPECT_EQ(configs_in(samples / "record"), recorded); }

TEST_F(StoredFormats, ATuningRecordMayBeSavedByAnEditorOnWindows) {
  const fs::path folder = fs::temp_directory_path() / ("gemmsmith records é " + std::to_string(getpid()));
  fs::copy(samples / "record", folder, fs::copy_options::recursive);
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    std::string text = "\xEF\xBB\xBF";
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) text += line + "\r\n";
    std::ofstream(entry.path(), std::ios::binary) << text << "\r\n";
  }
  EXPECT_EQ(configs_in(folder), recorded);
  fs::remove_all(folder);
}

TEST_F(StoredFormats, ACacheEntryIsStillFound) {
  EXPECT_EQ(DiskCache(samples / "kernel").find({"source", {}, {90}, {}}, "13.0").value_or(Cubin()).image, "image");
}

}  // namespace
}  // namespace gemmsmith::cuda::formats
