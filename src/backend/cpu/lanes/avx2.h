/* AVX2, with FMA and F16C. */
#ifndef HST_LANES_AVX2_H
#define HST_LANES_AVX2_H

#include <immintrin.h>

enum { LANES = 8, TILE_VECTORS = 2 };

#include "backend/cpu/lanes/vector.h"

#include "backend/cpu/lanes/unmasked.h"

LANE_FN lane lane_fma(lane a, lane b, lane c) { return _mm256_fmadd_ps(a, b, c); }
LANE_FN lane lane_sqrt(lane x) { return _mm256_sqrt_ps(x); }
LANE_FN lane lane_min(lane a, lane b) { return _mm256_min_ps(a, b); }
LANE_FN lane lane_max(lane a, lane b) { return _mm256_max_ps(a, b); }

LANE_FN ulane ulane_max(ulane a, ulane b) {
    return (ulane)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

LANE_FN float lane_sum(lane x) {
    x += _mm256_permute2f128_ps(x, x, 1);
    x += _mm256_permute_ps(x, 0x4E);
    return x[0] + x[1];
}

LANE_FN float lane_largest(lane x) {
    x = lane_max(x, _mm256_permute2f128_ps(x, x, 1));
    x = lane_max(x, _mm256_permute_ps(x, 0x4E));
    return lane_max(x, _mm256_permute_ps(x, 0xB1))[0];
}

#include "math/exp2.h"
#include "math/round.h"

LANE_FN lane lane_exp2(lane x) { return exp2_by_parts(x); }
LANE_FN ulane whole_words(halves x) { return (ulane)_mm256_cvtepu16_epi32((__m128i)x); }
LANE_FN lane widen_fp16(halves x) { return _mm256_cvtph_ps((__m128i)x); }
LANE_FN lane widen_bf16(halves x) { return bf16_to_fp32(whole_words(x)); }
LANE_FN halves narrow_fp16(lane x) { return (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

LANE_FN halves low_halves(ulane x) {
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                    _mm256_extracti128_si256((__m256i)x, 1));
}

LANE_FN halves narrow_bf16(lane x) { return low_halves(round_to_nearest(x, HST_BF16)); }

LANE_FN halves load_bytes(const uint8_t *from, int64_t n) {
    return (halves)_mm_cvtepu8_epi16(_mm_cvtsi64_si128((int64_t)load_octets(from, n)));
}

LANE_FN void store_bytes(uint8_t *to, int64_t n, ulane x) {
    store_octets(to, n,
                 _mm_cvtsi128_si64(_mm_packus_epi16((__m128i)low_halves(x), _mm_setzero_si128())));
}

LANE_FN void stream_lane(void *to, lane x) { _mm256_stream_ps(to, x); }
LANE_FN void finish_streaming(void) { _mm_sfence(); }

LANE_FN void lane_transpose(lane rows[LANES]) {
    lane pairs[LANES], quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL
    for (int i = 0; i < LANES; i += 2) {
        int first = (i & 4) + (i >> 1 & 1);
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
    }
    UNROLL
    for (int i = 0; i < LANES / 2; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

#endif
