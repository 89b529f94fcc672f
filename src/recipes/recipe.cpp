// Reads a recipe's text.

#include <fmt/ranges.h>

#include <atomic>
#include <climits>
#include <mutex>
#include <ranges>

#include "core/fail.hpp"
#include "core/in_call.hpp"
#include "problem/tensor_checks.hpp"
#include "recipes/rule.hpp"

namespace gemmsmith {
namespace recipes {
namespace {

constexpr std::pair<std::string_view, MakeRule*> kinds[] = {{"product", product_rule},
                                                            {"matmul", matmul_rule},
                                                            {"linear", linear_rule},
                                                            {"lora", lora_rule},
                                                            {"mlp", mlp_rule},
                                                            {"rms_norm", rms_norm_rule},
                                                            {"norm_linear", norm_linear_rule},
                                                            {"norm_mlp", norm_mlp_rule},
                                                            {"residual_linear", residual_linear_rule},
                                                            {"rope_tables", rope_tables_rule},
                                                            {"linear_cross_entropy", cross_entropy_rule},
                                                            {"moe", moe_rule},
                                                            {"route", route_rule},
                                                            {"sort_by_expert", sort_rule},
                                                            {"combine", combine_rule},
                                                            {"quantize", quantize_rule},
                                                            {"dequantize", dequantize_rule},
                                                            {"pack", pack_rule},
                                                            {"sparse24", sparse24_rule},
                                                            {"to_dense", to_dense_rule}};

constexpr int recipe_version = 1;
/// Each further derivative multiplies the number of jobs.
constexpr int most_backward_passes = 8;
constexpr std::size_t most_remembered = 4096;

std::vector<bool> flags_in(Fields& fields, const std::string& name) {
  const std::string text = fields.has(name) ? fields.text(name) : "";
  if (text.find_first_not_of("01") != std::string::npos)
    fail("'{}' is {}, but must have a 0 or a 1 for each leaf.", name, quoted_text(text));
  std::vector<bool> flags;
  for (const char digit : text) flags.push_back(digit == '1');
  return flags;
}

void read_forward(Fields& fields, work::Stage& stage) {
  const auto* kind = std::ranges::find(kinds, stage.kind, [](const auto& row) { return row.first; });
  if (kind == std::end(kinds)) {
    fail("{} is no kind of recipe. The kinds are {}.", quoted_text(stage.kind), fmt::join(Recipe::kinds(), ", "));
  }
  stage.options = {.precision = static_cast<Precision>(choice_in(fields, "precision", {"default", "fast", "tf32"})),
                   .max_sms = fields.number("max_sms", INT_MIN, INT_MAX),
                   .config = fields.has("config") ? fields.text("config") : "",
                   .zero_unused_rows = static_cast<unsigned>(fields.number("zero_unused_rows", 0, 255).value_or(0)),
                   .batch_invariant = flag_in(fields, "batch_invariant"),
                   .trusts_offsets = flag_in(fields, "trusts_offsets")};
  problem::check_options(stage.name, stage.options);
  const std::string types = fields.has("out_dtype") ? fields.text("out_dtype") : "";
  for (const auto type : std::views::split(types, ',')) {
    stage.out_dtypes.push_back(type.empty() ? std::nullopt : std::optional(parse_dtype({type.begin(), type.end()})));
  }
  stage.rule = kind->second(fields);
}

void read_backward(Fields& fields, work::Stage& stage) {
  const std::string text = fields.text("of");
  std::size_t at = 0;
  for (int passes = 1; (at = text.find(" of=", at)) != std::string::npos; ++at) {
    if (++passes > most_backward_passes) fail("at most {} derivatives can be taken of one call.", most_backward_passes);
  }
  const work::Stage& inner = stage.inner.emplace(text).stage();
  if (inner.wanted.empty()) fail("'of' is {}, which wants no gradient. Give it 'wanted'.", quoted_text(text));
  stage.name = inner.name;
  stage.rule = inner.rule;
  stage.options = {.precision = inner.options.precision, .max_sms = inner.options.max_sms};
  stage.inner_results = fields.number("results", 1, 1 << 12).value_or(1);
  stage.column_major = flags_in(fields, "column_major");
  stage.accumulates = flags_in(fields, "accumulates");
  stage.consumes = flag_in(fields, "consumes");
}

std::shared_ptr<const work::Stage> read_stage(std::string_view text) {
  static std::atomic<std::int64_t> count = 0;
  Fields fields = in_call("Recipe", [&] { return Fields(text); });
  auto stage = std::make_shared<work::Stage>(std::string(text), fields.call(), fields.call(), ++count);
  if (fields.has("name")) fields.rename(stage->name = fields.text("name"));
  in_call(stage->name.empty() ? "Recipe" : stage->name, [&] {
    if (fields.number("version", 1, INT_MAX).value_or(recipe_version) > recipe_version)
      fail("the recipe is of a later version than {}. Upgrade gemmsmith.", recipe_version);
    stage->kind == "backward" ? read_backward(fields, *stage) : read_forward(fields, *stage);
    stage->wanted = flags_in(fields, "wanted");
    stage->kept_for = flags_in(fields, "kept_for");
    fields.finish();
  });
  return stage;
}

}  // namespace
}  // namespace recipes

Recipe::Recipe(std::string_view text) {
  static Mutex mutex;
  static auto& known = *new std::map<std::string_view, std::shared_ptr<const work::Stage>>;
  {
    const std::lock_guard lock(mutex);
    if (const auto found = known.find(text); found != known.end()) stage_ = found->second;
  }
  if (stage_ != nullptr) return;
  stage_ = recipes::read_stage(text);
  const std::lock_guard lock(mutex);
  if (known.size() == recipes::most_remembered) known.clear();
  known.emplace(stage_->text, stage_);
}

std::vector<std::string_view> Recipe::kinds() {
  std::vector<std::string_view> all;
  for (const auto& [kind, make_rule] : recipes::kinds) all.push_back(kind);
  all.emplace_back("backward");
  return all;
}

const std::string& Recipe::text() const { return stage_->text; }
std::string_view Recipe::kind() const { return stage_->kind; }
const std::string& Recipe::name() const { return stage_->name; }
const std::vector<Recipe::Parameter>& Recipe::parameters() const { return stage_->rule->parameters; }
const std::vector<bool>& Recipe::wanted() const { return stage_->wanted; }

bool Recipe::has_backward() const { return stage_->rule->has_backward; }

Recipe Recipe::training(const std::vector<bool>& wanted) const {
  bool is_served = true;
  for (std::size_t i = 0; i < wanted.size(); ++i)
    is_served = is_served && (!wanted[i] || recipes::is_set(stage_->wanted, i));
  if (is_served || !has_backward()) return *this;
  {
    const std::lock_guard lock(stage_->mutex);
    if (const auto found = stage_->trainings.find(wanted); found != stage_->trainings.end()) return found->second;
  }
  std::string whole = text();
  if (const std::size_t at = whole.find("wanted="); !stage_->wanted.empty()) {
    stage_->kept_for.empty() ? whole.replace(at, 6, "kept_for") : whole.erase(at, 7 + stage_->wanted.size());
  }
  const Recipe made(whole.insert(whole.find(kind()) + kind().size(), " wanted=" + recipes::to_text(wanted)));
  const std::lock_guard lock(stage_->mutex);
  return stage_->trainings.emplace(wanted, made).first->second;
}

}  // namespace gemmsmith
