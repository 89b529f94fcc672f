#include "gradient/operands.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "ops/call_checks.hpp"
#include "work/runs.hpp"

namespace gemmsmith::gradient {
namespace {

using work::Builder;
using work::transposed;

/// A batch of matrices with its rows as the first axis, or with `back` the other way round.
TensorView rows_first(const TensorView& tensor, bool back = false) {
  std::vector<int> order(tensor.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin(), back ? order.begin() + 1 : order.end() - 2, order.end() - 1);
  return permuted(tensor, order);
}

/// A first axis of rows, and one of all the rest.
Dims by_row(const Dims& shape) { return {shape[0], element_count(Dims(std::span(shape.begin() + 1, shape.end())))}; }

/// Memory like `like` but with `count` rows, in which each row of all the matrices lies together.
TensorView with_rows(Builder& builder, DType dtype, const TensorView& like, std::int64_t count) {
  Dims shape = rows_first(like).shape;
  shape[0] = count;
  return rows_first(builder.empty(dtype, shape), /*back=*/true);
}

class OperandGradients {
 public:
  OperandGradients(Builder& builder, const Arguments& call, const Narrowed& dz)
      : builder_(builder), call_(call), dz_(dz.values), scale_(dz.scale) {}

  void of_a(const Operand& b, const TensorView& target) {
    if (call_.k_offsets) return at_sources(whole(b), dz_.transposed(), target.transposed(), call_.k_offsets);
    at_sources(dz_, transposed(b), target, call_.offsets);
  }

  void of_b(Operand a, const Operand& b, const Tensors& targets) {
    if (call_.gather && !call_.offsets && !call_.k_offsets) a = gathered(a.values(), *call_.gather);
    const int joint = work::joint_of(b);
    std::optional<TensorView> both;
    if (call_.k_offsets) {
      both = targets.size() == 1 ? targets[0] : builder_.empty(dz_.dtype, work::shape_of(b));
      multiply(builder_, transposed(a), dz_, scale_, both.value(),
               {.offsets = call_.k_offsets, .gather = call_.gather});
      if (targets.size() == 1) return;
    }
    std::int64_t start = 0;
    for (std::size_t i = 0; const Operand& part : work::parts_of(b)) {
      const std::int64_t first = std::exchange(start, start + part.shape()[joint]), count = start - first;
      const std::optional<TensorView>& target = targets[i++];
      if (!target) continue;
      const Operand left = joint == -2 ? columns_of(a, first, count) : a;
      const TensorView right = joint == -1 ? sliced(dz_, -1, first, count) : dz_;
      if (both) {
        builder_.contribute(*target, sliced(*both, joint, first, count));
      } else if (call_.offsets) {
        multiply(builder_, transposed(left), right, scale_, *target,
                 {.k_offsets = call_.offsets, .gather = call_.gather});
      } else {
        summed_product(left.values(), right, *target);
      }
    }
  }

 private:
  static Operand columns_of(const Operand& a, std::int64_t first, std::int64_t count) {
    if (work::is_plain(a)) return sliced(a.values(), -1, first, count);
    fail("'a' has scales for each group, which gives a concat along K no gradient. Join its parts beforehand.");
  }

  /// `b` as one tensor, which a first operand has to be.
  Operand whole(const Operand& b) {
    if (b.continuation() == nullptr) return widened(builder_, b, dz_.dtype);
    const int joint = work::joint_of(b);
    std::optional<TensorView> result;
    std::int64_t start = 0;
    for (const Operand& given : work::parts_of(b)) {
      const Operand part = widened(builder_, given, dz_.dtype);
      if (!work::is_plain(part))
        fail(
            "'b' is a concat with scales for each group of 'k_offsets', which gives 'a' no gradient. Join the parts "
            "beforehand.");
      if (!result) result = builder_.empty(part.values().dtype, work::shape_of(b));
      builder_.map("part", {part.values()}, sliced(*result, joint, start, part.shape()[joint]));
      start += part.shape()[joint];
    }
    return result.value();
  }

  TensorView gathered(const TensorView& a, const TensorView& indices) {
    const TensorView rows = with_rows(builder_, a.dtype, a, indices.shape[0]);
    builder_.combine(as_matrix(a), with_axis(indices, -1), {}, as_matrix(rows));
    return rows;
  }

  TensorView as_matrix(const TensorView& tensor) {
    return builder_.reshape(rows_first(tensor), by_row(rows_first(tensor).shape));
  }

  /// `left · right`, with each row added to the one of `target` that it was gathered from.
  void at_sources(const Operand& left, const Operand& right, const TensorView& target,
                  const std::optional<TensorView>& offsets) {
    const TensorView rows = call_.gather ? with_rows(builder_, DType::float32, target, left.shape()[-2]) : target;
    const bool is_shared =
        !offsets && element_count(rows.shape) != element_count(ops::with_last(dz_.shape, rows.shape[-1]));
    // Folding the batch into K would copy two weights, or one with scales.
    if (is_shared && work::is_plain(right)) {
      summed_product(dz_.transposed(), right.values(), rows);
    } else {
      multiply(builder_, left, right, scale_, rows, {offsets});
    }
    if (!call_.gather) return;
    const TensorView sums = rows_first(target);
    builder_.scatter(as_matrix(rows), with_axis(*call_.gather, -1), {},
                     builder_.place_for(sums, by_row(sums.shape), true));
  }

  /// `leftᵀ · right`, summed over the batch axes along which `target` broadcasts, as one product. Those axes become
  /// part of the rows, which takes no copy if they lead and the tensors are dense.
  void summed_product(const TensorView& left, const TensorView& right, const TensorView& target) {
    const int rank = std::max(left.shape.size(), right.shape.size());
    const Dims wanted = with_rank(target, rank).shape;
    const Dims batch = broadcast(ops::with_last(left.shape, 1), ops::with_last(right.shape, 1));
    std::vector<int> order(rank);
    std::iota(order.begin(), order.end(), 0);
    const auto folded =
        std::stable_partition(order.begin(), order.end() - 2, [&](int axis) { return wanted[axis] != 1; });
    const auto fold = [&](const TensorView& tensor) {
      Dims whole = with_rank(tensor, rank).shape, shape;
      std::for_each(order.begin(), folded, [&](int axis) { shape.push_back(whole[axis]); });
      shape.push_back(1);
      std::for_each(folded, order.end() - 1, [&](int axis) { shape[-1] *= whole[axis] = batch[axis]; });
      shape.push_back(whole[-1]);
      return builder_.reshape(permuted(expanded(tensor, whole), order), shape);
    };
    multiply(builder_, fold(left).transposed(), fold(right), scale_, target);
  }

  Builder& builder_;
  const Arguments& call_;
  TensorView dz_;
  std::optional<TensorView> scale_;
};

/// A vector as a matrix of one column.
Operand as_column(const Operand& vector) {
  if (vector.quantized() == nullptr) return with_axis(vector.values(), -1);
  Quantized row = *vector.quantized();
  row.values = with_axis(row.values, 0);
  return row.transposed();
}

/// For an `a` of one part.
void of_whole(Builder& builder, const Arguments& call, const Narrowed& dz, const std::optional<TensorView>& da,
              Tensors db) {
  const bool has_rows = call.a.shape().size() > 1, has_columns = call.b.shape().size() > 1;
  const Operand b = has_columns ? builder.dense(call.b) : as_column(call.b);
  OperandGradients gradients(builder, call, dz);
  if (da) gradients.of_a(b, has_rows ? *da : with_axis(*da, -2));
  if (!has_any(db)) return;
  const Operand a = widened(builder, builder.dense(call.a), dz.values.dtype);
  if (!has_columns) db = {with_axis(db[0].value(), -1)};
  gradients.of_b(has_rows ? a : with_axis(a.values(), -2), b, db);
}

/// Whether each part of `a` meets a range of rows of dense parts of `b`, and of no more than one along K.
bool has_rows_for_each_part(const Arguments& call) {
  if (call.k_offsets || work::kind_of(call.b) != "dense" || call.b.shape().size() < 2) return false;
  const auto depth_of_a = [](const Operand& part) { return part.shape()[-1]; };
  const auto depth_of_b = [](const Operand& part) { return part.shape()[-2]; };
  return work::joint_of(call.b) == -1 ||
         std::ranges::equal(work::parts_of(call.a), work::parts_of(call.b), {}, depth_of_a, depth_of_b);
}

/// Each part of `a` as a product of its own.
void of_each_part(Builder& builder, const Arguments& call, const Narrowed& dz, const Tensors& da, const Tensors& db) {
  const std::vector<Operand> parts = work::parts_of(call.a);
  std::vector<bool> was_written;
  for (const std::optional<TensorView>& target : db) was_written.push_back(target && builder.root(*target).is_written);
  Arguments own = call;
  std::int64_t start = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    own.a = parts[i];
    const std::int64_t count = own.a.shape()[-1], first = std::exchange(start, start + count);
    Tensors targets;
    if (work::joint_of(call.b) == -2) {
      own.b = work::parts_of(call.b)[i];
      targets = {db[i]};
    } else {
      own.b = work::range_of(call.b, -2, first, count);
      for (std::size_t j = 0; j < db.size(); ++j) {
        const std::optional<TensorView>& target = db[j];
        if (target) builder.root(*target).is_written = was_written[j];  // Only other rows have been written since.
        targets.push_back(target ? std::optional(sliced(*target, -2, first, count)) : std::nullopt);
      }
    }
    of_whole(builder, own, dz, da[i], targets);
  }
}

}  // namespace

void of_operands(Builder& builder, const Arguments& call, const Narrowed& dz, const Tensors& da, const Tensors& db) {
  if (call.a.continuation() == nullptr) return of_whole(builder, call, dz, da.front(), db);
  if (has_rows_for_each_part(call)) return of_each_part(builder, call, dz, da, db);
  Arguments joined = call;
  joined.a = work::joined_copy(builder, call.a);
  const TensorView whole = builder.empty(DType::float32, joined.a.shape());
  of_whole(builder, joined, dz, has_any(da) ? std::optional(whole) : std::nullopt, db);
  std::int64_t start = 0;
  for (std::size_t i = 0; const Operand& part : work::parts_of(call.a)) {
    const std::int64_t count = part.shape()[-1], first = std::exchange(start, start + count);
    if (const std::optional<TensorView>& target = da[i++]) builder.contribute(*target, sliced(whole, -1, first, count));
  }
}

}  // namespace gemmsmith::gradient
