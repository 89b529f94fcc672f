#pragma once

// The product of a `map` kernel that has one: a weighted sum of the rows that a row of indices names.

#include "cuda/device/common/runs.cuh"

namespace gemmsmith::device {

template <class Config, class Sources>
class RowSum;

/// With no sources, the product is zeros.
template <class Config>
class RowSum<Config, PortList<>> {
 public:
  static GEMMSMITH_DEVICE void add(const Parameters&, const Tile&, RunSums<Config>&) {}
};

template <class Config, class Source, class... Weights>
class RowSum<Config, PortList<Source, Weights...>> {
  using SourceRun = Run<Source, Config::run>;
  using RunWords = Words<PortList<Source>>[Config::run];

 public:
  static GEMMSMITH_DEVICE void add(const Parameters& parameters, const Tile& at, RunSums<Config>& sums) {
    if (Source::access == Access::vector && is_interior<Config>(parameters.geometry, at)) {
      add_terms<Config::terms_in_flight, Packets>(parameters, at, sums);
    } else if (at.row < at.row_end && at.column < parameters.geometry.width) {
      add_terms<1, Elements>(parameters, at, sums);
    }
  }

 private:
  /// A run of one row, as it is loaded 16 bytes at a time, or element by element.
  struct Packets {
    typename SourceRun::Packet packets[SourceRun::packets];

    GEMMSMITH_DEVICE void load(const GlobalMatrix<Source>& source, u32 row, i64 shift, const Tile& at) {
#pragma unroll
      for (int i = 0; i < SourceRun::packets; ++i)
        packets[i] = reinterpret_cast<const typename SourceRun::Packet*>(source.at(row, at.column) + shift)[i];
    }
    GEMMSMITH_DEVICE void unpack(RunWords& words) const {
#pragma unroll
      for (int i = 0; i < SourceRun::packets; ++i) SourceRun::unpack(packets[i], i, words);
    }
  };
  struct Elements {
    typename Source::Element::Stored elements[Config::run];

    GEMMSMITH_DEVICE void load(const GlobalMatrix<Source>& source, u32 row, i64 shift, const Tile& at) {
#pragma unroll
      for (int i = 0; i < Config::run; ++i)
        elements[i] = source.contains(at.row, at.column + i) ? source.at(row, at.column + i)[shift] : 0;
    }
    GEMMSMITH_DEVICE void unpack(RunWords& words) const {
#pragma unroll
      for (int i = 0; i < Config::run; ++i) words[i].at[0] = Source::Element::to_word(elements[i]);
    }
  };

  static GEMMSMITH_DEVICE float weight(const Parameters& parameters, u32 row, u32 term) {
    float value = 1;
    ((value = __uint_as_float(Weights::Element::to_word(*GlobalMatrix<Weights>(parameters, {}).at(row, term)))), ...);
    return value;
  }

  /// The loads of `terms` terms of each row are all started before the first is waited for.
  template <int terms, class Loaded>
  static GEMMSMITH_DEVICE void add_terms(const Parameters& parameters, const Tile& at, RunSums<Config>& sums) {
    constexpr int count = Config::rows_in_flight * terms;
    const Geometry& geometry = parameters.geometry;
    const GlobalMatrix<Source> source(parameters, at);
#pragma unroll 1
    for (u32 first = 0; first < geometry.depth; first += terms) {
      Index rows[count];
      float weights[count];
      Loaded loaded[count] = {};
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const u32 row = min(at.row + i / terms, at.row_end - 1);
        const u32 term = min(first + i % terms, geometry.depth - 1);
        rows[i] = Index::load(geometry.indices, row, term);
        weights[i] = weight(parameters, row, term);
      }
      const auto exists = [&](int i) {
        return first + i % terms < geometry.depth && rows[i].is_within(geometry.indices);
      };
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const i64 shift = (at.row + i / terms) * parameters.tensors[Source::tensor].term_stride;
        if (exists(i)) loaded[i].load(source, rows[i].low, shift, at);
      }
#pragma unroll
      for (int i = 0; i < count; ++i) {
        RunWords words;
        loaded[i].unpack(words);
#pragma unroll
        for (int j = 0; j < Config::run; ++j) {
          const u32 word = words[j].at[0];
          const float term = Source::Element::is_integer ? static_cast<int>(word) : __uint_as_float(word);
          sums[i / terms][j][0] = fmaf(exists(i) ? weights[i] : 0, term, sums[i / terms][j][0]);
        }
      }
    }
  }
};

}  // namespace gemmsmith::device
