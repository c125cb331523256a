// The AVX-512 instructions of simd.h in plain C++, for processors that lack them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
using __m512bh = short __attribute__((vector_size(64)));

namespace emulated {

template <class T, class Vector> T element(const Vector &vector, int index) {
    T value;
    std::memcpy(&value, reinterpret_cast<const char *>(&vector) + index * sizeof(T), sizeof(T));
    return value;
}

template <class A, class B>
__attribute__((noinline)) __m512i dot(__m512i sum, __m512i a, __m512i b) {
    constexpr int EACH = 4 / sizeof(A);
    using Lanes = std::uint32_t __attribute__((vector_size(64)));
    auto lanes = Lanes(sum);
    for (int i = 0; i < 16 * EACH; ++i) lanes[i / EACH] += element<A>(a, i) * element<B>(b, i);
    return __m512i(lanes);
}

template <class T, class Vector>
__attribute__((noinline)) __m512i extended(std::uint16_t mask, Vector narrow) {
    using Lanes = std::int32_t __attribute__((vector_size(64)));
    Lanes lanes{};
    for (int i = 0; i < 16; ++i) lanes[i] = mask >> i & 1 ? element<T>(narrow, i) : 0;
    return __m512i(lanes);
}

inline float from_bfloat16(std::uint32_t bits) { return element<float>(bits << 16, 0); }

} // namespace emulated

__attribute__((noinline)) inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 sum) {
    for (int i = 0; i < 16; ++i) sum[i] = std::fma(a[i], b[i], sum[i]);
    return sum;
}

inline __m512i _mm512_maskz_cvtepi8_epi32(std::uint16_t mask, __m128i bytes) {
    return emulated::extended<std::int8_t>(mask, bytes);
}

inline __m512i _mm512_maskz_cvtepu16_epi32(std::uint16_t mask, __m256i halves) {
    return emulated::extended<std::uint16_t>(mask, halves);
}

inline __m256i _mm256_cvtepi8_epi16(__m128i bytes) {
    using Bytes = std::int8_t __attribute__((vector_size(16)));
    using Shorts = std::int16_t __attribute__((vector_size(32)));
    return __m256i(__builtin_convertvector(Bytes(bytes), Shorts));
}

__attribute__((noinline)) inline __m512 _mm512_maskz_cvtph_ps(std::uint16_t mask, __m256i halves) {
    __m512 result{};
    for (int i = 0; i < 16; ++i)
        if (mask >> i & 1) result[i] = float(emulated::element<_Float16>(halves, i));
    return result;
}

inline __m512i _mm512_dpwssd_epi32(__m512i sum, __m512i a, __m512i b) {
    return emulated::dot<std::int16_t, std::int16_t>(sum, a, b);
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
    return _mm512_dpwssd_epi32(__m512i{}, a, b);
}

inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
    return emulated::dot<std::uint8_t, std::int8_t>(sum, a, b);
}

// The kernels' products never reach the real instruction's saturation.
__attribute__((noinline)) inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
    __m512bh sums{};
    for (int i = 0; i < 64; ++i)
        sums[i / 2] += emulated::element<std::uint8_t>(a, i) * emulated::element<std::int8_t>(b, i);
    return __m512i(sums);
}

// A lane takes its odd product first.
__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    using emulated::from_bfloat16;
    for (int i = 31; i >= 0; --i)
        sum[i / 2] = std::fma(from_bfloat16(a[i]), from_bfloat16(b[i]), sum[i / 2]);
    return sum;
}
