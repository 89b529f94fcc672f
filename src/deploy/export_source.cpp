// Writes an exported product's kernels and entry.

#include <fmt/ranges.h>

#include <set>
#include <sstream>

#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "cuda/codegen/source.hpp"
#include "deploy/exported_product.hpp"
#include "gemmsmith/system.hpp"
#include "work/planned.hpp"

namespace gemmsmith {
namespace deploy {
namespace {

constexpr std::string_view entry_text =
#include "deploy/entry.cu.in"
    ;

/// Nothing in `line` can end this comment early, or carry it on to the next line.
std::string comment(std::string line) {
  std::ranges::replace_if(line, [](char c) { return c < ' ' || c > '~' || c == '\\' || c == '?'; }, ' ');
  line.erase(line.find_last_not_of(' ') + 1);
  return "//   " + line + "\n";
}

/// A header in the namespace `space`, after those that it includes. It is empty if the header has been `seen`.
std::string inlined(const std::string& name, const std::string& space, std::set<std::string>& seen) {
  constexpr std::string_view include = "#include \"", own_space = "namespace gemmsmith::device";
  if (!seen.insert(name).second) return {};
  std::string included, own;
  std::istringstream lines(std::ranges::find(cuda::device_headers(), name, &cuda::Header::name)->text);
  for (std::string line; std::getline(lines, line);) {
    if (const std::size_t at = line.find(own_space); at != line.npos) line.replace(at, own_space.size(), space);
    if (line.starts_with(include)) {
      included += inlined(line.substr(include.size(), line.size() - include.size() - 1), space, seen);
    } else if (line != "#pragma once") {
      own += line + "\n";
    }
  }
  return included + own;
}

/// The host's pass of nvcc sees only the kernels' parameters. Each export has a namespace of its own.
std::string device_code(const cuda::Steps& plan, const std::string& name) {
  const std::string space = fmt::format("namespace {}_kernels::device", name);
  std::set<std::string> seen;
  const std::string shared = inlined("cuda/device/common/parameters.hpp", space, seen);
  std::string headers, kernels;
  for (int index = 0; const cuda::Step& step : plan.steps) {
    const cuda::KernelParts parts = cuda::generate_parts(step);
    headers += inlined(parts.header, space, seen);
    kernels +=
        fmt::format("\n{}::step{} {{\n#ifdef __CUDA_ARCH__\n{}#endif\n{} {{\n#ifdef __CUDA_ARCH__\n{}#endif\n}}\n}}\n",
                    space, index++, parts.types, parts.signature, parts.body);
  }
  return fmt::format("{}\n#ifdef __CUDA_ARCH__\n{}#endif\n{}", shared, headers, kernels);
}

std::string declaration_of(const Parameter& each) {
  if (each.value.tensor() == nullptr) return (each.value.integer() != nullptr ? "int32_t " : "float ") + each.name;
  const std::string pointer = (each.is_output() ? "void* " : "const void* ") + each.name;
  return each.stride == 0 ? pointer : fmt::format("{}, int64_t {}_stride", pointer, each.name);
}

std::string description_of(const Parameter& each, const Epilogue& epilogue) {
  const int input = each.is_output() ? -1 : each.slot - problem::Slot::first_input;
  const std::string name = input < 0 ? each.name : fmt::format("{} ({})", each.name, epilogue.inputs()[input]);
  const TensorView* tensor = each.value.tensor();
  if (tensor == nullptr) return name + ": a number";
  const std::string text = fmt::format("{}: {} {}", name, to_string(tensor->dtype), to_string(tensor->shape));
  if (each.stride == 0) return text + ", contiguous";
  return fmt::format(
      "{}, {}-major, with a stride of {}{}", text, each.is_column_major ? "column" : "row", each.stride,
      each.may_have_gaps ? fmt::format(" plus any multiple of {}", alignment / size_of(tensor->dtype)) : "");
}

std::string checks_of(const Parameter& each) {
  if (each.value.tensor() == nullptr) return {};
  std::string pointer = fmt::format("  if (!is_aligned({})) return bad_pointer;\n", each.name);
  if (each.stride == 0) return pointer;
  if (!each.may_have_gaps)
    return pointer + fmt::format("  if ({}_stride != {}) return bad_stride;\n", each.name, each.stride);
  return pointer +
         fmt::format("  const i64 {0}_gap = gap_of({0}_stride, {1}, {2});\n  if ({0}_gap < 0) return bad_stride;\n",
                     each.name, each.stride, alignment / size_of(each.value.tensor()->dtype));
}

Exported export_product(ExportedProduct product) {
  const LaunchCode code = launch_code(product);
  const std::string command =
      fmt::format("nvcc -std=c++20 -O2 --fmad=false -gencode arch=compute_{0}{1},code=sm_{0}{1}",
                  code.target.capability, code.target.has_wgmma() ? "a" : "");
  std::map<std::string, std::string> values = {{"version", std::string(version())},
                                               {"command", command},
                                               {"code", device_code(code.plan, product.options.name)},
                                               {"level", std::to_string(code.target.level())},
                                               {"capability", std::to_string(code.target.capability)},
                                               {"workspace_bytes", std::to_string(code.plan.workspace_bytes)},
                                               {"launches", code.text}};
  std::istringstream epilogue(product.epilogue.text());
  for (std::string line; std::getline(epilogue, line);) values["epilogue"] += comment(line);
  for (const Parameter& each : product.parameters) {
    values["described"] += comment(description_of(each, product.epilogue));
    values["declared"] += "    " + declaration_of(each) + ",\n";
    values["checks"] += checks_of(each);
  }
  Exported exported{product.filled(entry_text, values) + (product.options.with_main ? main_source(product) : ""),
                    command};
  for (const cuda::Step& step : code.plan.steps) exported.configs.push_back(step.config);
  return exported;
}

}  // namespace
}  // namespace deploy

Exported export_source(const Work& work, const ExportOptions& options) {
  return in_call("export_source", [&] {
    const std::vector<work::Step>& steps = work.planned().builder.steps;
    const auto* product = steps.size() == 1 ? std::get_if<work::ProductCall>(&steps[0].call) : nullptr;
    if (product == nullptr)
      fail("the work has {} job(s), but only a single product can be exported. Use the library.", steps.size());
    return deploy::export_product({*product, options});
  });
}

}  // namespace gemmsmith
