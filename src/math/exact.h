/* Conversions of the types that fp32 cannot hold: fp64 and the integers. They pass through fp64. */
#ifndef HST_MATH_EXACT_H
#define HST_MATH_EXACT_H

#include "base/base.h"

#include <halfstep/cast.h>
#include <math.h>
#include <string.h>

/* For a result that will be rounded again to a narrower format. An odd last bit stands for all that
 * was dropped, so the two roundings give what a single one would. */
#define ROUND_TO_ODD ((hst_rounding)(HST_STOCHASTIC + 1))

/* Given the nearest value and what it leaves over: 1 or -1 if the neighbour on the other side of
 * the source has the next or the previous bits, and 0 if the source is exact. */
SCALAR_FN int other_side(double nearest, double rest) {
    const double outward = rest * copysign(1.0, nearest);
    return (outward > 0) - (outward < 0);
}

/* `share` is how far along the source is from the nearest value to that neighbour. */
SCALAR_FN bool takes_other_side(hst_rounding mode, int side, bool is_odd, double share,
                                float uniform) {
    if (mode == HST_TOWARD_ZERO) return side < 0;
    if (mode == HST_STOCHASTIC) return uniform < share;
    return mode == ROUND_TO_ODD && !is_odd;
}

SCALAR_FN float fp64_to_fp32(double x, hst_rounding mode, float uniform) {
    const float nearest = (float)x;
    const double rest = x - nearest;
    const int side = fabs(x) < 0x1p128 ? other_side(nearest, rest) : 0;
    int32_t bits;
    float other;
    memcpy(&bits, &nearest, sizeof bits);
    const int32_t other_bits = bits + side;
    memcpy(&other, &other_bits, sizeof other);
    return takes_other_side(mode, side, bits & 1, rest / ((double)other - nearest), uniform)
               ? other
               : nearest;
}

SCALAR_FN double i64_to_fp64(int64_t x, hst_rounding mode, float uniform) {
    const double high = (double)(x & ~(int64_t)0x7FF), low = (double)(x & 0x7FF); /* both exact */
    const double nearest = high + low, rest = (high - nearest) + low;
    const int side = other_side(nearest, rest);
    int64_t bits;
    double other;
    memcpy(&bits, &nearest, sizeof bits);
    const int64_t other_bits = bits + side;
    memcpy(&other, &other_bits, sizeof other);
    return takes_other_side(mode, side, bits & 1, rest / (other - nearest), uniform) ? other
                                                                                     : nearest;
}

SCALAR_FN double round_to_whole(double x, hst_rounding mode, float uniform) {
    if (mode == HST_STOCHASTIC) return floor(x) + (uniform < x - floor(x));
    return mode == HST_TOWARD_ZERO ? trunc(x) : rint(x);
}

/* NaN passes through. */
SCALAR_FN double clamp_to(double x, hst_limits limits) {
    return x < limits.lowest ? limits.lowest : x > limits.largest ? limits.largest : x;
}

#endif
