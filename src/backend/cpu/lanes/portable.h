/* Plain C on four lanes, which the compiler maps to whatever vectors the baseline has. */
#ifndef HST_LANES_PORTABLE_H
#define HST_LANES_PORTABLE_H

enum { LANES = 4, TILE_VECTORS = 2 };

#include "backend/cpu/lanes/vector.h"

#include "backend/cpu/lanes/unmasked.h"

/* Rounds twice: without the instruction, a true fma is a library call for each element. */
LANE_FN lane lane_fma(lane a, lane b, lane c) { return a * b + c; }
LANE_FN lane lane_min(lane a, lane b) { return lane_select(a < b, a, b); }
LANE_FN lane lane_max(lane a, lane b) { return lane_select(a > b, a, b); }
LANE_FN ulane ulane_max(ulane a, ulane b) { return ulane_select(a > b, a, b); }
LANE_FN float lane_sum(lane x) { return (x[0] + x[2]) + (x[1] + x[3]); }

LANE_FN lane lane_sqrt(lane x) {
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
}

LANE_FN float lane_largest(lane x) {
    x = lane_max(x, (lane){x[2], x[3], x[0], x[1]});
    return x[0] > x[1] ? x[0] : x[1];
}

#include "math/exp2.h"
#include "math/round.h"

LANE_FN lane lane_exp2(lane x) { return exp2_by_parts(x); }
LANE_FN ulane whole_words(halves x) { return __builtin_convertvector(x, ulane); }
LANE_FN lane widen_fp16(halves x) { return fp16_to_fp32(whole_words(x)); }
LANE_FN lane widen_bf16(halves x) { return bf16_to_fp32(whole_words(x)); }
LANE_FN halves low_halves(ulane x) { return __builtin_convertvector(x, halves); }
LANE_FN halves narrow_fp16(lane x) { return low_halves(round_to_nearest(x, HST_FP16)); }
LANE_FN halves narrow_bf16(lane x) { return low_halves(round_to_nearest(x, HST_BF16)); }

LANE_FN halves load_bytes(const uint8_t *from, int64_t n) {
    const uint64_t octets = load_octets(from, n);
    return (halves){octets & 0xFF, octets >> 8 & 0xFF, octets >> 16 & 0xFF, octets >> 24 & 0xFF};
}

LANE_FN void store_bytes(uint8_t *to, int64_t n, ulane x) {
    store_octets(to, n, x[0] | x[1] << 8 | x[2] << 16 | x[3] << 24);
}

LANE_FN void stream_lane(void *to, lane x) { *(lane *)to = x; }
LANE_FN void finish_streaming(void) {}

LANE_FN void lane_transpose(lane rows[LANES]) {
    lane a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    for (int i = 0; i < LANES; i++) rows[i] = (lane){a[i], b[i], c[i], d[i]};
}

#endif
