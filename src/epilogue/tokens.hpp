#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace gemmsmith::epilogue {

struct Token {
  /// A `separator` ends a statement: a semicolon, or a line's end outside brackets. `stray` is a character that the
  /// text form has no use for.
  enum class Kind : std::uint8_t { name, number, string, symbol, separator, stray, end };
  Kind kind = Kind::end;
  /// A string's text is without its quotes.
  std::string_view text;
  int line = 1;
  int column = 1;
};

/// Splits epilogue text, passing over a byte-order mark, spaces and comments. The last token is `end`.
std::vector<Token> tokenize(std::string_view text);

}  // namespace gemmsmith::epilogue
