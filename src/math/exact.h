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

/* Given the nearest value, its last bit and what it leaves over: what to add to its bits, 1, -1 or
 * 0, to round another way. `gaps` are from it to its neighbours toward zero and away from it. */
SCALAR_FN int32_t rounding_step(hst_rounding mode, double nearest, int32_t last_bit, double rest,
                                const double gaps[2], float uniform) {
    const double outward = rest * copysign(1.0, nearest);
    const int32_t down = outward < 0 ? -1 : 0, up = outward > 0 ? 1 : 0;
    if (mode == HST_STOCHASTIC) return uniform < fabs(rest / gaps[up]) ? down + up : 0;
    if (mode == ROUND_TO_ODD) return (down + up) & (last_bit - 1);
    return mode == HST_TOWARD_ZERO ? down : 0;
}

#define BIT_CAST(name, To, From)                                                                   \
    SCALAR_FN To name(From from) {                                                                 \
        To to;                                                                                     \
        memcpy(&to, &from, sizeof to);                                                             \
        return to;                                                                                 \
    }
BIT_CAST(bits_of_fp32, uint32_t, float)
BIT_CAST(fp32_with_bits, float, uint32_t)
BIT_CAST(bits_of_fp64, uint64_t, double)
BIT_CAST(fp64_with_bits, double, uint64_t)

SCALAR_FN float fp64_to_fp32(double x, hst_rounding mode, float uniform) {
    const float nearest = (float)x;
    const uint32_t bits = bits_of_fp32(nearest);
    const double rest = fabs(x) < 0x1p128 ? x - nearest : 0;
    const double gaps[2] = {(double)fp32_with_bits(bits - 1) - nearest,
                            (double)fp32_with_bits(bits + 1) - nearest};
    return fp32_with_bits(bits +
                          rounding_step(mode, nearest, (int32_t)(bits & 1), rest, gaps, uniform));
}

SCALAR_FN double i64_to_fp64(int64_t x, hst_rounding mode, float uniform) {
    const double high = (double)(x & ~(int64_t)0x7FF), low = (double)(x & 0x7FF); /* both exact */
    const double nearest = high + low, rest = (high - nearest) + low;
    const uint64_t bits = bits_of_fp64(nearest);
    const double gaps[2] = {fp64_with_bits(bits - 1) - nearest, fp64_with_bits(bits + 1) - nearest};
    return fp64_with_bits(bits +
                          rounding_step(mode, nearest, (int32_t)(bits & 1), rest, gaps, uniform));
}

SCALAR_FN double round_to_whole(double x, hst_rounding mode, float uniform) {
    if (mode == HST_STOCHASTIC) return floor(x) + (uniform < x - floor(x));
    return mode == HST_TOWARD_ZERO ? trunc(x) : rint(x);
}

/* NaN passes through. */
SCALAR_FN double clamp_to(double x, hst_limits limits) {
    x = limits.lowest > x ? limits.lowest : x;
    return limits.largest < x ? limits.largest : x;
}

#endif
