/* AVX-512 (F, BW, DQ, VL), with or without the bf16 instructions. */
#ifndef HST_LANES_AVX512_H
#define HST_LANES_AVX512_H

#include <immintrin.h>

enum { LANES = 16, TILE_VECTORS = 4 };

#include "backend/cpu/lanes/vector.h"

typedef __mmask16 lane_mask;

LANE_FN lane lane_fma(lane a, lane b, lane c) { return _mm512_fmadd_ps(a, b, c); }
LANE_FN lane lane_sqrt(lane x) { return _mm512_sqrt_ps(x); }
LANE_FN lane lane_min(lane a, lane b) { return _mm512_min_ps(a, b); }
LANE_FN lane lane_max(lane a, lane b) { return _mm512_max_ps(a, b); }
LANE_FN ulane ulane_max(ulane a, ulane b) {
    return (ulane)_mm512_max_epu32((__m512i)a, (__m512i)b);
}
LANE_FN float lane_sum(lane x) { return _mm512_reduce_add_ps(x); }
LANE_FN float lane_largest(lane x) { return _mm512_reduce_max_ps(x); }
LANE_FN lane_mask lane_less(lane a, lane b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
LANE_FN lane_mask lane_equal(lane a, lane b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }

LANE_FN lane_mask ulane_less(ulane a, ulane b) {
    return _mm512_cmplt_epu32_mask((__m512i)a, (__m512i)b);
}

LANE_FN lane lane_select(lane_mask mask, lane yes, lane no) {
    return _mm512_mask_blend_ps(mask, no, yes);
}

LANE_FN ulane ulane_select(lane_mask mask, ulane yes, ulane no) {
    return (ulane)_mm512_mask_blend_epi32(mask, (__m512i)no, (__m512i)yes);
}

LANE_FN uint32_t first_bits(int64_t n) { return (1U << n) - 1; }

LANE_FN lane load_floats(const float *from, int64_t n) {
    if (__builtin_expect(n >= LANES, 1)) return _mm512_loadu_ps(from);
    return _mm512_maskz_loadu_ps(first_bits(n), from);
}

LANE_FN halves load_halves(const uint16_t *from, int64_t n) {
    if (__builtin_expect(n >= LANES, 1)) return (halves)_mm256_loadu_si256((const void *)from);
    return (halves)_mm256_maskz_loadu_epi16(first_bits(n), from);
}

LANE_FN void store_floats(float *to, int64_t n, lane x) {
    if (__builtin_expect(n >= LANES, 1))
        _mm512_storeu_ps(to, x);
    else
        _mm512_mask_storeu_ps(to, first_bits(n), x);
}

LANE_FN void store_halves(uint16_t *to, int64_t n, halves x) {
    if (__builtin_expect(n >= LANES, 1))
        _mm256_storeu_si256((void *)to, (__m256i)x);
    else
        _mm256_mask_storeu_epi16(to, first_bits(n), (__m256i)x);
}

LANE_FN halves load_bytes(const uint8_t *from, int64_t n) {
    if (__builtin_expect(n >= LANES, 1))
        return (halves)_mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
    return (halves)_mm256_cvtepu8_epi16(_mm_maskz_loadu_epi8(first_bits(n), from));
}

LANE_FN void store_bytes(uint8_t *to, int64_t n, ulane x) {
    if (__builtin_expect(n >= LANES, 1))
        _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x));
    else
        _mm_mask_storeu_epi8(to, first_bits(n), _mm512_cvtepi32_epi8((__m512i)x));
}

LANE_FN void stream_lane(void *to, lane x) { _mm512_stream_ps(to, x); }
LANE_FN void finish_streaming(void) { _mm_sfence(); }

#include "math/exp2.h"
#include "math/round.h"

/* The two instructions treat infinities so that no clamp is needed. */
LANE_FN lane lane_exp2(lane x) {
    enum { FROM_NEAREST = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC };
    lane fraction = _mm512_reduce_ps(x, FROM_NEAREST);
    return _mm512_scalef_ps(exp2_of_fraction(fraction), x - fraction);
}

LANE_FN halves low_halves(ulane x) { return (halves)_mm512_cvtepi32_epi16((__m512i)x); }
LANE_FN ulane whole_words(halves x) { return (ulane)_mm512_cvtepu16_epi32((__m256i)x); }
LANE_FN lane widen_fp16(halves x) { return _mm512_cvtph_ps((__m256i)x); }
LANE_FN lane widen_bf16(halves x) { return bf16_to_fp32(whole_words(x)); }

LANE_FN halves narrow_fp16(lane x) {
    return (halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

LANE_FN halves narrow_bf16(lane x) {
#ifdef __AVX512BF16__
    /* The instruction flushes subnormal inputs to zero. */
    enum { SUBNORMAL = 0x20 };
    if (__builtin_expect(!_mm512_fpclass_ps_mask(x, SUBNORMAL), 1))
        return (halves)_mm512_cvtneps_pbh(x);
#endif
    return low_halves(round_to_nearest(x, HST_BF16));
}

#ifdef __AVX512BF16__
#define HAS_PAIR_DOT 1

/* Each 32-bit word of a and b holds two bf16 values; both products are added to the sum. */
LANE_FN lane pair_dot(lane a, lane b, lane sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* Of two lanes whose values bf16 holds exactly. */
LANE_FN lane pairs_from(lane first, lane second) {
    return (lane)_mm512_cvtne2ps_pbh(second, first);
}

LANE_FN lane load_pairs(const uint16_t *from, int64_t n) {
    if (n >= 2L * LANES) return _mm512_loadu_ps(from);
    return (lane)_mm512_maskz_loadu_epi16(first_bits(n), from);
}

/* By a table of the 128 magnitudes, in a third of the instructions that the way through fp32 takes.
 */
LANE_FN lane load_e4m3_pairs(const uint8_t *from, int64_t n) {
#define NORMAL(code) (0x3C00 + ((code) << 4))
#define FOUR(code) NORMAL(code), NORMAL((code) + 1), NORMAL((code) + 2), NORMAL((code) + 3)
#define TWELVE(code) FOUR(code), FOUR((code) + 4), FOUR((code) + 8)
    _Alignas(CACHE_LINE) static const uint16_t magnitudes[128] = {
        0,          0x3B00,      0x3B80,      0x3BC0,      0x3C00,      0x3C20,
        0x3C40,     0x3C60,      TWELVE(8),   TWELVE(20),  TWELVE(32),  TWELVE(44),
        TWELVE(56), TWELVE(68),  TWELVE(80),  TWELVE(92),  TWELVE(104), FOUR(116),
        FOUR(120),  NORMAL(124), NORMAL(125), NORMAL(126), 0x7FC0};
    const __m512i *table = (const __m512i *)magnitudes;
    const __m512i codes =
        _mm512_cvtepi8_epi16(n >= 2L * LANES ? _mm256_loadu_si256((const void *)from)
                                             : _mm256_maskz_loadu_epi8(first_bits(n), from));
    const __m512i size =
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(codes, _mm512_set1_epi16(64)),
                                _mm512_permutex2var_epi16(table[0], codes, table[1]),
                                _mm512_permutex2var_epi16(table[2], codes, table[3]));
    return (lane)((ulane)size | ((ulane)codes & 0x80008000U));
}
#endif

/* Four perfect shuffles of the rows make a transpose. */
LANE_FN void lane_transpose(lane rows[LANES]) {
    const ulane low = (lane_positions() >> 1U) + ((lane_positions() & 1U) << 4U), high = low + 8U;
    UNROLL
    for (int round = 0; round < 4; round++) {
        lane next[LANES];
        UNROLL
        for (int64_t i = 0; i < LANES / 2; i++) {
            next[2 * i] = _mm512_permutex2var_ps(rows[i], (__m512i)low, rows[i + LANES / 2]);
            next[2 * i + 1] = _mm512_permutex2var_ps(rows[i], (__m512i)high, rows[i + LANES / 2]);
        }
        UNROLL
        for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

#endif
