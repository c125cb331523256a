// Functions of whole vectors, written once for every instruction set.
#pragma once

#include <algorithm>
#include <limits>

#include "simd.h"

namespace jspec {

constexpr float INF = std::numeric_limits<float>::infinity();
constexpr float NOT_A_NUMBER = std::numeric_limits<float>::quiet_NaN();

constexpr Size ceil_div(Size count, Size unit) { return (count + unit - 1) / unit; }
constexpr Size round_up(Size count, Size unit) { return ceil_div(count, unit) * unit; }

inline Floats splat(float value) { return value - Floats{}; }

// Reads a vector from an array with `left` values left, and fills the lanes past its end.
inline Floats load_some(const float *from, Size left, float fill) {
    if (left >= LANES) return load<Floats>(from);
    Floats values = splat(fill);
    std::memcpy(&values, from, left * sizeof(float));
    return values;
}

inline void store_some(float *to, Size left, Floats values) {
    if (left >= LANES) return store(to, values);
    std::memcpy(to, &values, left * sizeof(float));
}

// A NaN in `b` is passed over.
inline Floats larger(Floats a, Floats b) { return b > a ? b : a; }

inline float largest_lane(Floats x) {
    float largest = x[0];
    for (int lane = 1; lane < LANES; ++lane) largest = std::max(largest, x[lane]);
    return largest;
}

inline float sum_of_lanes(Floats x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; ++lane) sum += x[lane];
    return sum;
}

// Adding this to a small float rounds it to the nearest integer, which lands in the low bits.
constexpr float ROUNDER = 0x1.8p23F;

inline Ints rounded(Floats x) { return Ints(Words(x + ROUNDER) - Words(splat(ROUNDER))); }

// Rounds to the nearest bfloat16, which is the upper half of the result.
inline Words to_bfloat16(Floats x) {
    const auto word = Words(x);
    const Words nearest = word + 0x7fffU + ((word >> 16) & 1U);
    return (x == x ? nearest : word | 0x400000U) & 0xffff0000U; // NOLINT(misc-redundant-expression)
}

// Exactly 0 below -87 and exactly 1 at 0. It saturates above 88, and keeps a NaN.
inline Floats exp(Floats x) {
    const Floats clipped = x > 88 ? splat(88) : x;
    const Floats shifted = fma(clipped, splat(1.44269504F), splat(ROUNDER));
    const Floats power = shifted - ROUNDER;
    const Floats rest =
        fma(power, splat(2.12194440e-4F), fma(power, splat(-0.693359375F), clipped));
    Floats series = splat(1.0F / 5040);
#pragma GCC unroll 8
    for (const float factor : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
        series = fma(series, rest, splat(factor));
    return x < -87 ? Floats{} : series * Floats((Words(shifted) + 127U) << 23);
}

} // namespace jspec
