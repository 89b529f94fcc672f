#pragma once

// Element types, and the functions that the table of primitives calls. An epilogue handles every value as a 32-bit
// word: a float's bits, an int, or 0 or 1.

#include "cuda/device/common/basics.hpp"
#include "cuda/device/common/float8.hpp"
#include "cuda/device/common/nibbles.hpp"

namespace gemmsmith::device {

struct float32 {
  using Stored = u32;
  static constexpr bool is_integer = false;
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return stored; }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return word; }
};

struct int32 : float32 {
  static constexpr bool is_integer = true;
};

struct bfloat16 {
  using Stored = u16;
  static constexpr bool is_integer = false;
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return u32{stored} << 16; }
  static GEMMSMITH_DEVICE u32 low_word(u32 pair) { return pair << 16; }
  static GEMMSMITH_DEVICE u32 high_word(u32 pair) { return pair & 0xFFFF0000; }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return pack(word, 0); }
  static GEMMSMITH_DEVICE u32 pack(u32 low, u32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));
    return pair;
  }
};

struct float16 {
  using Stored = u16;
  static constexpr bool is_integer = false;
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(stored));
    return __float_as_uint(value);
  }
  static GEMMSMITH_DEVICE u32 low_word(u32 pair) { return to_word(pair); }
  static GEMMSMITH_DEVICE u32 high_word(u32 pair) { return to_word(pair >> 16); }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return pack(word, 0); }
  static GEMMSMITH_DEVICE u32 pack(u32 low, u32 high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));
    return pair;
  }
};

/// Two of them convert at once, to and from float16, which holds every code. Stores saturate.
template <bool has_wide_range>
struct float8 {
  using Stored = u8;
  static constexpr bool is_integer = false;
  static constexpr float largest = has_wide_range ? 57344 : 448;

  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return float16::to_word(widened(stored)); }
  static GEMMSMITH_DEVICE u32 low_word(u16 pair) { return float16::to_word(widened(pair)); }
  static GEMMSMITH_DEVICE u32 high_word(u16 pair) { return float16::high_word(widened(pair)); }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return pack(word, 0); }
  static GEMMSMITH_DEVICE u16 pack(u32 low, u32 high) {
#if GEMMSMITH_ARCH < 89
    return __byte_perm(float8_code<has_wide_range>(low), float8_code<has_wide_range>(high), 0x40);
#else
    u16 pair;
    if constexpr (has_wide_range) {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
          : "=h"(pair)
          : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));
    } else {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pair)
          : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));
    }
    return pair;
#endif
  }

  /// A pair of float16.
  static GEMMSMITH_DEVICE u32 widened(u16 pair) {
    if constexpr (has_wide_range) return __byte_perm(pair, 0, 0x1404);
    u32 halves;
#if GEMMSMITH_ARCH < 89
    constexpr u32 twice_256 = 0x5C005C00;
    asm("mul.rn.f16x2 %0, %1, %2;"
        : "=r"(halves)
        : "r"(small_halves_of_e4m3(__byte_perm(pair, 0, 0x1404))), "r"(twice_256));
#else
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#endif
    return halves;
  }
};
using float8_e4m3fn = float8<false>;
using float8_e5m2 = float8<true>;

/// Stores saturate.
struct int8 {
  using Stored = u8;
  static constexpr bool is_integer = true;
  static constexpr float largest = 127;

  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return static_cast<int>(static_cast<signed char>(stored)); }
  static GEMMSMITH_DEVICE u32 low_word(u16 pair) { return to_word(pair); }
  static GEMMSMITH_DEVICE u32 high_word(u16 pair) { return to_word(pair >> 8); }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return pack(word, 0); }
  static GEMMSMITH_DEVICE u16 pack(u32 low, u32 high) {
    u32 pair;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(high), "r"(low));
    return pair;
  }
};

/// A power of two, or NaN. It stores a float that is one, or 0.
struct float8_e8m0fnu {
  using Stored = u8;
  static constexpr bool is_integer = false;

  static GEMMSMITH_DEVICE u32 to_word(Stored stored) {
    return u32{stored} << 23 | (stored == 0 || stored == 255 ? 1U << 22 : 0);
  }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return word >> 23; }
};

/// A byte of two elements, of which this reads the low one.
struct float4_e2m1fn_x2 {
  using Stored = u8;
  static constexpr bool is_integer = false;
  static constexpr bool is_packed = true;
  static constexpr float largest = 6;

  /// Nearest, with ties to even. It saturates, with 0 for NaN.
  static GEMMSMITH_DEVICE Stored from_word(u32 word) {
    // The code is a concave function of the magnitude, made of four straight lines. Adding 2^23 rounds it.
    constexpr float lift = 0x1p23F;
    const float x = fmaxf(fabsf(__uint_as_float(word)), 0);
    const float code = fminf(fminf(fmaf(x, 2, lift), x + (lift + 2)), fminf(fmaf(x, 0.5F, lift + 4), lift + 7));
    return __float_as_uint(code) | (word >> 28 & 8);
  }
  static GEMMSMITH_DEVICE u32 pack(u32 low, u32 high) { return from_word(low) | from_word(high) << 4; }

  /// With its bits in a float's places, an element is 2^126 times too small.
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) {
    return __float_as_uint(__uint_as_float((stored & 8U) << 28 | (stored & 7U) << 22) * 0x1p126F);
  }
};

/// Packed like fp4. Its words are floats, since it is never multiplied as an integer.
struct int4_x2 {
  using Stored = u8;
  static constexpr bool is_integer = false;
  static constexpr bool is_packed = true;
  static constexpr float largest = 7;

  /// The last bit of a float from 2^23 on is worth 1.
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) {
    return __float_as_uint(__uint_as_float(0x4B000000 | (stored & 15U)) - (0x1p23F + 8));
  }
  /// Nearest, with ties to even. It saturates, with 0 for NaN.
  static GEMMSMITH_DEVICE Stored from_word(u32 word) {
    return max(min(__float2int_rn(__uint_as_float(word)), 7), -8) + 8;
  }
  static GEMMSMITH_DEVICE u32 pack(u32 low, u32 high) { return from_word(low) | from_word(high) << 4; }
};

/// `normal_float4` for a code that is no constant. This table is in global memory, and its own would be on each stack.
template <int... codes>
GEMMSMITH_DEVICE float look_up_normal_float4(int code) {
  alignas(64) static constexpr float table[] = {normal_float4(codes)...};
  return table[code];
}

/// Packed like fp4.
struct nf4_x2 {
  using Stored = u8;
  static constexpr bool is_integer = false;
  static constexpr bool is_packed = true;
  static constexpr float largest = 1;

  static GEMMSMITH_DEVICE u32 to_word(Stored stored) {
    return __float_as_uint(look_up_normal_float4<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15>(stored & 15));
  }
  static GEMMSMITH_DEVICE u32 pack(u32 low, u32 high) {
    return to_normal_float4(__uint_as_float(low)) | to_normal_float4(__uint_as_float(high)) << 4;
  }
};

struct float64 {
  using Stored = double;
  static constexpr bool is_integer = false;
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return __float_as_uint(static_cast<float>(stored)); }
};

struct int64 {
  using Stored = i64;
  static constexpr bool is_integer = true;
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return max(min(stored, 0x7FFFFFFFLL), -0x80000000LL); }
};

struct boolean {
  using Stored = u8;
  static GEMMSMITH_DEVICE u32 to_word(Stored stored) { return stored != 0 ? 1 : 0; }
  static GEMMSMITH_DEVICE u32 low_word(u16 pair) { return to_word(pair); }
  static GEMMSMITH_DEVICE u32 high_word(u16 pair) { return to_word(pair >> 8); }
  static GEMMSMITH_DEVICE Stored from_word(u32 word) { return word; }
  static GEMMSMITH_DEVICE u16 pack(u32 low, u32 high) { return low | high << 8; }
};

template <class Element>
constexpr bool is_packed = requires { Element::is_packed; };

template <class Element>
GEMMSMITH_DEVICE float rounded(float x) {
  return __uint_as_float(Element::to_word(Element::from_word(__float_as_uint(x))));
}

GEMMSMITH_DEVICE float bits_as_float(float x) { return x; }
GEMMSMITH_DEVICE float bits_as_float(int x) { return __int_as_float(x); }

GEMMSMITH_DEVICE int round_to_int8(float x) { return max(min(__float2int_rn(x), 127), -128); }

GEMMSMITH_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GEMMSMITH_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

GEMMSMITH_DEVICE float reciprocal(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// IEEE division calls a subroutine, which spills the accumulators. One Newton step makes exact quotients exact.
GEMMSMITH_DEVICE float divide(float a, float b) {
  float estimate;
  asm("div.full.f32 %0, %1, %2;" : "=f"(estimate) : "f"(a), "f"(b));
  const float refined = fmaf(fmaf(-b, estimate, a), reciprocal(b), estimate);
  return fabsf(refined) <= 0x1.FFFFFEp127F && fabsf(a) >= 0x1p-100F ? refined : estimate;
}

/// As in `divide`, an estimate and one Newton step avoid the subroutine.
GEMMSMITH_DEVICE float square_root(float x) {
  float estimate;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  const float refined = fmaf(fmaf(-estimate, estimate, x), 0.5F * reciprocal(estimate), estimate);
  return x >= 0x1p-100F && x <= 0x1p126F ? refined : estimate;
}

/// Near 0 the Taylor series keeps the last bits, which an exponential and a reciprocal would each blur.
GEMMSMITH_DEVICE float sigmoid(float x) {
  const float square = x * x;
  const float series =
      fmaf(x, fmaf(square, fmaf(square, fmaf(square, -17.0F / 80640, 1.0F / 480), -1.0F / 48), 0.25F), 0.5F);
  const float decay = expf(-fabsf(x));
  const float quotient = (x < 0 ? decay : 1.0F) * reciprocal(1 + decay);
  return fabsf(x) < 0.4F ? series : quotient;
}

/// The quarters keep the reciprocal clear of the subnormals, which its short form would flush.
GEMMSMITH_DEVICE float over_one_plus_exp(float x) {
  x *= 1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  x = fmaf(x, 0.25F, 0.25F);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return 0.25F * x;
}

GEMMSMITH_DEVICE float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

GEMMSMITH_DEVICE int scramble(u32 x) {
  x = (x ^ x >> 16) * 0x7FEB352D;
  x = (x ^ x >> 15) * 0x846CA68B;
  return static_cast<int>(x ^ x >> 16);
}

/// As NumPy's: it rounds down, and a divisor of 0 gives 0.
GEMMSMITH_DEVICE int floor_quotient(int a, int b) {
  if (b == 0) return 0;
  if (b == -1) return static_cast<int>(0 - static_cast<u32>(a));
  const int quotient = a / b;
  return quotient * b != a && (a ^ b) < 0 ? quotient - 1 : quotient;
}

GEMMSMITH_DEVICE i64 joined_words(u32 low, u32 high) { return static_cast<i64>(u64{high} << 32 | low); }

/// `floor_quotient` in 64 bits. The compiler's own division calls a subroutine, which would serialise the wgmmas.
GEMMSMITH_DEVICE i64 wide_quotient(i64 a, i64 b) {
  if (b == 0) return 0;
  const u64 divisor = b < 0 ? 0 - static_cast<u64>(b) : b;
  u64 rest = a < 0 ? 0 - static_cast<u64>(a) : a;
  u64 quotient = 0;
  if ((rest | divisor) >> 32 == 0) {
    quotient = static_cast<u32>(rest) / static_cast<u32>(divisor);
    rest -= quotient * divisor;
  } else {
#pragma unroll 1
    for (int bit = __clzll(divisor) - __clzll(rest); bit >= 0; --bit) {
      const bool fits = rest >= divisor << bit;
      rest -= fits ? divisor << bit : 0;
      quotient |= u64{fits} << bit;
    }
  }
  return static_cast<i64>((a ^ b) < 0 ? 0 - quotient - (rest != 0 ? 1 : 0) : quotient);
}

GEMMSMITH_DEVICE int floor_remainder(int a, int b) {
  return b == 0 ? 0 : static_cast<int>(a - static_cast<u32>(floor_quotient(a, b)) * b);
}

}  // namespace gemmsmith::device
