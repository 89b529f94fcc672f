#include "recipes/pass_plan.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "epilogue/lower.hpp"
#include "problem/operand_scales.hpp"
#include "problem/outputs.hpp"
#include "problem/ragged.hpp"

namespace gemmsmith::recipes {
namespace {

using epilogue::Expression;
using epilogue::make_value;
using epilogue::Operation;

/// What two broadcast to. If they do not, the checks of the pass say so.
Sizes broadcast_sizes(Sizes first, const Sizes& second) {
  if (first.size() < second.size()) first.insert(first.begin(), second.begin(), second.end() - std::ssize(first));
  for (int axis = -static_cast<int>(second.size()); axis < 0; ++axis) {
    if (first.end()[axis].value == 1) first.end()[axis] = second.end()[axis];
  }
  return first;
}

/// For sizes whose `blocks` have left no remainder.
Size exact_product(const Size& a, const Size& b) {
  Size product = a * b;
  product.extent.divisor = a.extent.divisor * b.extent.divisor;
  return product;
}

/// Equal for domains that are the same at any sizes, and not by chance.
std::string key_of(const PassPlan::Domain& domain) {
  std::string key = fmt::format("{:d}{:d}{:d}", domain.has_groups, domain.has_ragged_rows, domain.is_masked);
  for (const Size& size : domain.sizes) {
    if (size.value == 1) key += ";1";
    if (size.value == 1) continue;
    key += fmt::format(";/{}", size.extent.divisor);
    for (const Extent::Term& term : size.extent.terms) {
      key += fmt::format("+{}", term.factor);
      for (const Extent::Axis& axis : term.axes) key += fmt::format("*{}.{}", axis.leaf, axis.axis);
    }
  }
  return domain.is_product ? "" : key;
}

/// The names of the inputs that `outputs` read.
std::vector<Value> inputs_read_by(std::vector<Value> pending) {
  const std::vector<Value> outputs = pending;  // `seen` holds addresses, which must not be used again.
  std::set<const Expression*> seen;
  std::map<std::string, Value> inputs;
  while (!pending.empty()) {
    const Value value = pending.back();
    pending.pop_back();
    const Expression& expression = value.expression();
    if (!seen.insert(&expression).second) continue;
    if (expression.operation.kind == Operation::Kind::input) inputs.emplace(expression.operation.input_name, value);
    pending.insert(pending.end(), expression.operands.begin(), expression.operands.end());
  }
  std::vector<Value> list;
  list.reserve(inputs.size());
  for (const auto& [name, value] : inputs) list.push_back(value);
  return list;
}

/// A value of the epilogue, as an expression that one pass can compute.
struct Staged {
  /// A value of inputs and constants alone takes the positions of what it meets, or else the product's. One that
  /// follows a reduction has its own, as in NumPy, until it meets the product.
  enum class Positions : std::uint8_t { any, own, product };

  Value value;
  Positions positions = Positions::any;
  /// Without the axis of groups.
  Sizes sizes = {};
  bool is_per_group = false;
  bool has_ragged_rows = false;
  /// How many passes must have run before it.
  int level = 0;
};

class PassPlanner {
 public:
  PassPlanner(Builder& builder, const Roles& roles, const Sizes& widened)
      : builder_(builder), graph_(roles.epilogue.graph()), plan_{roles} {
    Roles bare = roles;
    bare.epilogue = Epilogue({}, {acc()}, graph_.name);
    bare.inputs.clear();
    const Arguments arguments = bare.call({}).arguments;
    const problem::Shapes shapes = problem::infer_shapes(bare.epilogue.graph(), arguments);
    acc_type_ = problem::acc_type(arguments, shapes);
    default_type_ = infer_outputs(bare.epilogue, arguments).front().dtype;
    has_own_types_ = arguments.a.values().dtype == DType::int8 && size_of(default_type_) == 4;
    plan_.has_rows = shapes.has_rows;
    plan_.has_columns = shapes.has_columns;
    product_sizes_ = bare.output_sizes(shapes, 0);
    widest_ = plan_.sizes = broadcast_sizes(product_sizes_, widened);
    first_level_ = shape_of(plan_.sizes) == shape_of(product_sizes_) ? 0 : 1;
    if (shapes.ragged) groups_ = (roles.offsets ? roles.offsets : roles.k_offsets).sizes[0] + -1;
    for (int i = 0; const Argument& input : roles.inputs) {
      if (const Input given = input.input(); given.is_per_group())
        problem::check_per_group(graph_.name, graph_.inputs[i], *given.tensor(), shapes);
      plan_.sources.push_back({graph_.inputs[i], i, -1, input.sizes, input.is_per_group});
      ++i;
    }
    open_[{0, ""}] = {{{.is_product = true}, true}};
  }

  PassPlan run() && {
    const epilogue::NodeList& list = graph_.written;
    std::vector<bool> is_operand(list.nodes.size());
    for (const epilogue::Node& node : list.nodes) {
      for (const int operand : node.operands) is_operand[operand] = true;
    }
    for (const epilogue::Node& node : list.nodes) {
      const bool is_stored = ends_pass(node.operation) && is_operand[values_.size()];
      values_.push_back(is_stored ? stored_result(node) : computed(node));
    }
    for (const int output : list.outputs) add_output(list.nodes[output], values_[output]);
    if (shape_of(widest_) != shape_of(plan_.sizes)) return PassPlanner(builder_, plan_.whole, widest_).run();
    finish();
    return std::move(plan_);
  }

 private:
  using Kind = Operation::Kind;
  using Positions = Staged::Positions;
  using Domain = PassPlan::Domain;
  /// The level, and the key of the domain.
  using Place = std::pair<int, std::string>;

  struct OpenPass {
    PassPlan::Pass pass;
    std::vector<Value> values = {};
  };
  /// What a value would be as an output of its pass.
  struct Described {
    Sizes sizes;
    DType exact_type;
    bool is_per_group;
    bool has_ragged_rows;
  };

  /// Whether it can be the last step of an output, but has to be stored for any other use.
  static bool ends_pass(const Operation& operation) {
    return operation.kind == Kind::join_heads || (operation.kind == Kind::reduce && !operation.reducer->gives_index);
  }

  /// For a node that `ends_pass`, this is what its pass writes.
  Staged computed(const epilogue::Node& node) {
    const Operation& operation = node.operation;
    switch (operation.kind) {
      case Kind::acc: return product();
      case Kind::row:
      case Kind::column: return {make_value(operation), Positions::product};
      case Kind::input: return read(plan_.sources[node.input], Positions::any, 0);
      case Kind::heads: return heads(values_[node.operands[0]], operation.parts);
      case Kind::join_heads: return with_own_positions(values_[node.operands[0]]);
      case Kind::reduce:
        if (operation.reducer->gives_index) return index_of_greatest(values_[node.operands[0]], operation);
        break;
      default: break;
    }
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const int operand : node.operands) operands.push_back(values_[operand].value);
    Staged result{make_value(operation, operands)};
    for (const int operand : epilogue::elementwise_operands(node)) meet(result, values_[operand]);
    const bool changes_width = operation.kind == Kind::split || operation.kind == Kind::join;
    if (changes_width && !result.sizes.empty()) {
      Size& last = result.sizes.back();
      last = operation.kind == Kind::split ? last.blocks(operation.parts) : exact_product(last, 2);
    }
    return result;
  }

  void meet(Staged& result, const Staged& other) const {
    Sizes theirs = other.sizes;
    // Under ragged K, a plain tensor's third axis is the groups.
    if (plan_.whole.k_offsets && result.is_per_group != other.is_per_group) {
      Sizes& plain = result.is_per_group ? theirs : result.sizes;
      if (plain.size() == 3) plain.erase(plain.begin());
    }
    const bool leads = other.positions > result.positions;
    result.sizes = leads ? broadcast_sizes(theirs, result.sizes) : broadcast_sizes(result.sizes, theirs);
    result.positions = std::max(result.positions, other.positions);
    result.is_per_group = result.is_per_group || other.is_per_group;
    result.has_ragged_rows = result.has_ragged_rows || other.has_ragged_rows;
    result.level = std::max(result.level, other.level);
  }

  Staged product() {
    const Staged sums{acc(), Positions::product, product_sizes_};
    kept_as_computed_.emplace(&sums.value.expression(), sums);
    return sums;
  }

  Staged read(const PassPlan::Source& source, Positions positions, int level) const {
    Staged result{input(source.name), positions, source.sizes, source.is_per_group, false, level};
    if (source.is_per_group) result.sizes.erase(result.sizes.begin());
    result.has_ragged_rows = plan_.whole.offsets && source.input >= 0 && result.sizes.size() >= 2 &&
                             result.sizes[0].value != 1 && result.sizes[0].value == product_sizes_[0].value;
    return result;
  }

  static Staged with_own_positions(Staged value) {
    value.positions = std::max(value.positions, Positions::own);
    return value;
  }

  Domain domain_of(const Staged& value) const {
    if (value.positions != Positions::own) return {.is_product = true};
    Domain domain{false, value.sizes, value.is_per_group && !value.has_ragged_rows, value.has_ragged_rows};
    if (domain.has_groups) domain.sizes.insert(domain.sizes.begin(), groups_);
    if (domain.has_ragged_rows && live_rows_.contains(value.sizes.size())) {
      if (value.is_per_group)
        fail("{}: heads of ragged rows meet a value that is per_group. Apply that before heads or after join_heads.",
             graph_.name);
      domain.is_masked = true;
    }
    if (domain.has_ragged_rows &&
        ((value.sizes.size() > 2 && !domain.is_masked) || value.sizes[0].value != product_sizes_[0].value)) {
      fail("{}: a value of {} follows a reduction, but with 'offsets' it must be (M) or (M, columns). Use keepdims.",
           graph_.name, to_string(shape_of(value.sizes)));
    }
    domain.has_ragged_rows = domain.has_ragged_rows && !domain.is_masked;
    return domain;
  }

  Place place_of(const Staged& value) {
    const Domain domain = domain_of(value);
    if (domain.is_masked) return {std::max(value.level, live_rows_.at(domain.sizes.size()).level), key_of(domain)};
    if (!domain.is_product) return {std::max(value.level, 1), key_of(domain)};
    if (const int matrix = (plan_.has_rows ? 1 : 0) + (plan_.has_columns ? 1 : 0);
        !plan_.whole.offsets && !plan_.whole.k_offsets && std::ssize(value.sizes) > matrix) {
      Sizes batch = value.sizes;
      std::fill(batch.end() - matrix, batch.end(), Size(1));
      widest_ = broadcast_sizes(widest_, batch);
    }
    return {std::max(value.level, first_level_), ""};
  }

  void write(const Place& place, const Domain& domain, const Value& value, PassPlan::Target target) {
    OpenPass& open = open_.try_emplace(place, OpenPass{{domain}}).first->second;
    open.pass.targets.push_back(target);
    open.values.push_back(as_written_in(domain, value));
  }

  static bool is_ragged_vector(const Domain& domain) { return domain.has_ragged_rows && domain.sizes.size() == 1; }

  /// Every input is masked, so that no gradient comes from an unused row, and so is every term of a reduction.
  static Value masked(const Value& value, const Value& is_live, std::map<const Expression*, Value>& rebuilt) {
    const Expression& expression = value.expression();
    const Operation& operation = expression.operation;
    if (const auto found = rebuilt.find(&expression); found != rebuilt.end()) return found->second;
    std::vector<Value> operands = expression.operands;
    const std::size_t count = epilogue::elementwise_operands({operation, std::vector<int>(operands.size())}).size();
    for (std::size_t i = 0; i < count; ++i) operands[i] = masked(operands[i], is_live, rebuilt);
    if (operation.kind == Kind::reduce) operands[0] = where(is_live, operands[0], operation.reducer->start);
    const Value result = operation.kind == Kind::input ? where(is_live, value, false) : make_value(operation, operands);
    return rebuilt.emplace(&expression, result).first->second;
  }

  /// A vector of ragged rows is one column to its pass.
  Value as_written_in(const Domain& domain, const Value& value) const {
    if (std::map<const Expression*, Value> rebuilt; domain.is_masked)
      return masked(value, live_rows_.at(domain.sizes.size()).value == 1, rebuilt);
    Operation operation = value.expression().operation;
    if (!is_ragged_vector(domain) || operation.kind != Kind::reduce) return value;
    if (operation.axes.size() > 1 || (!operation.axes.empty() && operation.axes[0] != 0 && operation.axes[0] != -1))
      fail("{}: a reduction's 'axis' has {}, but its value has one axis.", graph_.name, operation.axes.back());
    operation.axes = {0, 1};
    operation.keepdims = false;
    return make_value(operation, value.expression().operands);
  }

  Epilogue epilogue_of(const std::vector<Value>& outputs) const {
    const std::vector<Value> inputs = inputs_read_by(outputs);
    if (inputs.size() > epilogue::max_inputs || outputs.size() > epilogue::max_outputs) {
      fail(
          "{}: one pass of the epilogue would read {} tensors and write {}, counting those that later passes need, "
          "but the limits are {} and {}. Split it in two.",
          graph_.name, inputs.size(), outputs.size(), epilogue::max_inputs, epilogue::max_outputs);
    }
    return {inputs, outputs, graph_.name};
  }

  Described describe(const Staged& value) const {
    const Domain domain = domain_of(value);
    const Roles roles = plan_.roles_of(builder_, {domain, false, epilogue_of({as_written_in(domain, value.value)})});
    const Arguments arguments = roles.call({}).arguments;
    const epilogue::Graph& graph = roles.epilogue.graph();
    const problem::Shapes shapes = problem::infer_shapes(graph, arguments);
    const Operation& last = value.value.expression().operation;
    const bool reduces = last.kind == Kind::reduce;
    Described result{
        roles.output_sizes(shapes, 0),
        reduces ? DType::float32 : epilogue::output_types(graph, acc_type_, problem::input_types(arguments)).front(),
        (shapes.ragged || domain.has_groups) && !shapes.reduces(0, 0),
        roles.offsets ? !shapes.reduces(0, 1) : domain.is_masked && !shapes.reduces(0, 0)};
    if (is_ragged_vector(domain) && !reduces) result.sizes.pop_back();
    if (is_ragged_vector(domain) && last.keepdims) result.sizes.emplace_back(1);
    return result;
  }

  Staged add_source(PassPlan::Source source, int level) {
    const auto is_taken = [&] { return std::ranges::count(plan_.sources, source.name, &PassPlan::Source::name) != 0; };
    while (is_taken()) source.name += '_';
    return read(plan_.sources.emplace_back(std::move(source)), Positions::own, level);
  }

  /// Has the value's pass store it, and gives what later passes read.
  Staged store(const Staged& value, std::string_view name) {
    const Expression* key = &value.value.expression();
    if (const auto found = stored_.find(key); found != stored_.end()) return found->second.second;
    const bool is_bare = key->operation.kind == Kind::acc;
    const Place place = is_bare ? Place{0, ""} : place_of(value);
    Described described = describe(value);
    if (is_bare) described.sizes = product_sizes_;
    const int index = static_cast<int>(plan_.stored.size());
    plan_.stored.push_back(
        {described.exact_type, described.sizes, builder_.empty(described.exact_type, shape_of(described.sizes))});
    write(place, domain_of(value), value.value, {.stored = index});
    Staged result = add_source({fmt::format("{}_{}", name, index), -1, index, described.sizes, described.is_per_group},
                               place.first + 1);
    result.has_ragged_rows = described.has_ragged_rows;
    stored_.emplace(key, std::pair(value.value, result));
    return result;
  }

  /// With the batch axes that inputs add, which the bare product lacks.
  Staged store_whole(Staged value, std::string_view name) {
    if (first_level_ > 0 && value.value.expression().operation.kind == Kind::acc) value.value = value.value * 1;
    return store(value, name);
  }

  Staged stored_result(const epilogue::Node& node) {
    const Staged &operand = values_[node.operands[0]], whole = computed(node);
    if (node.operation.kind == Kind::join_heads) {
      const Staged apart = store_whole(whole, "heads");
      if (apart.has_ragged_rows && apart.sizes.size() == 2)
        fail("{}: join_heads got a matrix, but with 'offsets' its rows cannot be joined.", graph_.name);
      return viewed(apart, joined_heads(source_of(apart)->sizes, apart.sizes.size()), "joined");
    }
    // Computed again, a value might round otherwise, and then no longer equal its maximum.
    if (node.operation.reducer->share == epilogue::Reducer::Share::ties &&
        !operand.value.expression().operands.empty() && operand.positions == Positions::product) {
      const Described described = describe(operand);
      if (described.exact_type == DType::float32 && !described.sizes.empty() && described.sizes.back().value != 1)
        kept_as_computed_.emplace(&operand.value.expression(), operand);
    }
    return store(whole, node.operation.reducer->name);
  }

  const PassPlan::Source* source_of(const Staged& value) const {
    const std::string& name = value.value.expression().operation.input_name;
    const auto found = std::ranges::find(plan_.sources, name, &PassPlan::Source::name);
    return found == plan_.sources.end() ? nullptr : &*found;
  }

  Staged viewed(const Staged& value, const Sizes& sizes, std::string_view name) {
    PassPlan::Source source = *source_of(value);
    source.name = fmt::format("{}_{}", name, plan_.sources.size());
    source.sizes = sizes;
    Staged result = add_source(source, value.level);
    result.has_ragged_rows = value.has_ragged_rows;
    return result;
  }

  void find_live_rows(std::size_t rank) {
    if (live_rows_.contains(rank)) return;
    Sizes sizes(rank, 1);
    sizes[0] = product_sizes_[0];
    const Staged ones{.value = 1, .positions = Positions::own, .sizes = {sizes[0], 1}, .has_ragged_rows = true};
    live_rows_.emplace(rank, viewed(store(ones, "live"), sizes, "live"));
  }

  Staged heads(const Staged& value, int size) {
    const Staged whole = source_of(value) != nullptr ? value : store_whole(with_own_positions(value), "columns");
    Sizes sizes = source_of(whole)->sizes;
    if (whole.sizes.empty() || sizes.back().value % size != 0) {
      fail("{}: a value of {} cannot be divided into heads of {} columns. Make its last axis a multiple of that.",
           graph_.name, to_string(shape_of(whole.sizes)), size);
    }
    if (std::ssize(sizes) == Dims::max_rank)
      fail("{}: heads adds an axis, but a tensor may have only {}.", graph_.name, Dims::max_rank);
    sizes.back() = sizes.back().blocks(size);
    sizes.emplace_back(size);
    if (whole.has_ragged_rows) {
      if (whole.sizes.size() < 2) fail("{}: heads got a vector of ragged rows, which it cannot divide.", graph_.name);
      find_live_rows(whole.sizes.size() + 1);
    }
    return viewed(whole, sizes, "heads");
  }

  Sizes joined_heads(Sizes sizes, std::size_t rank) const {
    if (rank < 2) fail("{}: join_heads got a value of {} axes, but it joins the last two.", graph_.name, rank);
    sizes.end()[-2] = exact_product(sizes.end()[-2], sizes.back());
    sizes.pop_back();
    return sizes;
  }

  /// The maximum, and then the lowest index that has it, as the greatest of the negated ones.
  Staged index_of_greatest(const Staged& value, const Operation& operation) {
    const Staged terms = store_whole(value, "terms");
    const Sizes sizes = source_of(terms)->sizes;
    const int rank = static_cast<int>(sizes.size()), named = operation.axes.size() == 1 ? operation.axes[0] : rank;
    const int axis = named < 0 ? named : named - rank;
    if (axis >= 0 || axis < -std::min(rank, 2))
      fail("{}: the 'axis' of argmax must be one of the last two of its value, which has {}.", graph_.name, rank);
    if (const std::int64_t length = sizes.end()[axis].value; length == 0 || length > 1 << 24)
      fail("{}: argmax is over {} values, but there must be from 1 to 2^24.", graph_.name, length);
    const auto greatest = [&](Staged of, const Value& term, bool keepdims) {
      of.value = amax(term, {.axis = {axis}, .keepdims = keepdims});
      return store(of, "amax");
    };
    const Staged top = greatest(value, value.value, true);
    Staged search = terms;
    meet(search, top);
    const Value index = axis == -2 || is_ragged_vector(domain_of(search)) ? row() : column();
    // NOLINTNEXTLINE(misc-redundant-expression): it finds a NaN.
    const Value is_top = (terms.value == top.value) | (terms.value != terms.value);
    Staged first = greatest(search, where(is_top, -index, epilogue::lowest), operation.keepdims);
    first.value = cast(where(first.value == epilogue::lowest, 0.0, -first.value), DType::int32);
    return first;
  }

  void add_output(const epilogue::Node& node, Staged value) {
    const bool joins = node.operation.kind == Kind::join_heads && !plan_.whole.offsets;
    if (ends_pass(node.operation)) value = computed(node);
    // Unused ragged rows are left alone, so only a pass with offsets may write an output that has them.
    if (node.operation.kind == Kind::join_heads && !joins) {
      value = stored_result(node);
    } else if (domain_of(value).is_masked) {
      if (node.operation.kind == Kind::reduce) value = store(value, "reduced");
      if (domain_of(value).is_masked)
        fail("{}: an output has heads, but with 'offsets' it must be a matrix or a vector. Use join_heads.",
             graph_.name);
    }
    Staged real = value;
    if (node.operation.kind == Kind::quantize) real.value = value.value.expression().operands.front();
    if (node.operation.kind == Kind::quantize && is_ragged_vector(domain_of(value)))
      fail("{}: quantize got a vector of ragged rows, but needs a matrix. Use keepdims.", graph_.name);
    Described described = describe(real);
    if (joins)
      described.sizes = joined_heads(described.sizes, described.sizes.size() - (described.is_per_group ? 1 : 0));
    const Operation& last = value.value.expression().operation;
    DType dtype = has_own_types_ ? described.exact_type : default_type_;
    if (last.kind == Kind::cast || last.kind == Kind::reduce) dtype = last.dtype;
    if (last.kind != Kind::cast && value.positions == Positions::own && is_statistic(node))
      dtype = described.exact_type;
    place_of(value);
    plan_.outputs.push_back({dtype, described.sizes});
    results_.push_back(value);
  }

  /// Whether a value comes from reductions and inputs alone. It then keeps its 32 bits, as a reduction does.
  bool is_statistic(const epilogue::Node& output) const {
    const std::vector<epilogue::Node>& nodes = graph_.written.nodes;
    std::vector<bool> has_heads;
    has_heads.reserve(nodes.size());
    for (const epilogue::Node& node : nodes) {
      const Kind kind = node.operation.kind;
      has_heads.push_back(
          kind == Kind::heads || kind == Kind::join_heads ||
          (kind != Kind::reduce && std::ranges::any_of(node.operands, [&](int i) { return has_heads[i]; })));
    }
    return !has_heads[&output - nodes.data()];
  }

  /// `value` as a pass of that level computes it: with what earlier ones have stored.
  Value read_back(const Value& value, int level, std::map<const Expression*, Value>& rebuilt) {
    const Expression& expression = value.expression();
    if (const auto found = rebuilt.find(&expression); found != rebuilt.end()) return found->second;
    if (const auto kept = kept_as_computed_.find(&expression); kept != kept_as_computed_.end()) {
      const bool is_bare = expression.operation.kind == Kind::acc;
      if (level > (is_bare ? 0 : place_of(kept->second).first)) return store(kept->second, "product").value;
    }
    std::vector<Value> operands;
    operands.reserve(expression.operands.size());
    for (const Value& operand : expression.operands) operands.push_back(read_back(operand, level, rebuilt));
    return rebuilt.emplace(&expression, make_value(expression.operation, operands)).first->second;
  }

  void finish() {
    for (const Staged& result : results_) open_.try_emplace(place_of(result), OpenPass{{domain_of(result)}});
    for (int output = 0; const Staged& result : results_) {
      // A matrix is written as late as can be, so that it may overwrite an input that the passes read.
      Place place = place_of(result);
      for (const auto& [other, open] : open_) {
        if (other.second == place.second && result.value.expression().operation.kind != Kind::reduce) place = other;
      }
      write(place, domain_of(result), result.value, {.output = output++});
    }
    // From the last, since each may ask an earlier one to store more.
    for (auto next = open_.end(); next != open_.begin();) {
      auto& [place, open] = *--next;
      if (open.values.empty()) continue;
      std::map<const Expression*, Value> rebuilt;
      std::vector<Value> values = open.values;
      for (Value& value : values) value = read_back(value, place.first, rebuilt);
      open.pass.epilogue = epilogue_of(values);
      plan_.passes.insert(plan_.passes.begin(), open.pass);
    }
  }

  Builder& builder_;
  const epilogue::Graph& graph_;
  PassPlan plan_;
  epilogue::Type acc_type_;
  DType default_type_;
  /// Whether outputs have the types of their values, as those of plain int8 operands do.
  bool has_own_types_;
  Sizes product_sizes_, widest_;
  Size groups_ = 1;
  /// It is 1 if inputs add batch axes. The first pass then only stores the product.
  int first_level_;
  /// By node, and by output.
  std::vector<Staged> values_, results_;
  std::map<Place, OpenPass> open_;
  /// By the rank of the values that they mask: 1 for each ragged row that is used.
  std::map<std::size_t, Staged> live_rows_;
  /// The expression itself, which keeps its address in use, and what reads it back.
  std::map<const Expression*, std::pair<Value, Staged>> stored_;
  /// The values that later passes read back, and do not compute again.
  std::map<const Expression*, Staged> kept_as_computed_;
};

}  // namespace

Roles PassPlan::roles_of(const Builder& builder, const Pass& pass) const {
  const Domain& domain = pass.domain;
  const bool is_column = domain.has_ragged_rows && domain.sizes.size() == 1;
  Roles roles{pass.epilogue, whole.a, whole.b, {}, whole.offsets, whole.k_offsets, whole.gather};
  for (int i = 0; const std::string& name : pass.epilogue.inputs()) {
    const Source& source = *std::ranges::find(sources, name, &Source::name);
    Argument& argument = roles.inputs.emplace_back(source.input >= 0 ? whole.inputs[source.input] : Argument{});
    if (source.stored >= 0) {
      argument.value = stored[source.stored].tensor;
      argument.gradients = {stored[source.stored].gradient};
    }
    const bool is_elementwise = pass.epilogue.reads_elementwise(i++);
    if (!argument.value || !is_elementwise) continue;
    argument.sizes = source.sizes;
    argument.is_per_group = source.is_per_group && !domain.has_groups;
    if (source.is_per_group && domain.has_groups && argument.sizes.size() < domain.sizes.size())
      argument.sizes.insert(argument.sizes.begin() + 1, domain.sizes.size() - argument.sizes.size(), 1);
    if (is_column && !source.is_per_group && argument.sizes.size() == 1) argument.sizes.emplace_back(1);
    const auto view = [&](const TensorView& tensor) { return reshaped(tensor, shape_of(argument.sizes)).value(); };
    argument.value = view(argument.value->values());
    if (std::optional<TensorView>& gradient = argument.gradients.front()) gradient = view(*gradient);
  }
  if (pass.multiplies) return roles;

  const auto nothing = [&](const Sizes& own) {
    return Argument{.value = TensorView(nullptr, DType::bfloat16, shape_of(own), builder.device), .sizes = own};
  };
  Sizes all = domain.is_product ? sizes : domain.sizes;
  if (is_column) all.emplace_back(1);
  const bool with_rows = domain.is_product ? has_rows : all.size() > 1;
  const bool with_columns = domain.is_product ? has_columns : !all.empty();
  Sizes left = all, right = {0};
  if (with_columns) right.push_back(all.back()), left.pop_back();
  if (!with_rows) right.insert(right.begin(), left.begin(), left.end()), left.clear();
  left.emplace_back(0);
  roles.gather = {};
  if (!domain.is_product) roles.k_offsets = {};
  if (!domain.is_product && !domain.has_ragged_rows) roles.offsets = {};
  if (roles.offsets) right.insert(right.begin(), roles.offsets.sizes[0] + -1);
  if (roles.k_offsets) {
    left.erase(left.begin());
    roles.k_offsets.value = builder.alone({}, {1, 1}, {.k_offsets = roles.k_offsets.tensor()}).k_offsets.value();
  }
  roles.a = nothing(left);
  roles.b = nothing(right);
  return roles;
}

PassPlan plan_passes(Builder& builder, const Roles& roles) { return PassPlanner(builder, roles, {}).run(); }

}  // namespace gemmsmith::recipes
