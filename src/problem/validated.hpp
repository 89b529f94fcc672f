#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gemmsmith/problem.hpp"
#include "problem/offsets.hpp"
#include "problem/product.hpp"
#include "problem/signature.hpp"

namespace gemmsmith::problem {

/// A product that puts something in the workspace for the call's own.
struct Preparation {
  Product product;
  /// For `explain`.
  std::string_view purpose;
};

/// A call's product, and the quantizations of what it leaves in the workspace.
struct Task {
  Product product;
  std::vector<Quantization> quantizations = {};
};

/// What a `Problem` points to.
struct Validated {
  Epilogue epilogue;
  Options options;
  Device device;
  Signature signature;
  /// It runs first.
  std::optional<OffsetsCheck> offsets_check;
  /// They fill the start of the workspace, in order, before the product runs.
  std::vector<Preparation> preparations;
  /// It has no quantizing stores.
  Task task;
  /// The same results with quantizing stores, if there can be any, for a back end that agrees to them.
  std::optional<Task> in_tile;
  /// For a `Reuse`: what does the work of the preparations and the task, for a back end that agrees to it.
  std::optional<Product> in_one_pass;
  /// Its line in a list of problems, if one is being recorded.
  std::string entry = {};
};

/// Whether an output is a tensor input, element for element, in a way that the kernels allow.
bool is_in_place(const Validated& problem, const Arguments& arguments, int input, int output);
void bind_number(const epilogue::Graph& graph, int input, const Input& number, Bindings& bindings);
/// Checks what may differ between runs of one plan, the addresses above all, and collects it.
Bindings bind(const Validated& problem, const Arguments& arguments);

}  // namespace gemmsmith::problem
