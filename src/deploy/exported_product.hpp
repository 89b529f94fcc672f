#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/plan/planner.hpp"
#include "gemmsmith/deploy.hpp"
#include "work/builder.hpp"

namespace gemmsmith::deploy {

/// An exported entry takes pointers, and gaps between rows, in units of this many bytes.
constexpr int alignment = 16;

inline bool is_float(DType dtype) {
  return dtype == DType::bfloat16 || dtype == DType::float16 || dtype == DType::float32;
}

/// One argument of the entry: a tensor, or a number among the epilogue's inputs.
struct Parameter {
  /// Such as "a", "in0" or "out1". Of what a user wrote, only checked names reach the source outside comments.
  std::string name;
  int slot = 0;
  Input value;
  /// From one row to the next, or one column. It is 0 for a tensor with only one of either, and for a number.
  std::int64_t stride = 0;
  bool is_column_major = false;
  /// Whether the entry also takes a larger stride.
  bool may_have_gaps = false;

  bool is_output() const { return slot >= problem::Slot::first_output; }
};

/// The product to export.
struct ExportedProduct {
  /// Refuses what cannot be exported.
  ExportedProduct(const work::ProductCall& call, const ExportOptions& options);

  /// A call's arguments, with `value_of(parameter)` in the place of each.
  Arguments arguments(const std::function<Input(const Parameter&)>& value_of) const;
  /// `text` with each @key@ replaced: these, and name, m, n and k.
  std::string filled(std::string_view text, std::map<std::string, std::string> values) const;

  const Epilogue& epilogue;
  const Options& call_options;
  const ExportOptions& options;
  std::int64_t m = 0, n = 0, k = 0;
  /// In the entry's order: a, b, the inputs, the outputs.
  std::vector<Parameter> parameters;
};

/// The steps of an exported product, and the statements of the entry that launch them.
struct LaunchCode {
  cuda::Target target;
  cuda::Steps plan;
  std::string text = {};
  /// The offsets and strides, each of which is a '$' in the text until `launch_code` fills it in.
  std::vector<std::int64_t> numbers = {};
};

/// Plans the product, and finds out which of its parameters `may_have_gaps`.
LaunchCode launch_code(ExportedProduct& product);
/// A `main` that checks the entry and times it.
std::string main_source(const ExportedProduct& product);

}  // namespace gemmsmith::deploy
