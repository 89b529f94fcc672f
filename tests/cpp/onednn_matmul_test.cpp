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
  const std::vector<float> values = {1, 2, 3, 4, 5, 6};
  std::vector<float> packed(slab_row_multiple * slab_columns);
  for (int i = 0; i < 6; ++i) packed[i / 2 * slab_columns + i % 2] = values[i];
  for (const bool column_major : {false, true}) {
    const Factor a{values.data(), 2, 3, column_major ? 2 : 3, column_major};
    std::vector<float> sums(5, -1);
    for (const bool add : {false, true}) onednn_matmul(DType::float32, a, packed.data(), 2, sums.data(), add);
    for (int i = 0; i < 4; ++i) {
      float expected = 0;
      for (int k = 0; k < 3; ++k)
        expected += 2 * values[column_major ? 2 * k + i / 2 : i / 2 * 3 + k] * values[2 * k + i % 2];
      EXPECT_EQ(sums[i], expected);
    }
    EXPECT_EQ(sums[4], -1);
  }
}

}  // namespace
}  // namespace gemmsmith::cpu
