#pragma once

// What a call means in epilogue text, once its arguments have been read.

#include <string_view>
#include <vector>

#include "gemmsmith/epilogue.hpp"

namespace gemmsmith::epilogue {

/// An expression of the text form gives one value, or several as `halves` does.
using Tuple = std::vector<Value>;

struct TextArgument {
  /// Empty for a positional argument.
  std::string_view keyword = {};
  Tuple values = {};
  /// A string, or a type's name. `values` is then empty.
  std::string_view word = {};
};

/// Whether the argument at `position`, or with `keyword`, is a word even without quotes, as a cast's type is.
bool takes_word(std::string_view function, std::size_t position, std::string_view keyword);

Tuple apply_call(std::string_view function, const std::vector<TextArgument>& arguments);

/// The only value of `tuple`, or an error.
const Value& single(const Tuple& tuple);

/// The value of an integer literal, or an error that says that `what` must be one.
int literal_integer(const Value& value, std::string_view what);

}  // namespace gemmsmith::epilogue
