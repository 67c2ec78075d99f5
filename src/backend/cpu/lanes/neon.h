/* NEON, as every aarch64 processor has it. */
#ifndef HST_LANES_NEON_H
#define HST_LANES_NEON_H

#include <arm_neon.h>

enum { LANES = 4, TILE_VECTORS = 4 };

#include "backend/cpu/lanes/vector.h"

#include "backend/cpu/lanes/unmasked.h"

LANE_FN lane lane_fma(lane a, lane b, lane c) { return vfmaq_f32(c, a, b); }
LANE_FN lane lane_sqrt(lane x) { return vsqrtq_f32(x); }
LANE_FN float lane_sum(lane x) { return vaddvq_f32(x); }
LANE_FN float lane_largest(lane x) { return vmaxvq_f32(x); }
LANE_FN ulane ulane_max(ulane a, ulane b) { return vmaxq_u32(a, b); }

/* Not the instructions, which return a NaN from either side. */
LANE_FN lane lane_min(lane a, lane b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
LANE_FN lane lane_max(lane a, lane b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }

#include "math/exp2.h"
#include "math/round.h"

LANE_FN lane lane_exp2(lane x) { return exp2_by_parts(x); }
LANE_FN halves low_halves(ulane x) { return vmovn_u32(x); }
LANE_FN ulane whole_words(halves x) { return vmovl_u16(x); }
LANE_FN lane widen_fp16(halves x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
LANE_FN lane widen_bf16(halves x) { return (lane)vshll_n_u16(x, 16); }
LANE_FN halves narrow_fp16(lane x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
LANE_FN halves narrow_bf16(lane x) { return low_halves(round_to_nearest(x, HST_BF16)); }

LANE_FN halves load_bytes(const uint8_t *from, int64_t n) {
    return vget_low_u16(vmovl_u8(vcreate_u8(load_octets(from, n))));
}

LANE_FN void store_bytes(uint8_t *to, int64_t n, ulane x) {
    store_octets(
        to, n,
        vget_lane_u64(vreinterpret_u64_u8(vmovn_u16(vcombine_u16(low_halves(x), low_halves(x)))),
                      0));
}

/* These processors notice by themselves when whole lines are being written. */
LANE_FN void stream_lane(void *to, lane x) { *(lane *)to = x; }
LANE_FN void finish_streaming(void) {}

LANE_FN void lane_transpose(lane rows[LANES]) {
    const lane a = vzip1q_f32(rows[0], rows[2]), b = vzip2q_f32(rows[0], rows[2]);
    const lane c = vzip1q_f32(rows[1], rows[3]), d = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(a, c), rows[1] = vzip2q_f32(a, c);
    rows[2] = vzip1q_f32(b, d), rows[3] = vzip2q_f32(b, d);
}

#endif
