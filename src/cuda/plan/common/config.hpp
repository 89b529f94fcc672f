#pragma once

// The names of configs, such as "hopper-coop-128x256-c2x1-rows8-split4": a tile, which only its family can read, and
// then a strategy. Users store them, so a name keeps its meaning.

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace gemmsmith::cuda {

struct Family;

/// The order of tiles: see `device::BandOrder`. It is a kernel argument, so it costs no compilation.
struct Bands {
  int thickness = 1;
  bool of_columns = false;

  bool operator==(const Bands&) const = default;
};

/// Choices that go with any tile. The planner settles those that are left open.
struct Strategy {
  std::optional<Bands> bands = {};
  /// Into how many ranges K is split.
  std::optional<int> splits = {};
  /// Whether clusters claim tiles as they become free, and do not take them in turn.
  std::optional<bool> dynamic = {};
  /// Whether a `map` step gathers A into the workspace, and not the kernel's loader.
  std::optional<bool> copies_gather = {};

  bool operator==(const Strategy&) const = default;
};

/// What a name asks for. It may give the strategy alone, or a family with no tile.
struct Request {
  const Family* family = nullptr;
  /// All before the strategy, or nothing if that leaves the tile to the planner.
  std::string tile = {};
  Strategy strategy = {};

  bool operator==(const Request&) const = default;
};

/// The end of a name, such as "-rows8-split4".
std::string to_string(const Strategy& strategy);
std::string to_string(const Request& request);
/// Refuses a name that is malformed, or that no problem could run. The empty name asks for nothing.
Request parse_config(std::string_view name);
[[noreturn]] void refuse_config(const Request& request, std::string_view misfit);

/// What a family makes of a well-formed tile.
struct TileName {
  /// As the family would write it.
  std::string text;
  /// The limit of the hardware or the kernel that it breaks, if any.
  std::string_view broken_rule;
};

/// If `rest` starts with `prefix` and then as many numbers as `numbers` has, joined by 'x', reads and removes them.
bool take(std::string_view& rest, std::string_view prefix, std::initializer_list<int*> numbers = {});
/// Reads and removes one of two words, if `rest` starts with either. The first means true.
std::optional<bool> take_either(std::string_view& rest, std::string_view yes, std::string_view no);

}  // namespace gemmsmith::cuda
