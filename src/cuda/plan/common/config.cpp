#include "cuda/plan/common/config.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "cuda/plan/families.hpp"

namespace gemmsmith::cuda {
namespace {

/// None unless all of `rest` is a strategy.
std::optional<Strategy> read_strategy(std::string_view rest) {
  Strategy strategy;
  if (Bands bands; take(rest, "-rows", {&bands.thickness})) strategy.bands = bands;
  if (Bands bands{.of_columns = true}; !strategy.bands && take(rest, "-columns", {&bands.thickness}))
    strategy.bands = bands;
  if (int splits = 0; take(rest, "-split", {&splits})) strategy.splits = splits;
  strategy.dynamic = take_either(rest, "-dynamic", "-static");
  strategy.copies_gather = take_either(rest, "-copygather", "-loadgather");
  return rest.empty() ? std::optional(strategy) : std::nullopt;
}

/// The strategy is the longest end of the name that reads as one. The tile is not checked.
Request split_name(std::string_view name) {
  const std::string words = fmt::format("-{}", name);
  std::size_t end = 0;
  while (!read_strategy(std::string_view(words).substr(end))) end = std::min(words.find('-', end + 1), words.size());
  Request request{.tile = words.substr(1, std::max<std::size_t>(end, 1) - 1),
                  .strategy = *read_strategy(words.substr(end))};
  for (const Family* family : families) {
    const bool is_longer = request.family == nullptr || family->name.size() > request.family->name.size();
    if (request.tile.starts_with(family->name) && is_longer) request.family = family;
  }
  return request;
}

}  // namespace

bool take(std::string_view& rest, std::string_view prefix, std::initializer_list<int*> numbers) {
  std::string_view text = rest;
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  for (int* const& number : numbers) {
    if (&number != numbers.begin()) {
      if (!text.starts_with('x')) return false;
      text.remove_prefix(1);
    }
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), *number);
    if (error != std::errc() || *number < 1 || *number > 4096) return false;
    text.remove_prefix(end - text.data());
  }
  rest = text;
  return true;
}

std::optional<bool> take_either(std::string_view& rest, std::string_view yes, std::string_view no) {
  if (take(rest, yes)) return true;
  return take(rest, no) ? std::optional(false) : std::nullopt;
}

std::string to_string(const Strategy& strategy) {
  std::string words;
  if (const auto& bands = strategy.bands)
    words += fmt::format("-{}{}", bands->of_columns ? "columns" : "rows", bands->thickness);
  if (strategy.splits) words += fmt::format("-split{}", *strategy.splits);
  if (strategy.dynamic) words += *strategy.dynamic ? "-dynamic" : "-static";
  if (strategy.copies_gather) words += *strategy.copies_gather ? "-copygather" : "-loadgather";
  return words;
}

std::string to_string(const Request& request) {
  const std::string words = to_string(request.strategy);
  if (request.family == nullptr) return words.substr(words.empty() ? 0 : 1);
  return (request.tile.empty() ? std::string(request.family->name) : request.tile) + words;
}

Request parse_config(std::string_view name) {
  if (name.empty()) return {};
  Request request = split_name(name);
  std::optional<TileName> tile;
  if (request.family == nullptr) {
    if (request.tile.empty() && !name.starts_with('-')) tile.emplace();
  } else if (request.family->takes_strategy || request.strategy == Strategy()) {
    tile = request.family->read_tile(request);
  }
  if (!tile || (tile->text.empty() && request.strategy.bands)) {
    fail(
        "'config' is {}, which names no config of a GPU. They look like 'hopper-coop-128x256-c2x1', 'portable', "
        "'narrow-64x128-c1x1' or 'split4'; explain lists some.",
        quoted_text(name));
  }
  const std::string_view rule = request.strategy.splits > 256 ? "K has at most 256 parts" : tile->broken_rule;
  if (!rule.empty()) fail("'config' is {}, but {}. Take one that explain lists.", quoted_text(name), rule);
  request.tile = tile->text;
  return request;
}

void refuse_config(const Request& request, std::string_view misfit) {
  fail("'config' is '{}', which does not fit this problem: {}. Take one that explain lists.", to_string(request),
       misfit);
}

}  // namespace gemmsmith::cuda
