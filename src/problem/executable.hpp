#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "problem/product.hpp"

namespace gemmsmith::problem {

/// What a back end makes of a product. `run` may be called from several threads at once.
class Executable {
 public:
  virtual ~Executable() = default;
  /// The bytes that `run` needs in `Slot::workspace`, which is aligned to 256.
  virtual std::size_t workspace_bytes() const { return 0; }
  virtual void run(const Bindings& bindings, Stream stream) const = 0;
  /// For one that was made of several products, which has the bindings of each. They have the same workspace.
  virtual void run_side_by_side(std::span<const Bindings> calls, Stream stream) const { run(calls.front(), stream); }
};

/// Parts that run in order, in one workspace.
class Sequence final : public Executable {
 public:
  void add(std::unique_ptr<Executable> part) {
    workspace_bytes_ = std::max(workspace_bytes_, part->workspace_bytes());
    parts_.push_back(std::move(part));
  }

  std::size_t workspace_bytes() const override { return workspace_bytes_; }
  void run(const Bindings& bindings, Stream stream) const override {
    for (const auto& part : parts_) part->run(bindings, stream);
  }

 private:
  std::vector<std::unique_ptr<Executable>> parts_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace gemmsmith::problem
