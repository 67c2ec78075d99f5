/* SGD, Adam (Kingma and Ba) and AdamW (Loshchilov and Hutter), and the compact forms of their
 * state. */
#ifndef HST_MATH_UPDATE_H
#define HST_MATH_UPDATE_H

#include "math/decision.h"
#include "math/round.h"

/* Moves the moments on, and returns what to add to the weight. */
LANE_FN lane weight_change(bool is_sgd, lane weight, lane gradient, lane *mean, lane *square,
                           const update_factors *k) {
    gradient = lane_fma(weight, lane_of(k->coupled_decay), gradient);
    *mean = lane_fma(gradient, lane_of(k->mean_rate), *mean * k->mean_keep);
    if (is_sgd)
        return lane_fma(gradient, lane_of(k->gradient_share), *mean * k->mean_share) *
               -k->step_size;
    *square = lane_fma(gradient * k->square_rate, gradient, *square * k->square_keep);
    const lane spread =
        lane_fma(lane_sqrt(*square), lane_of(k->square_debias), lane_of(k->epsilon));
    return lane_fma(*mean / spread, lane_of(-k->step_size), weight * -k->decoupled_decay);
}

/* ---- Split weights. The bf16 half is the master plus half a step, cut short, so that it is the
 * nearest bf16 with ties away from zero. The other half is the rest of that sum, less the half
 * step, so that zeros mean no remainder. */

LANE_FN ulane split_high(lane master) {
    /* The sum would carry some NaNs into the sign. */
    return ulane_select(lane_equal(master, master), (lane_bits(master) + 0x8000U) >> 16U,
                        ulane_of(0x7FC0));
}
LANE_FN ulane split_low(lane master) { return lane_bits(master) & 0xFFFFU; }

LANE_FN lane join_split(lane high, ulane low) {
    const lane joined = lane_from_bits(lane_bits(high) + (low ^ 0x8000U) - 0x8000U);
    /* A weight overwritten with zero must not borrow from its sign. */
    return lane_select(lane_equal(joined, joined), joined, high);
}

/* ---- Moments in 8 bits. A value's top 11 bits after the sign, its exponent and three of its
 * fraction, are a code that grows with it. A block stores its codes less one base, which is set to
 * put the largest at the top of the range. As the base is a whole code, the values that can be
 * stored do not shift with it, and a value that has not changed is not rounded again.
 *
 * The mean has a sign and 7 bits, and is flushed under the base. The square has 8 bits, twice the
 * range in logs as its root needs, and is raised to the base, which can only shorten a step. */

enum { CODE_SHIFT = 20, TOP_MEAN_CODE = 127, TOP_SQUARE_CODE = 255 };

LANE_FN ulane moment_code(lane x, ulane noise) {
    return shift_rounding(lane_bits(x) & 0x7FFFFFFFU, CODE_SHIFT, HST_STOCHASTIC, noise);
}

SCALAR_FN uint32_t base_under(uint32_t largest_code, uint32_t top) {
    return largest_code > top ? largest_code - top : 0;
}
LANE_FN ulane above_base(ulane code, uint32_t base) {
    return ulane_max(code, ulane_of(base)) - base;
}

LANE_FN lane square_from(ulane byte, uint32_t base) {
    return lane_from_bits((byte + base) << (unsigned)CODE_SHIFT);
}

LANE_FN ulane mean_byte(lane mean, ulane code, uint32_t base) {
    return above_base(code, base) | (lane_bits(mean) >> 31U << 7U);
}

LANE_FN lane mean_from(ulane byte, uint32_t base) {
    const ulane code = byte & (unsigned)TOP_MEAN_CODE;
    const lane mean = lane_from_bits(lane_bits(square_from(code, base)) | (byte >> 7U << 31U));
    return lane_select(ulane_less(ulane_of(0), code), mean, lane_of(0));
}

#endif
