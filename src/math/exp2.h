/* 2^x, for instruction sets that lack it. The pieces also serve exp. */
#ifndef HST_MATH_EXP2_H
#define HST_MATH_EXP2_H

/* NaN passes through, as lane_min and lane_max return their second argument if either is one. */
LANE_FN lane clamp(lane x, float low, float high) {
    return lane_min(lane_of(high), lane_max(lane_of(low), x));
}

/* Adding 1.5 * 2^23 pushes the fraction out, and leaves the integer in the low bits. */
#define INTEGER_SHIFTER 0x1.8p23F

LANE_FN lane nearest_integer(lane x) { return (x + INTEGER_SHIFTER) - INTEGER_SHIFTER; }

LANE_FN lane power_of_two(lane n) {
    return lane_from_bits((lane_bits(n + INTEGER_SHIFTER) + 127U) << 23U);
}

/* x * 2^n for whole n in [-252, 252]: in two halves, so that each factor is a normal number. */
LANE_FN lane times_power_of_two(lane x, lane n) {
    lane half = nearest_integer(n * 0.5F);
    return x * power_of_two(half) * power_of_two(n - half);
}

/* 2^f for |f| <= 1/2: a minimax fit with a relative error of 1e-7. */
LANE_FN lane exp2_of_fraction(lane f) {
    lane p = lane_of(0.00132647272F);
    p = lane_fma(p, f, lane_of(0.00967151281F));
    p = lane_fma(p, f, lane_of(0.0555073374F));
    p = lane_fma(p, f, lane_of(0.240222421F));
    p = lane_fma(p, f, lane_of(0.693146978F));
    return lane_fma(p, f, lane_of(1.0F));
}

LANE_FN lane exp2_by_parts(lane x) {
    x = clamp(x, -160.0F, 130.0F);
    lane n = nearest_integer(x);
    return times_power_of_two(exp2_of_fraction(x - n), n);
}

#endif
