// Reads the text form, a small part of Python. docs/epilogues.md has its grammar.

#include <algorithm>
#include <charconv>
#include <limits>
#include <map>

#include "core/fail.hpp"
#include "epilogue/graph.hpp"
#include "epilogue/text_calls.hpp"
#include "epilogue/tokens.hpp"

namespace gemmsmith {
namespace epilogue {
namespace {

Value number_value(std::string_view text) {
  const char* end = text.data() + text.size();
  std::uint64_t integer = 0;
  if (const auto read = std::from_chars(text.data(), end, integer); read.ptr == end && read.ec == std::errc()) {
    return integer;
  }
  double real = 0;
  const auto read = std::from_chars(text.data(), end, real);
  if (read.ptr != end || read.ec != std::errc()) fail("{} is not a number that a float can hold.", quoted_text(text));
  return real;
}

Precedence tighter_than(Precedence precedence) { return static_cast<Precedence>(static_cast<int>(precedence) + 1); }

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(tokenize(text)) {}

  /// Reads the whole text, and returns its outputs.
  Tuple program() {
    skip_separators();
    if (accept_name("version")) version();
    if (accept_name("inputs")) declarations();
    while (at_assignment()) assignment();
    if (peek().kind == Token::Kind::end) fail("the text has no outputs. End it with a line such as 'return acc'.");
    accept_name("return");
    Tuple outputs = list();
    end_statement();
    if (peek().kind != Token::Kind::end) unexpected("the end of the text, after its outputs");
    return outputs;
  }

  const std::vector<Value>& inputs() const { return inputs_; }
  /// The token last read, or the one that could not be.
  const Token& place() const { return tokens_[std::max<std::size_t>(next_, 1) - 1]; }

 private:
  const Token& peek(std::size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }
  const Token& take() { return tokens_[std::min(next_++, tokens_.size() - 1)]; }
  bool at(std::string_view symbol, std::size_t ahead = 0) const {
    return peek(ahead).kind == Token::Kind::symbol && peek(ahead).text == symbol;
  }
  bool accept(std::string_view symbol) { return at(symbol) && (take(), true); }
  bool accept_name(std::string_view name) {
    return peek().kind == Token::Kind::name && peek().text == name && (take(), true);
  }
  bool at_statement_end() const { return peek().kind == Token::Kind::separator || peek().kind == Token::Kind::end; }

  [[noreturn]] void unexpected(std::string_view wanted) {
    const bool ended = at_statement_end();
    const Token& found = take();
    if (found.kind == Token::Kind::stray && static_cast<unsigned char>(found.text.front()) > 127)
      fail("expected {}, but found a character that is not ASCII, such as a pasted dash. Type it again.", wanted);
    fail("expected {}, but found {}.", wanted, ended ? "the end of the line" : quoted_text(found.text));
  }
  void expect(std::string_view symbol) {
    if (!accept(symbol)) unexpected(quoted_text(symbol));
  }
  void skip_separators() {
    while (peek().kind == Token::Kind::separator) take();
  }
  void end_statement() {
    if (!at_statement_end()) unexpected("an operator or the end of the line");
    skip_separators();
  }

  void version() {
    if (peek().kind != Token::Kind::number) unexpected("a version number");
    const int found = literal_integer(number_value(take().text), "the version");
    if (found < 1 || found > text_version) {
      fail("the text has version {}, and this gemmsmith reads version {}. Upgrade gemmsmith.", found, text_version);
    }
    end_statement();
  }

  std::vector<std::string_view> names() {
    std::vector<std::string_view> result;
    do {
      if (peek().kind != Token::Kind::name || is_reserved(peek().text)) unexpected("a name of your own");
      result.push_back(take().text);
    } while (accept(","));
    return result;
  }

  void declarations() {
    if (!at_statement_end()) {
      for (const std::string_view name : names()) add_input(name);
    }
    declared_ = true;
    end_statement();
  }

  Tuple add_input(std::string_view name) {
    inputs_.push_back(input(name));
    return scope_[name] = {inputs_.back()};
  }

  bool at_assignment() const {
    std::size_t ahead = 0;
    while (peek(ahead).kind == Token::Kind::name && at(",", ahead + 1)) ahead += 2;
    return peek(ahead).kind == Token::Kind::name && at("=", ahead + 1);
  }

  void assignment() {
    const std::vector<std::string_view> targets = names();
    expect("=");
    const Tuple values = list();
    if (targets.size() == 1) {
      scope_[targets.front()] = values;
    } else {
      if (targets.size() != values.size()) fail("{} names are given {} value(s).", targets.size(), values.size());
      for (std::size_t i = 0; i < targets.size(); ++i) scope_[targets[i]] = {values[i]};
    }
    end_statement();
  }

  Tuple list() {
    Tuple values;
    do {
      accept("*");
      const Tuple more = expression();
      values.insert(values.end(), more.begin(), more.end());
      if (values.size() > max_inputs) fail("a list may hold at most {} values.", max_inputs);
    } while (accept(",") && !at(")") && !at_statement_end());
    return values;
  }

  const Function* infix_at(Precedence loosest) const {
    const Function* function = peek().kind == Token::Kind::symbol ? find_function(peek().text, 2) : nullptr;
    return function != nullptr && function->precedence >= loosest ? function : nullptr;
  }

  Tuple expression(Precedence loosest = Precedence::comparison) {
    if (++nesting_ > max_nesting) fail("expressions may nest {} deep at most. Name some of the parts.", max_nesting);
    Tuple left = at("-") || at("+") || at("~") ? prefixed() : indexed();
    while (const Function* function = infix_at(loosest)) {
      take();
      const Precedence own = function->precedence;
      const Tuple right = expression(own == Precedence::power ? Precedence::unary : tighter_than(own));
      left = {call(function->info.name, {single(left), single(right)})};
      if (own == Precedence::comparison && infix_at(own) != nullptr) {
        fail("comparisons do not chain. Write (a < b) & (b < c).");
      }
    }
    --nesting_;
    return left;
  }

  Tuple prefixed() {
    const std::string_view symbol = take().text;
    const Tuple operand = expression(Precedence::unary);
    return {symbol == "+" ? single(operand) : call(symbol, {single(operand)})};
  }

  Tuple indexed() {
    Tuple values = atom();
    if (!accept("[")) return values;
    const int index = literal_integer(single(expression()), "an index");
    if (values.size() == 1) fail("only the results of halves and pairs can be indexed.");
    if (index < 0 || index >= std::ssize(values)) fail("there is no value {} among {}.", index, values.size());
    expect("]");
    return {values[index]};
  }

  Tuple atom() {
    if (peek().kind == Token::Kind::number) return {number_value(take().text)};
    if (accept("(")) {
      Tuple values = list();
      expect(")");
      return values;
    }
    if (peek().kind != Token::Kind::name) unexpected("a value");
    const std::string_view name = take().text;
    return accept("(") ? apply_call(name, arguments(name)) : variable(name);
  }

  Tuple variable(std::string_view name) {
    if (const auto found = scope_.find(name); found != scope_.end()) return found->second;
    if (is_reserved(name)) fail("'{}' cannot stand here. The order is: version, inputs, assignments, return.", name);
    if (declared_) fail("{} is neither an input nor assigned above. Add it to 'inputs'.", quoted_text(name));
    return add_input(name);
  }

  std::vector<TextArgument> arguments(std::string_view function) {
    std::vector<TextArgument> result;
    while (!accept(")")) {
      TextArgument argument;
      if (peek().kind == Token::Kind::name && at("=", 1)) {
        argument.keyword = take().text;
        take();
      }
      if (peek().kind == Token::Kind::string ||
          (peek().kind == Token::Kind::name && ((peek().text == "None" && !scope_.contains("None")) ||
                                                takes_word(function, result.size(), argument.keyword)))) {
        argument.word = take().text;
        result.push_back(argument);
      } else if (argument.keyword.empty() && accept("*")) {
        for (const Value& value : expression()) result.push_back({.values = {value}});
      } else {
        argument.values = expression();
        result.push_back(argument);
      }
      if (!accept(",") && !at(")")) unexpected("',' or ')'");
    }
    return result;
  }

  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  int nesting_ = 0;
  bool declared_ = false;
  std::vector<Value> inputs_;
  std::map<std::string_view, Tuple> scope_ = {{"acc", {acc()}},
                                              {"True", {true}},
                                              {"False", {false}},
                                              {"inf", {std::numeric_limits<float>::infinity()}},
                                              {"nan", {std::numeric_limits<float>::quiet_NaN()}}};
};

}  // namespace

bool is_reserved(std::string_view name) {
  constexpr std::string_view words[] = {"acc", "inputs", "return", "version", "inf", "nan", "True", "False"};
  return std::ranges::count(words, name) != 0;
}

}  // namespace epilogue

Epilogue Epilogue::parse(std::string_view text, std::string_view name) {
  if (text.size() > epilogue::max_text_bytes) {
    fail("{}: the epilogue text has {} bytes, but the limit is {}.", name, text.size(), epilogue::max_text_bytes);
  }
  epilogue::Parser parser(text);
  std::vector<Value> outputs;
  try {
    outputs = parser.program();
  } catch (const InvalidArgument& error) {
    fail("{}: epilogue text, line {}, column {}: {}", name, parser.place().line, parser.place().column, error.what());
  }
  return {parser.inputs(), outputs, name};
}

}  // namespace gemmsmith
