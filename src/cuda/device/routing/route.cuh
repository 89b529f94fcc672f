#pragma once

// The `route` kernel. Each expert's logit and id make one key, which no other expert has. A warp finds a token's
// choices one by one, each as the greatest key below the last.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/routing/steering.cuh"

namespace gemmsmith::device {

GEMMSMITH_DEVICE u64 warp_maximum(u64 value) {
  const u32 high = warp_maximum(static_cast<u32>(value >> 32));
  return u64{high} << 32 | warp_maximum(value >> 32 == high ? static_cast<u32>(value) : 0U);
}

/// One token's logits. A lane keeps its first `Config::held` keys in registers, and reads any others for each choice.
template <class Config>
class Ranking {
 public:
  using Key = typename Config::Key;
  using Stored = typename Config::Element::Stored;

  GEMMSMITH_DEVICE Ranking(const RouteParameters& parameters, u32 token, u32 lane)
      : logits_(line_of<Config, Stored>(parameters.logits, token)),
        step_(parameters.logits.step),
        experts_(parameters.experts),
        lane_(lane) {
#pragma unroll
    for (int i = 0; i < Config::held; ++i) prepare_access(sources_[i] = logits_ + held_expert(i) * step_);
  }

  GEMMSMITH_DEVICE void load(const RouteParameters& parameters) {
#pragma unroll
    for (int i = 0; i < Config::held; ++i) held_[i] = *sources_[i];
    if constexpr (Config::steered) steering_ = Steering(parameters, lane_, [&](u32 expert) { return logit(expert); });
#pragma unroll
    for (int i = 0; i < Config::held; ++i) keys_[i] = key_of(held_[i], held_expert(i));
  }

  GEMMSMITH_DEVICE float logit(u32 expert) const { return real(logits_[expert * step_]); }

  GEMMSMITH_DEVICE const Steering& steering() const { return steering_; }

  /// The sum of `term_of(logit)` over this lane's experts, in rising order.
  template <class Term>
  GEMMSMITH_DEVICE float own_sum(const Term& term_of) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Config::held; ++i) sum += lane_ + i * warp_size < experts_ ? term_of(real(held_[i])) : 0.0F;
#pragma unroll 1
    for (u32 expert = lane_ + Config::held * warp_size; Config::has_more && expert < experts_; expert += warp_size) {
      sum += term_of(logit(expert));
    }
    return sum;
  }

  /// The next `count` experts, at most a warp's worth: lane i gets the i-th, and any further lanes get expert 0.
  GEMMSMITH_DEVICE u32 next(u32 count) {
    u32 chosen = id_mask;
#pragma unroll 1
    for (u32 i = 0; i < count; ++i) {
      // The subtraction wraps around, which puts the keys below the last one on top, still in order.
      Key best = 0;
#pragma unroll
      for (const Key key : keys_) best = max(best, key - last_);
      if constexpr (Config::has_more) {
        for (u32 expert = lane_ + Config::held * warp_size; expert < experts_; expert += warp_size) {
          best = max(best, key_of(logits_[expert * step_], expert) - last_);
        }
      }
      last_ += warp_maximum(best);
      if (lane_ == i) chosen = static_cast<u32>(last_);
    }
    return ~chosen & id_mask;
  }

 private:
  static constexpr u32 id_mask = 0xFFFF;

  static GEMMSMITH_DEVICE float real(Stored stored) { return __uint_as_float(Config::Element::to_word(stored)); }

  /// Spare places repeat the last expert, which changes no maximum, so that no load waits behind a branch.
  GEMMSMITH_DEVICE u32 held_expert(int place) const { return min(lane_ + place * warp_size, experts_ - 1); }

  /// Of equal ranks the lower id is greater.
  GEMMSMITH_DEVICE Key key_of(Stored stored, u32 expert) const {
    constexpr int width = Config::steered ? 32 : 8 * sizeof(Stored);
    const u32 rank = Config::steered ? steering_.rank(real(stored), expert) : rank_of<width, Config::infinity>(stored);
    return Key{rank} << width | (id_mask - expert);
  }

  const Stored* logits_;
  i64 step_;
  u32 experts_, lane_;
  const Stored* sources_[Config::held];
  Stored held_[Config::held];
  Key keys_[Config::held];
  Key last_ = 0;
  Steering steering_;
};

/// One token's results. A lane has every 32nd choice, and its terms after the first wait in `weights` for their
/// divisor.
template <class Config>
class Choices {
 public:
  GEMMSMITH_DEVICE Choices(const RouteParameters& parameters, u32 token, u32 lane)
      : parameters_(parameters),
        lane_(lane),
        ids_(line_of<Config, int>(parameters.ids, token)),
        weights_(line_of<Config, float>(parameters.weights, token)) {
    prepare_access(ids_);
    prepare_access(weights_);
  }

  /// Writes the ids, and returns what the terms are to be divided by.
  GEMMSMITH_DEVICE float choose(Ranking<Config>& ranking) {
    const u32 top_k = parameters_.top_k;
    const u32 first_expert = ranking.next(min(top_k, u32{warp_size}));
    const float first_logit = ranking.logit(first_expert);
    float greatest = __shfl_sync(~0U, first_logit, 0);
    if constexpr (Config::steered) {
      const float of_chosen = warp_greatest(lane_ < top_k ? first_logit : greatest);
      greatest = parameters_.sum_over == SumOver::all ? ranking.steering().greatest() : of_chosen;
    }
    const auto term_of = [&](float logit) {
      return parameters_.term == RouteTerm::exponential ? expf(logit - greatest)
             : parameters_.term == RouteTerm::sigmoid   ? sigmoid(logit)
                                                        : logit;
    };
    first_term_ = lane_ < top_k ? term_of(first_logit) : 0.0F;
    if (lane_ < top_k) id(lane_) = static_cast<int>(first_expert);

    float sum = first_term_;
#pragma unroll 1
    for (u32 done = warp_size; done < top_k; done += warp_size) {
      const u32 expert = ranking.next(min(top_k - done, u32{warp_size}));
      if (done + lane_ >= top_k) continue;
      const float term = term_of(ranking.logit(expert));
      id(done + lane_) = static_cast<int>(expert);
      weight(done + lane_) = term;
      sum += term;
    }
    if (parameters_.sum_over == SumOver::all) sum = ranking.own_sum(term_of);
    if (parameters_.sum_over == SumOver::none) return 1;
    return parameters_.term == RouteTerm::sigmoid ? warp_sum(sum) + least_sum_of_sigmoids : warp_sum(sum);
  }

  GEMMSMITH_DEVICE void write_weights(float divisor) const {
    if (lane_ < parameters_.top_k) weight(lane_) = divide(first_term_, divisor) * parameters_.scale;
#pragma unroll 1
    for (u32 choice = lane_ + warp_size; choice < parameters_.top_k; choice += warp_size)
      weight(choice) = divide(weight(choice), divisor) * parameters_.scale;
  }

 private:
  GEMMSMITH_DEVICE int& id(u32 choice) const { return ids_[choice * parameters_.ids.step]; }
  GEMMSMITH_DEVICE float& weight(u32 choice) const { return weights_[choice * parameters_.weights.step]; }

  const RouteParameters& parameters_;
  u32 lane_;
  int* ids_;
  float* weights_;
  float first_term_ = 0;
};

template <class Config>
GEMMSMITH_DEVICE void route_kernel(const RouteParameters& parameters) {
  static_assert(
      requires { has<typename Config::Element, typename Config::Key>(Config::infinity); } &&
      requires { has(Config::nested, Config::held, Config::has_more, Config::steered); });
  const u32 lane = threadIdx.x % warp_size;
  const u32 token = blockIdx.x * (route_threads / warp_size) + threadIdx.x / warp_size;
  release_next_kernel();
  if (token >= parameters.tokens) return;
  Ranking<Config> ranking(parameters, token, lane);
  Choices<Config> choices(parameters, token, lane);
  await_previous_kernel();
  ranking.load(parameters);
  const float divisor = choices.choose(ranking);
  choices.write_weights(divisor);
}

}  // namespace gemmsmith::device
