#include "cpu/onednn_matmul.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace gemmsmith::cpu {
namespace {

// In float32, which every CPU runs, and which differs from bfloat16 in one code.
TEST(OneDnnMatmul, SetsAndAddsInEveryMajor) {
  const auto library = [] {
    for (const auto& folder : library_folders()) {
      if (auto found = SharedLibrary::open(folder / "libdnnl.so.3")) return found;
    }
    return SharedLibrary::open("libdnnl.so.3");
  }();
  if (!library) GTEST_SKIP() << "needs oneDNN 3";
  ASSERT_TRUE(load_onednn_matmul(*library));
  const std::vector<float> values = {1, 2, 3, 99, 4, 5, 6, 99, 7, 8, 9, 99};
  for (const int majors : {0, 1, 2, 3}) {
    const Factor a{values.data(), 2, 3, 4, majors % 2 == 1};
    const Factor b{values.data(), 3, 2, 4, majors / 2 == 1};
    const auto at = [&](const Factor& f, int i, int j) { return values[f.column_major ? 4 * j + i : 4 * i + j]; };
    std::vector<float> sums(6, -1);
    for (const bool add : {false, true}) onednn_matmul(DType::float32, a, b, {sums.data(), 3}, add);
    for (int i = 0; i < 6; ++i) {
      float expected = 0;
      for (int k = 0; k < 3; ++k) expected += 2 * at(a, i / 3, k) * at(b, k, i % 3);
      EXPECT_EQ(sums[i], i % 3 == 2 ? -1 : expected);
    }
  }
}

}  // namespace
}  // namespace gemmsmith::cpu
