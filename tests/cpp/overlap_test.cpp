#include "problem/overlap.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "core/arithmetic.hpp"

namespace gemmsmith::problem {
namespace {

alignas(8) char memory[4096];

TensorView random_view(std::mt19937& random) {
  Dims shape;
  Dims strides;
  for (auto rank = 1 + random() % 3; rank > 0; --rank) {
    shape.push_back(static_cast<int>(1 + random() % 5));
    strides.push_back(static_cast<int>(random() % 41) - 20);
  }
  const DType dtype = random() % 2 == 0 ? DType::float32 : DType::float16;
  return {memory + 2048 + random() % 20 * size_of(dtype), dtype, shape, strides, {}};
}

std::set<const char*> bytes_of(const TensorView& view) {
  std::set<const char*> bytes;
  const int size = size_of(view.dtype);
  for (std::int64_t i = 0; i < element_count(view.shape) * size; ++i) {
    bytes.insert(static_cast<const char*>(view.data) + offset_of(i / size, view.shape, view.strides) * size + i % size);
  }
  return bytes;
}

TEST(Overlap, AgreesWithCountingBytes) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 20000; ++trial) {
    const TensorView a = random_view(random);
    const TensorView b = random_view(random);
    const std::set<const char*> bytes = bytes_of(a);
    ASSERT_EQ(overlaps_itself(a), std::ssize(bytes) != element_count(a.shape) * size_of(a.dtype)) << trial;
    ASSERT_EQ(overlap(a, b), std::ranges::any_of(bytes_of(b), [&](const char* byte) { return bytes.contains(byte); }))
        << trial;
  }
}

TEST(Overlap, SettlesLargeSlicesOfOneBuffer) {
  const auto slice = [](int first, int columns, int step) {
    return TensorView(memory + 2 * first, DType::bfloat16, {64, 1 << 24, columns}, {2048LL << 24, 2048, step}, {});
  };
  EXPECT_FALSE(overlap(slice(0, 1024, 1), slice(1024, 1024, 1)));
  EXPECT_FALSE(overlap(slice(0, 1024, 2), slice(1, 1024, 2)));
  EXPECT_TRUE(overlap(slice(0, 1025, 1), slice(1024, 1024, 1)));
  EXPECT_FALSE(overlaps_itself(slice(0, 1024, 2)));
}

}  // namespace
}  // namespace gemmsmith::problem
