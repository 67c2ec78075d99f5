/* Conversions between fp32 and the narrower formats, whose bits sit at the low end of a ulane. They
 * keep subnormals and -0, and turn NaN into a quiet NaN.
 *
 * Like the other headers of lanes in this folder, this one expects a lane header before it. */
#ifndef HST_MATH_ROUND_H
#define HST_MATH_ROUND_H

#include <halfstep/cast.h>

typedef struct {
    unsigned sign_place, fraction_bits, bias;
    unsigned largest, overflow, nan; /* as bits */
} float_format;

LANE_FN float_format format_of(hst_dtype dtype) {
    const float_format fp16 = {15, 10, 15, 0x7BFF, 0x7C00, 0x7E00};
    const float_format bf16 = {15, 7, 127, 0x7F7F, 0x7F80, 0x7FC0};
    const float_format e4m3 = {7, 3, 7, 0x7E, 0x7F, 0x7F};
    const float_format e5m2 = {7, 2, 15, 0x7B, 0x7C, 0x7E};
    return dtype == HST_FP16 ? fp16 : dtype == HST_BF16 ? bf16 : dtype == HST_E4M3 ? e4m3 : e5m2;
}

LANE_FN lane two_to_the(unsigned biased_exponent) {
    return lane_from_bits(ulane_of(biased_exponent << 23));
}

/* Drops the low bits, after adding what makes that the rounding asked for. For nearest-even, just
 * under half of the last kept place, plus that place's own bit, sends ties to even. */
LANE_FN ulane shift_rounding(ulane bits, unsigned dropped, hst_rounding mode, ulane noise) {
    if (mode == HST_NEAREST_EVEN)
        bits = bits + ((1U << (dropped - 1)) - 1U) + ((bits >> dropped) & 1U);
    if (mode == HST_STOCHASTIC) bits = bits + (noise >> (32U - dropped));
    return bits >> dropped;
}

/* A magnitude under the format's smallest normal, as a count of its smallest steps. */
LANE_FN ulane subnormal_steps(lane size, float_format f, hst_rounding mode, ulane noise) {
    if (mode == HST_NEAREST_EVEN) {
        /* Added to a number whose last place is one such step, it is rounded by the adder. */
        const lane anchor = two_to_the(127 + 24 - f.bias - f.fraction_bits);
        return lane_bits(size + anchor) - lane_bits(anchor);
    }
    const ulane fixed_point =
        lane_to_int(lane_min(size * two_to_the(127 + 29 + f.bias), two_to_the(127 + 30)));
    return shift_rounding(fixed_point, 30 - f.fraction_bits, mode, noise);
}

/* `noise` is random bits, which only stochastic rounding uses. */
LANE_FN ulane round_to_format(lane x, hst_dtype dtype, hst_rounding mode, ulane noise) {
    const float_format f = format_of(dtype);
    const unsigned dropped = 23 - f.fraction_bits;
    /* bf16 has fp32's exponents, so its subnormals, its overflow and its sign need no care. */
    if (dtype == HST_BF16)
        return ulane_select(lane_equal(x, x), shift_rounding(lane_bits(x), dropped, mode, noise),
                            (lane_bits(x) >> dropped) | f.nan);

    const ulane magnitude = lane_bits(x) & 0x7FFFFFFFU;
    const lane size = lane_from_bits(magnitude);
    ulane code = shift_rounding(magnitude - ((127 - f.bias) << 23), dropped, mode, noise);
    code = ulane_select(lane_less(size, two_to_the(128 - f.bias)),
                        subnormal_steps(size, f, mode, noise), code);
    code = ulane_select(ulane_less(ulane_of(f.largest), code), ulane_of(f.overflow), code);
    code = ulane_select(lane_equal(x, x), code,
                        ((magnitude >> dropped) & ((1U << f.fraction_bits) - 1)) | f.nan);
    return code | (lane_bits(x) >> 31U << f.sign_place);
}

LANE_FN ulane round_to_nearest(lane x, hst_dtype dtype) {
    return round_to_format(x, dtype, HST_NEAREST_EVEN, ulane_of(0));
}

LANE_FN lane bf16_to_fp32(ulane bits) { return lane_from_bits(bits << 16U); }

LANE_FN lane fp16_to_fp32(ulane bits) {
    const unsigned rebias = (127U - 15) << 23;
    ulane magnitude = bits & 0x7FFFU;
    ulane wide = (magnitude << 13U) + rebias;
    wide = ulane_select(ulane_less(magnitude, ulane_of(0x7C00U)), wide, wide + rebias);
    wide = ulane_select(ulane_less(ulane_of(0x7C00U), magnitude), wide | 0x400000U, wide);
    ulane subnormal = lane_bits(lane_from_int(magnitude) * 0x1p-24F);
    wide = ulane_select(ulane_less(magnitude, ulane_of(0x400U)), subnormal, wide);
    return lane_from_bits(wide | ((bits & 0x8000U) << 16U));
}

/* The 8-bit formats are widened by way of fp16, which hardware converts. e5m2 is fp16's top half.
 */
LANE_FN halves e5m2_to_fp16(halves bits) { return bits << 8; }

/* Gives the value over 256, since the exponent keeps its bias of 7:
 *
 *   s eeee mmm   ->   s 0eeee mmm0000000
 *
 * Seven ones are NaN: one more carries into that 0, which completes fp16's exponent of ones. */
LANE_FN halves e4m3_to_small_fp16(halves bits) {
    const halves placed = (bits + (bits & 0x80)) << 7;
    return placed | ((placed + 0x80) & 0x4000);
}

#endif
