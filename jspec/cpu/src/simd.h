// The thin layer over each instruction set. Everything else uses the compiler's vector types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__AVX512F__) && defined(__AVX512BW__)
#define JSPEC_AVX512
#include <immintrin.h>
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define JSPEC_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The CPU kernels need AVX2, AVX-512 or NEON."
#endif

namespace jspec {

using Size = std::int64_t;
using Byte = std::uint8_t;

// A tile keeps a sum for each of its rows and columns in registers, which limits its rows.
#if defined(JSPEC_AVX512)
constexpr int LANES = 16, TILE_ROWS = 8, SUM_REGISTERS = 16;
#elif defined(JSPEC_AVX2)
constexpr int LANES = 8, TILE_ROWS = 5, SUM_REGISTERS = 8;
#else
constexpr int LANES = 4, TILE_ROWS = 6, SUM_REGISTERS = 16;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = std::int32_t __attribute__((vector_size(4 * LANES)));
using Words = std::uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = std::int16_t __attribute__((vector_size(4 * LANES)));
using Halves = std::uint16_t __attribute__((vector_size(2 * LANES)));

template <class T> T load(const void *from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T> void store(void *to, T value) { std::memcpy(to, &value, sizeof value); }

template <class To, class From> To bits(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&value);
}

// Each instruction set supplies:
//   fma(a, b, sum)            sum + a * b, rounded once
//   widened(bytes)            LANES signed bytes, each extended to 16 bits
//   whole_bytes(bytes)        the same, to 32 bits
//   whole_halves(halves)      each extended with zeros
//   from_float16(halves)
//   add_shorts(a, b, sum)     adds the products of a lane's two int16
//   add_nibbles(w, x, sum)    adds the products of a lane's four 4-bit codes and four int8, up to 8
//                             times, to a sum in a form that nibble_total(sum) makes an int32 of
// and, where it has the instruction:
//   add_bytes(w, x, sum)      adds the products of a lane's four int8, with BYTE_OFFSET added to w
//   add_bfloat16(a, b, sum)   adds the products of a lane's two bfloat16

#if defined(JSPEC_AVX512)

inline Floats fma(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
inline Halves widened(const Byte *from) {
    return Halves(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}
inline Ints whole_bytes(const void *from) {
    return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
}
inline Words whole_halves(Halves x) {
    return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x)));
}
inline Floats from_float16(Halves x) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(x)); }
#if defined(__AVX512VNNI__)
#define JSPEC_ADDS_BYTES
constexpr int BYTE_OFFSET = 128;
inline Ints add_shorts(Words a, Words b, Ints sum) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}
inline Ints add_bytes(Words w, Words x, Ints sum) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w ^ 0x80808080U), __m512i(x)));
}
inline Ints add_nibbles(Words w, Words x, Ints sum) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
}
inline Ints nibble_total(Ints sum) { return sum; }
#else
inline Ints add_shorts(Words a, Words b, Ints sum) {
    return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
inline Ints add_nibbles(Words w, Words x, Ints sum) {
    return Ints(Shorts(sum) + Shorts(_mm512_maddubs_epi16(__m512i(w), __m512i(x))));
}
inline Ints nibble_total(Ints sum) { return add_shorts(Words(sum), Words{} + 0x10001U, Ints{}); }
#endif
#if defined(__AVX512BF16__)
#define JSPEC_ADDS_BFLOAT16
inline Floats add_bfloat16(Words a, Words b, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

#elif defined(JSPEC_AVX2)

inline Floats fma(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
inline Halves widened(const Byte *from) {
    return Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}
inline Ints whole_bytes(const void *from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<std::int64_t>(from))));
}
inline Words whole_halves(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Floats from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Ints add_shorts(Words a, Words b, Ints sum) {
    return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
inline Ints add_nibbles(Words w, Words x, Ints sum) {
    return Ints(Shorts(sum) + Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x))));
}
inline Ints nibble_total(Ints sum) { return add_shorts(Words(sum), Words{} + 0x10001U, Ints{}); }

#else

inline Floats fma(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
inline Halves widened(const Byte *from) {
    return Halves(vget_low_s16(vmovl_s8(vcreate_s8(load<std::uint32_t>(from)))));
}
inline Ints whole_bytes(const void *from) {
    return vmovl_s16(int16x4_t(widened(static_cast<const Byte *>(from))));
}
inline Words whole_halves(Halves x) { return vmovl_u16(x); }
inline Floats from_float16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
inline Ints add_shorts(Words a, Words b, Ints sum) {
    const auto left = int16x8_t(a), right = int16x8_t(b);
    const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
    return sum + vpaddq_s32(low, vmull_high_s16(left, right));
}
#if defined(__ARM_FEATURE_DOTPROD)
#define JSPEC_ADDS_BYTES
constexpr int BYTE_OFFSET = 0;
inline Ints add_bytes(Words w, Words x, Ints sum) {
    return vdotq_s32(sum, int8x16_t(w), int8x16_t(x));
}
inline Ints add_nibbles(Words w, Words x, Ints sum) { return add_bytes(w, x, sum); }
#else
inline Ints add_nibbles(Words w, Words x, Ints sum) {
    const auto left = int8x16_t(w), right = int8x16_t(x);
    const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(left, right)));
}
#endif
inline Ints nibble_total(Ints sum) { return sum; }

#endif

// These two return their argument. They keep the compiler from regrouping the work of a tile,
// which would need more registers than there are.
template <class T> T *opaque(T *pointer) {
    asm("" : "+r"(pointer));
    return pointer;
}

inline Words in_order(Words x) {
#if defined(__aarch64__)
    asm volatile("" : "+w"(x) : : "memory");
#elif !defined(JSPEC_EMULATED) // The tests also run AVX-512 on processors without its registers.
    asm volatile("" : "+v"(x) : : "memory");
#endif
    return x;
}

// Tells the processor that this thread is spinning.
inline void relax() {
#if defined(__aarch64__)
    asm volatile("yield");
#else
    __builtin_ia32_pause();
#endif
}

} // namespace jspec
