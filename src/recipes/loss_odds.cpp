// The gradient of a head's logits, straight from the epilogue of their product.
//
// A probability needs the whole row, but *odds*, exp(score − reference), need only some reference near the row's
// greatest score: bfloat16 has the range for the rest. The factor from odds to probabilities is one for each token,
// which the two products that follow can apply. That leaves only the target's element, which is put in afterwards.
//
// The reference follows the target's own score. Where that proves too low, one more product finds the greatest score,
// and the first runs again. Nothing waits to find that out: those two are ragged, and as a rule have no rows.

#include <cmath>
#include <numbers>

#include "core/views.hpp"
#include "recipes/loss.hpp"

namespace gemmsmith::recipes {
namespace {

/// A reference lies this far above a score, so that a token's odds add up to between 10^-12 and `greatest_odds`. They
/// and their factor then leave 26 decimal orders of bfloat16's range, either way, to what they multiply.
constexpr double headroom = 27.5, greatest_odds = 1e12;

/// A power of 2 takes half the instructions of `exp`, which matters to a product of short K. It is 3e-6 off at most.
Value odds_of(const Value& score, const Value& reference) {
  return pow(2.0, (score - reference) * std::numbers::log2e);
}

/// What each token has one of is a matrix of one column.
class Odds {
 public:
  Odds(Builder& builder, const OddsChunk& chunk)
      : builder_(builder),
        chunk_(chunk),
        odds_(builder.padded(chunk.x.dtype, chunk.x.shape[0], chunk.weight.shape[0])),
        references_(per_token()),
        others_(per_token()) {}

  LogitGradient find() {
    score_targets();
    multiply({});
    const TensorView offsets = rows_out_of_range();
    raise_references(offsets);
    multiply(offsets);
    return {odds_, finish()};
  }

 private:
  TensorView per_token() const { return builder_.empty(DType::float32, chunk_.labels.shape); }
  LossJob over_tokens() const { return {{.arguments = builder_.alone({}, chunk_.labels.shape, {})}}; }

  void score_targets() {
    const TensorView rows = builder_.empty(chunk_.x.dtype, chunk_.x.shape), logits = per_token();
    builder_.combine(chunk_.weight, chunk_.labels, {}, rows);
    builder_.map(Epilogue::parse("sum(x * weight, axis=-1, keepdims=True)", builder_.name), {chunk_.x, rows}, {logits},
                 rows.shape);
    LossJob job = over_tokens();
    const Value score = chunk_.cap.of(job.take("logit", logits));
    job.store(score, chunk_.expected);
    // A token with no class has odds of 0.
    job.store(where(job.take("label", chunk_.labels) >= 0, score + headroom, INFINITY), references_);
    job.run(builder_);
  }

  /// Runs `job` on the logits of all rows, or of those within the `offsets`.
  void run_on_logits(LossJob& job, const std::optional<TensorView>& offsets) {
    job.arguments.a = chunk_.x;
    job.arguments.b = with_rank(chunk_.weight.transposed(), offsets ? 3 : 2);
    job.arguments.offsets = offsets;
    job.options.emplace(builder_.options).trusts_offsets = true;
    job.options->zero_unused_rows.reset();
    job.run(builder_);
    std::get<work::ProductCall>(builder_.steps.back().call).is_rare = offsets.has_value();
  }

  /// Writes the odds, and the sum of all but the target's.
  void multiply(const std::optional<TensorView>& offsets) {
    LossJob job;
    const Value score = chunk_.cap.of(acc()), each = odds_of(score, job.take("reference", references_));
    job.store(chunk_.cap.pull_back(score, each), odds_);
    job.store(sum(where(column() == job.take("label", chunk_.labels), 0.0, each), {{-1}, true}), others_);
    run_on_logits(job, offsets);
  }

  Value is_in_range(LossJob& job) const {
    return (job.take("others", others_) <= greatest_odds) | (job.take("label", chunk_.labels) < 0);
  }

  /// The offsets of one group of rows, which ends after the last one that is out of range.
  TensorView rows_out_of_range() {
    const TensorView end = builder_.empty(DType::float32, {}), offsets = builder_.empty(DType::int32, {2});
    LossJob job = over_tokens();
    job.store(amax(where(is_in_range(job), 0, row() + 1)), end);
    job.run(builder_);
    builder_.map("cast(column() * end, int32)", {end}, offsets);
    return offsets;
  }

  void raise_references(const TensorView& offsets) {
    const TensorView greatest = per_token();
    LossJob product, job = over_tokens();
    product.store(amax(chunk_.cap.of(acc()), {{-1}, true}), greatest);
    run_on_logits(product, offsets);
    const Value is_kept = is_in_range(job), old = job.take("reference", references_);
    job.store(where(is_kept, old, job.take("greatest", greatest) + headroom), references_);
    job.run(builder_);
  }

  /// Writes the normalizers and the targets' elements, and returns the factors.
  TensorView finish() {
    const TensorView factors = per_token(), of_targets = builder_.empty(odds_.dtype, factors.shape);
    LossJob job = over_tokens();
    const Value reference = job.take("reference", references_), others = job.take("others", others_);
    const Value score = job.take("expected", chunk_.expected), total = others + odds_of(score, reference);
    job.store(of_counted(job.take("label", chunk_.labels), 1.0 / total), factors);
    job.store(reference + log(total), chunk_.normalizers);
    job.store(chunk_.cap.pull_back(score, -others), of_targets);
    job.run(builder_);
    builder_.add({ops::putting({of_targets, chunk_.labels, odds_})});
    return factors;
  }

  Builder& builder_;
  const OddsChunk& chunk_;
  TensorView odds_, references_, others_;
};

}  // namespace

LogitGradient find_odds(Builder& builder, const OddsChunk& chunk) { return Odds(builder, chunk).find(); }

}  // namespace gemmsmith::recipes
