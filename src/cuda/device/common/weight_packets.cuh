#pragma once

// `portable` and `thin` load narrow weights a packet of 16 bytes at a time. This finds and loads each packet's scales
// and zero point, and decodes the packet with them.

#include "cuda/device/common/ports.cuh"
#include "cuda/device/common/weight_decoder.cuh"
#include "cuda/device/common/weights.cuh"

namespace gemmsmith::device {

/// All panels have one type of scales, and one order of values, so the first port speaks for its list.
template <class List>
struct FirstPort {
  using Element = Unscaled;
};
template <class First, class... Others>
struct FirstPort<PortList<First, Others...>> : First {};

/// One packet's zero point and scales, as they were loaded. Each of its `Config::groups_per_packet` equal parts has a
/// scale. If that is 0, any scales are left to promotion.
template <class Config, class Epilogue>
struct PacketGroups {
  static constexpr int count = Config::groups_per_packet;
  static constexpr bool microscaled = Epilogue::Microscales::words > 0;
  using Scales = Either<microscaled, typename Epilogue::Microscales,
                        Either<count == 0, PortList<>, typename Epilogue::ColumnScales>>;
  static constexpr bool has_nibbles = is_packed<typename Config::Weight>;
  static constexpr bool fragment_order = FirstPort<typename Epilogue::Weights>::fragment_order;
  static constexpr int pairs_per_word = has_nibbles ? 4 : 2;
  /// Whether decoding is quicker if the scales `are_small`, which the caller then passes as `is_small`.
  static constexpr bool may_be_small = microscaled && is_same<typename Config::Weight, float4_e2m1fn_x2>;

  u32 scales[count > 0 ? count : 1] = {};
  int zero_point = 0;

  template <int size>
  static GEMMSMITH_DEVICE bool are_small(const PacketGroups (&packets)[size]) {
    u32 greatest = 0;
#pragma unroll
    for (const PacketGroups& packet : packets) greatest = max(greatest, packet.scales[0]);
    return greatest <= SmallMicroscale::greatest;
  }

  /// The elements 2 * index and 2 * index + 1 of the packet.
  template <class Wide, bool is_small>
  GEMMSMITH_DEVICE u32 neighbours(const uint4& words, int index) const {
    if constexpr (!has_nibbles || fragment_order) return pair<Wide, is_small>(words, index);
    return decoder<Wide, is_small>(index).pair(spread_byte(word_of(words, index / 4), index % 4), 0);
  }

  /// The same for less work, but nibbles are paired as `place_of_pair` says.
  template <class Wide, bool is_small>
  GEMMSMITH_DEVICE u32 pair(const uint4& words, int index) const {
    if constexpr (!has_nibbles)
      return decoder<Wide, is_small>(index).pair(word_of(words, index / 2) >> index % 2 * 16, 0);
    const PairPlace place = place_of_pair(index, fragment_order);
    return decoder<Wide, is_small>(index).pair(word_of(words, place.word), place.index);
  }

 private:
  template <class Wide, bool is_small>
  GEMMSMITH_DEVICE auto decoder(int pair) const {
    using Scale = Either<may_be_small && is_small, SmallMicroscale, typename FirstPort<Scales>::Element>;
    using Decoder = WeightDecoder<typename Config::Weight, Wide, Scale, (Epilogue::ZeroPoints::words > 0)>;
    return Decoder(scales[pair * count / (4 * pairs_per_word)], zero_point);
  }
};

/// Where the scales and zero points of one column of B lie. `panel` must be a constant once loops are unrolled.
template <class Config, class Epilogue>
class ColumnGroups {
 public:
  using Groups = PacketGroups<Config, Epilogue>;

  GEMMSMITH_DEVICE void find(const Parameters& parameters, const Tile& tile, int panel, u32 column) {
    const auto start = [&]<class Port>(const void*& line) {
      if (Port::word == panel) line = GlobalMatrix<Port>(parameters, tile).start_of(column);
    };
    Groups::Scales::for_each([&]<class Port>() { start.template operator()<Port>(scales_); });
    Epilogue::ZeroPoints::for_each([&]<class Port>() { start.template operator()<Port>(zero_points_); });
  }

  /// For the packet that starts at `k` and runs along k, or else along B's rows. One that does not exist gets zeros.
  template <bool k_major>
  GEMMSMITH_DEVICE Groups load(const Parameters& parameters, int panel, u32 k, bool exists) const {
    Groups groups;
    Groups::Scales::for_each([&]<class Port>() {
      if (Port::word != panel) return;
      const Strided& tensor = parameters.tensors[Port::tensor];
      const auto* first = at<Port>(parameters, scales_, k);
#pragma unroll
      for (int i = 0; i < Groups::count; ++i)
        groups.scales[i] = exists ? first[i * (k_major ? tensor.column_stride : tensor.row_stride)] : 0;
    });
    Epilogue::ZeroPoints::for_each([&]<class Port>() {
      if (Port::word != panel) return;
      const auto* stored = at<Port>(parameters, zero_points_, k);
      groups.zero_point = exists ? Port::Element::to_word(*stored) : 0;
    });
    return groups;
  }

 private:
  template <class Port>
  static GEMMSMITH_DEVICE auto at(const Parameters& parameters, const void* line, u32 k) {
    return static_cast<const typename Port::Element::Stored*>(line) +
           GlobalMatrix<Port>(parameters, {}).column_offset(k);
  }

  const void* scales_;
  const void* zero_points_;
};

}  // namespace gemmsmith::device
