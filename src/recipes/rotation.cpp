#include "recipes/rotation.hpp"

#include "core/fail.hpp"

namespace gemmsmith::recipes {
namespace {

/// What multiplies the left and the right half of a head.
std::pair<Value, Value> table_halves(Pass& pass, std::string_view name, const TensorView& table, bool is_half) {
  const Value whole = pass.take(name, table);
  return is_half ? std::pair(whole, whole) : halves(whole);
}

class RopeTables final : public Rule {
 public:
  explicit RopeTables(Fields& fields) : has_half_tables_(flag_in(fields, "half_tables")) {
    parameters = {{"positions"}, {"frequencies"}, {"scale"}};
    has_backward = false;
  }

  void forward(Call& call) const override {
    const Argument &positions = call.arguments[0], &frequencies = call.arguments[1], &scale = call.arguments[2];
    check_floats(frequencies);
    if (frequencies.sizes.size() != 1)
      fail("'frequencies' is {}, but must be a vector.", to_string(frequencies.tensor().shape));
    Sizes sizes = positions.sizes;
    sizes.push_back(frequencies.sizes[0] * (has_half_tables_ ? 1 : 2));
    const Dims shape = shape_of(sizes), rows = as_rows(shape);
    Pass pass;
    const Value angle = pass.take("position", call.builder.reshape(positions.tensor(), {rows[0], 1})) *
                        pass.take("frequency", frequencies.tensor());
    const Value factor = scale ? pass.take("scale", scale.input()) : Value(1.0);
    for (const char* name : {"cos", "sin"}) {
      const TensorView out = call.result(fmt::format("'{}'", name), DType::float32, sizes, {}, true);
      const std::optional<TensorView> view = out.shape == shape ? reshaped(out, rows) : std::nullopt;
      if (!view) fail("'{}' is {}, but must be a dense tensor of {}.", name, to_string(out.shape), to_string(shape));
      const Value half = gemmsmith::call(name, {angle}) * factor;
      pass.store(has_half_tables_ ? half : join_halves(half, half), *view);
    }
    pass.map(call.builder, {rows[0], frequencies.sizes[0].value});
  }

 private:
  bool has_half_tables_;
};

}  // namespace

RulePointer rope_tables_rule(Fields& fields) { return std::make_unique<RopeTables>(fields); }

Value Rotation::apply(Pass& pass, const Value& x) const {
  const auto [left, right] = halves(x);
  const auto [left_cos, right_cos] = table_halves(pass, "cosine", cos, has_half_tables);
  const auto [left_sin, right_sin] = table_halves(pass, "sine", sin, has_half_tables);
  return join_halves(left * left_cos - right * left_sin, right * right_cos + left * right_sin);
}

Value Rotation::apply_back(Pass& pass, const Value& dy) const {
  const auto [left, right] = halves(dy);
  const auto [left_cos, right_cos] = table_halves(pass, "cosine", cos, has_half_tables);
  const auto [left_sin, right_sin] = table_halves(pass, "sine", sin, has_half_tables);
  return join_halves(left * left_cos + right * right_sin, right * right_cos - left * left_sin);
}

}  // namespace gemmsmith::recipes
