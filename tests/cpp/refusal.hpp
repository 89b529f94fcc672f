#pragma once

#include <gtest/gtest.h>

#include <string>

#include "gemmsmith/error.hpp"

namespace gemmsmith {

template <class Action>
std::string refusal_of(const Action& action) {
  try {
    action();
  } catch (const InvalidArgument& error) {
    return error.what();
  }
  return "no error";
}

#define EXPECT_REFUSED(expression, words) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal_of([&] { (void)(expression); }))

}  // namespace gemmsmith
