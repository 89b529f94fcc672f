#include "cuda/runtime/disk_cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <iterator>

namespace gemmsmith::cuda {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void SetUp() override { cache.store(compilation, {std::string("cu\0bin", 6), "log", "13.0"}); }
  void TearDown() override { fs::remove_all(folder); }

  fs::path entry() const {
    for (const auto& file : fs::recursive_directory_iterator(folder)) {
      if (file.is_regular_file()) return file;
    }
    return {};
  }

  static constexpr Header headers[] = {{"a.cuh", "int a;"}};
  fs::path folder = fs::temp_directory_path() / ("gemmsmith cache é " + std::to_string(getpid()));
  DiskCache cache{folder};
  Compilation compilation{"source", headers, {90}, {"-DGEMMSMITH_ARCH=90", "--fmad=false"}};
};

TEST_F(DiskCacheTest, GivesBackWhatWasStored) {
  for (const char* compiler : {"13.0", ""}) {
    const Cubin cubin = cache.find(compilation, compiler).value_or(Cubin());
    EXPECT_EQ(cubin.image, std::string("cu\0bin", 6));
    EXPECT_EQ(cubin.log, "log");
  }
}

TEST_F(DiskCacheTest, EveryPartOfACompilationIsInTheKey) {
  static constexpr Header edited[] = {{"a.cuh", "int b;"}};
  const auto& [source, same_headers, gpu, options] = compilation;
  EXPECT_FALSE(cache.find({"source ", same_headers, gpu, options}, "13.0"));
  EXPECT_FALSE(cache.find({source, edited, gpu, options}, "13.0"));
  EXPECT_FALSE(cache.find({source, same_headers, gpu, {options[0], "--fmad=true"}}, "13.0"));
  EXPECT_FALSE(cache.find({source, same_headers, gpu, {"-DGEMMSMITH_ARCH=80", options[1]}}, "13.0"));
  EXPECT_FALSE(cache.find({source, same_headers, {100}, options}, "13.0"));
  EXPECT_FALSE(cache.find({source, same_headers, {.capability = 90, .through_ptx = true}, options}, "13.0"));
  EXPECT_FALSE(cache.find({source, same_headers, gpu, {options[0] + options[1]}}, "13.0"));
  EXPECT_FALSE(cache.find(compilation, "13.1"));
}

TEST_F(DiskCacheTest, GivesNoDriverWhatItCannotLoad) {
  EXPECT_TRUE(cache.find(compilation, "", 13000));
  EXPECT_FALSE(cache.find(compilation, "", 12080));
  cache.store(compilation, {"// PTX", "log", "12.8"});
  EXPECT_FALSE(cache.find(compilation, "", 12060));
  cache.store(compilation, {"\177ELF", "log", "12.9"});
  EXPECT_EQ(cache.find(compilation, "", 12060).value_or(Cubin()).compiler, "12.9");
}

TEST_F(DiskCacheTest, AnyDamageIsAMiss) {
  const fs::path file = entry();
  std::ifstream in(file, std::ios::binary);
  const std::string whole{std::istreambuf_iterator<char>(in), {}};
  ASSERT_FALSE(whole.empty());
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= static_cast<char>(1 << i % 8);
    for (const std::string& damaged : {flipped, whole.substr(0, i)}) {
      std::ofstream(file, std::ios::binary) << damaged;
      ASSERT_FALSE(cache.find(compilation, "13.0")) << "at byte " << i;
    }
  }
}

TEST_F(DiskCacheTest, AFolderThatCannotBeMadeIsBypassed) {
  const DiskCache blocked(entry() / "below a file");
  blocked.store(compilation, {"cubin", "", "13.0"});
  EXPECT_FALSE(blocked.find(compilation, "13.0"));
}

}  // namespace
}  // namespace gemmsmith::cuda
