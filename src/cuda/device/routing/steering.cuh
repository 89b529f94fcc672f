#pragma once

// What ranks a token's experts where a bias or groups steer the choice. See `RouteOptions`.

#include "cuda/device/common/math.cuh"
#include "cuda/device/routing/lines.cuh"

namespace gemmsmith::device {

GEMMSMITH_DEVICE u32 warp_maximum(u32 value) { return __reduce_max_sync(~0U, value); }

GEMMSMITH_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = warp_size / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

/// It rises with the float of `width` bits and is above 0. NaN is greatest, and the two zeros are equal.
template <int width = 32, u32 infinity = 0x7F800000>
GEMMSMITH_DEVICE u32 rank_of(u32 bits) {
  constexpr u32 sign = 1U << (width - 1);
  const u32 magnitude = bits & (sign - 1);
  return magnitude > infinity ? sign + (sign - 1) : (bits & sign) != 0 ? sign - magnitude : sign + magnitude;
}

GEMMSMITH_DEVICE float float_of_rank(u32 rank) {
  constexpr u32 sign = 1U << 31;
  return __uint_as_float(rank >= sign ? rank - sign : (sign - rank) | sign);
}

GEMMSMITH_DEVICE float warp_greatest(float value) {
  return float_of_rank(warp_maximum(rank_of(__float_as_uint(value))));
}

class Steering {
 public:
  Steering() = default;

  /// The whole warp makes it. `logit_of` takes an expert.
  template <class Logits>
  GEMMSMITH_DEVICE Steering(const RouteParameters& parameters, u32 lane, const Logits& logit_of)
      : parameters_(&parameters) {
    if (parameters.scores_are_shares) {
      float own = __uint_as_float(0xFF800000), sum = 0;
      for (u32 expert = lane; expert < parameters.experts; expert += warp_size) own = maximum(own, logit_of(expert));
      greatest_ = warp_greatest(own);
      for (u32 expert = lane; expert < parameters.experts; expert += warp_size)
        sum += expf(logit_of(expert) - greatest_);
      total_ = warp_sum(sum);
    }
    if (parameters.top_groups == parameters.groups) return;
    u32 own_group = 0, better = 0;
#pragma unroll 2
    for (u32 group = 0; group < parameters.groups; ++group) {
      const u32 rank = rank_of_group(group, lane, logit_of);
      if (group == lane) own_group = rank;
    }
    for (u32 group = 0; group < parameters.groups; ++group) {
      const u32 other = __shfl_sync(~0U, own_group, group);
      better += other > own_group || (other == own_group && group < lane) ? 1 : 0;
    }
    chosen_groups_ = __ballot_sync(~0U, better < parameters.top_groups);
  }

  /// It is 0 outside the chosen groups.
  GEMMSMITH_DEVICE u32 rank(float logit, u32 expert) const {
    return (chosen_groups_ >> expert / parameters_->group_size & 1) != 0 ? rank_of_score(logit, expert) : 0;
  }

  /// The greatest logit, if the scores are shares.
  GEMMSMITH_DEVICE float greatest() const { return greatest_; }

 private:
  GEMMSMITH_DEVICE u32 rank_of_score(float logit, u32 expert) const {
    const RouteParameters& parameters = *parameters_;
    const float score = parameters.term == RouteTerm::sigmoid ? sigmoid(logit)
                        : parameters.scores_are_shares        ? divide(expf(logit - greatest_), total_)
                                                              : logit;
    return rank_of(
        __float_as_uint(parameters.bias == nullptr ? score : score + parameters.bias[expert * parameters.bias_step]));
  }

  template <class Logits>
  GEMMSMITH_DEVICE u32 rank_of_group(u32 group, u32 lane, const Logits& logit_of) const {
    const u32 size = parameters_->group_size;
    u32 best = 0, second = 0;
    for (u32 expert = group * size + lane; expert < (group + 1) * size; expert += warp_size) {
      const u32 rank = rank_of_score(logit_of(expert), expert);
      second = max(second, min(best, rank)), best = max(best, rank);
    }
    const u32 first = warp_maximum(best), holder = __ffs(__ballot_sync(~0U, best == first)) - 1;
    const u32 next = warp_maximum(lane == holder ? second : best);
    return size == 1 ? first : rank_of(__float_as_uint(float_of_rank(first) + float_of_rank(next)));
  }

  const RouteParameters* parameters_ = nullptr;
  float greatest_ = 0, total_ = 1;
  u32 chosen_groups_ = ~0U;
};

}  // namespace gemmsmith::device
