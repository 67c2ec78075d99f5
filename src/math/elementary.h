/* exp, log and sigmoid, each within a few units of the last place over the whole range. */
#ifndef HST_MATH_ELEMENTARY_H
#define HST_MATH_ELEMENTARY_H

#include "math/exp2.h"

#include <math.h>

#define LOG2_E 1.44269504F
/* ln 2 in two parts. The first has so few bits that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62ep-1F
#define LN2_LOW 3.19461849e-5F

LANE_FN lane magnitude_of(lane x) { return lane_from_bits(lane_bits(x) & 0x7FFFFFFFU); }
LANE_FN lane_mask is_finite(lane size) { return lane_less(size, lane_of(INFINITY)); }

/* An inf stays one, so that clipping cannot hide an overflow. */
LANE_FN lane clip_finite(lane x, float limit) {
    return lane_select(is_finite(magnitude_of(x)), clamp(x, -limit, limit), x);
}

LANE_FN lane lane_exp(lane x) {
    x = clamp(x, -110.0F, 90.0F);
    lane n = nearest_integer(x * LOG2_E);
    lane rest = (x - n * LN2_HIGH) - n * LN2_LOW;
    return times_power_of_two(exp2_of_fraction(rest * LOG2_E), n);
}

LANE_FN lane lane_log(lane x) {
    lane_mask is_subnormal = lane_less(x, lane_of(0x1p-126F));
    ulane bits = lane_bits(lane_select(is_subnormal, x * 0x1p24F, x));

    /* x = m * 2^n, with m between sqrt(1/2) and sqrt(2). */
    const uint32_t sqrt_half = 0x3F3504F3U;
    bits = bits + (0x3F800000U - sqrt_half);
    lane n = lane_from_int(bits >> 23U) - lane_select(is_subnormal, lane_of(151), lane_of(127));
    lane m = lane_from_bits((bits & 0x7FFFFFU) + sqrt_half);

    /* log m = 2 atanh s, whose series is short because |s| < 0.18. */
    lane s = (m - 1.0F) / (m + 1.0F), s2 = s * s;
    lane series = lane_fma(s2, lane_of(2.0F / 9), lane_of(2.0F / 7));
    series = lane_fma(s2, series, lane_of(2.0F / 5));
    series = lane_fma(s2, series, lane_of(2.0F / 3));
    lane y = n * LN2_HIGH + lane_fma(s, lane_fma(s2, series, lane_of(2)), n * LN2_LOW);

    y = lane_select(lane_less(x, lane_of(INFINITY)), y, x);
    y = lane_select(lane_equal(x, lane_of(0)), lane_of(-INFINITY), y);
    return lane_select(lane_less(x, lane_of(0)), lane_of(NAN), y);
}

LANE_FN lane lane_sigmoid(lane x) { return 1.0F / (1.0F + lane_exp(-x)); }

/* exp(x - peak) for softmax, where the terms that lose accuracy are too small to matter. */
LANE_FN lane exp_below(lane x, float peak) { return lane_exp2((x - peak) * LOG2_E); }

#endif
