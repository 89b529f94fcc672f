#include "core/fail.hpp"

namespace gemmsmith {

std::string quoted_text(std::string_view text) {
  constexpr std::size_t longest = 72;
  std::string result = "'";
  for (const char c : text.substr(0, longest)) {
    result += c >= ' ' && c <= '~' ? std::string(1, c) : fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
  }
  return result + (text.size() > longest ? "...'" : "'");
}

}  // namespace gemmsmith
