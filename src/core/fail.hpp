#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

#include "gemmsmith/error.hpp"

namespace gemmsmith {

/// Throws `Exception` with a formatted message.
template <class Exception = InvalidArgument, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

/// A user's text as it may appear in a message: in quotes, shortened, and in printable ASCII.
std::string quoted_text(std::string_view text);

}  // namespace gemmsmith
