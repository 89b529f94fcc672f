#pragma once

// The lines of a list of problems, which GEMMSMITH_RECORD writes and `gemmsmith warm` reads: see docs/deployment.md.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "gemmsmith/problem.hpp"

namespace gemmsmith::problem {

/// Stands between the entries of products that run side by side, which are one line.
constexpr std::string_view side_by_side_mark = " \\with ";
/// Each adds its code to the kernel that they share, and as much to the time of compiling that.
constexpr std::size_t most_side_by_side = 4;

/// Writes one call as `call name=value ...`.
class Entry {
 public:
  explicit Entry(std::string_view call) : line_(call) {}
  Entry(const Epilogue& epilogue, const Arguments& arguments, const Options& options,
        const std::optional<TensorView>& picks = {});

  Entry& add(std::string_view name, std::string_view value);
  Entry& add(std::string_view name, std::int64_t value) { return add(name, std::to_string(value)); }
  Entry& add(std::string_view name, const TensorView& tensor);
  Entry& add(std::string_view name, const Quantized& tensor);
  Entry& add(std::string_view name, const Block& block);
  template <class Value>
  Entry& add(std::string_view name, const std::optional<Value>& value) {
    return value ? add(name, *value) : *this;
  }

  const std::string& line() const { return line_; }

 private:
  void add_part(const std::string& name, const TensorView& values, const Quantized* quantized, const Sparse24* sparse);
  std::string line_;
};

/// Reads such a line. Each field can be taken once. Tensors are on a GPU, and have no memory.
class Fields {
 public:
  explicit Fields(std::string_view line);

  const std::string& call() const { return call_; }
  void rename(const std::string& call) { call_ = call; }
  bool has(const std::string& name) const { return values_.contains(name); }
  std::string text(const std::string& name);
  std::optional<int> number(const std::string& name, int least, int most);
  TensorView tensor(const std::string& name);
  std::optional<TensorView> optional_tensor(const std::string& name);
  std::optional<Block> block(const std::string& name);
  Quantized quantized(const std::string& name);
  Problem problem();
  /// Refuses a field that was not taken.
  void finish() const;

 private:
  Sparse24 sparse(const std::string& name);
  Operand operand(const std::string& name);
  Input input(const std::string& name);

  std::string call_;
  std::map<std::string, std::string> values_;
};

bool is_recording();
/// Appends the line to the file that GEMMSMITH_RECORD names, unless it is there already.
void record(const std::string& line);

}  // namespace gemmsmith::problem
