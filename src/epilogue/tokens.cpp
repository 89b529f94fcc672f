#include "epilogue/tokens.hpp"

#include <algorithm>
#include <utility>

namespace gemmsmith::epilogue {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_word(char c) { return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

/// The kind and length of the token at the start of `text`, which is not empty.
std::pair<Token::Kind, std::size_t> scan(std::string_view text) {
  const char first = text.front();
  if (first == ';') return {Token::Kind::separator, 1};
  if (is_digit(first) || (first == '.' && text.size() > 1 && is_digit(text[1]))) {
    std::size_t size = 1;
    const auto is_exponent_sign = [&] {
      return (text[size] == '+' || text[size] == '-') && (text[size - 1] | 32) == 'e';
    };
    while (size < text.size() && (is_word(text[size]) || text[size] == '.' || is_exponent_sign())) ++size;
    return {Token::Kind::number, size};
  }
  if (is_word(first)) return {Token::Kind::name, std::ranges::find_if_not(text, is_word) - text.begin()};
  if (first == '"' || first == '\'') {
    const std::size_t close = text.substr(0, text.find_first_of("\r\n")).find(first, 1);
    if (close != std::string_view::npos) return {Token::Kind::string, close + 1};
  }
  for (const std::string_view symbol : {"**", "//", "<=", ">=", "==", "!="}) {
    if (text.starts_with(symbol)) return {Token::Kind::symbol, 2};
  }
  const bool is_symbol = std::string_view("+-*/%&|^~<>=,()[]").find(first) != std::string_view::npos;
  return {is_symbol ? Token::Kind::symbol : Token::Kind::stray, 1};
}

}  // namespace

std::vector<Token> tokenize(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::vector<Token> tokens;
  int line = 1;
  int column = 1;
  int open_brackets = 0;
  while (!text.empty()) {
    std::size_t size = 1;
    const bool continues = text.starts_with("\\\n") || text.starts_with("\\\r");
    if (continues) text.remove_prefix(1);
    if (text.front() == '\n' || text.front() == '\r') {
      if (open_brackets <= 0 && !continues) tokens.push_back({Token::Kind::separator, "\n", line, column});
      text.remove_prefix(text.starts_with("\r\n") ? 2 : 1);
      ++line;
      column = 1;
      continue;
    }
    if (text.front() == '#') {
      size = std::min(text.find_first_of("\r\n"), text.size());
    } else if (text.front() != ' ' && text.front() != '\t') {
      const auto [kind, length] = scan(text);
      size = length;
      tokens.push_back(
          {kind, kind == Token::Kind::string ? text.substr(1, size - 2) : text.substr(0, size), line, column});
      if (text.front() == '(' || text.front() == '[') ++open_brackets;
      if (text.front() == ')' || text.front() == ']') --open_brackets;
    }
    text.remove_prefix(size);
    column += static_cast<int>(size);
  }
  tokens.push_back({Token::Kind::end, "", line, column});
  return tokens;
}

}  // namespace gemmsmith::epilogue
