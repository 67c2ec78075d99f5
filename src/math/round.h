/* Conversions between fp32 and the 16-bit formats, whose bits sit in the low half of a ulane. They
 * round to nearest-even, keep subnormals and -0, and turn NaN into a quiet NaN.
 *
 * Like every header in this folder, this one expects a lane header to have been included. */
#ifndef HST_MATH_ROUND_H
#define HST_MATH_ROUND_H

/* Adding just under half of the last kept place, plus that place's own bit, sends ties to even. */
LANE_FN ulane shift_to_nearest_even(ulane bits, unsigned dropped) {
    return (bits + ((1U << (dropped - 1)) - 1U) + ((bits >> dropped) & 1U)) >> dropped;
}

LANE_FN lane bf16_to_fp32(ulane bits) { return lane_from_bits(bits << 16U); }

LANE_FN ulane fp32_to_bf16(lane x) {
    ulane bits = lane_bits(x);
    return ulane_select(lane_equal(x, x), shift_to_nearest_even(bits, 16), (bits >> 16U) | 0x40U);
}

/* The exponent biases, 127 and 15, differ by this much, in fp32's exponent field. */
#define FP16_REBIAS (112U << 23)

LANE_FN lane fp16_to_fp32(ulane bits) {
    ulane magnitude = bits & 0x7FFFU;
    ulane wide = (magnitude << 13U) + FP16_REBIAS;
    wide = ulane_select(ulane_less(magnitude, ulane_of(0x7C00U)), wide, wide + FP16_REBIAS);
    wide = ulane_select(ulane_less(ulane_of(0x7C00U), magnitude), wide | 0x400000U, wide);
    ulane subnormal = lane_bits(lane_from_int(magnitude) * 0x1p-24F);
    wide = ulane_select(ulane_less(magnitude, ulane_of(0x400U)), subnormal, wide);
    return lane_from_bits(wide | ((bits & 0x8000U) << 16U));
}

LANE_FN ulane fp32_to_fp16(lane x) {
    ulane magnitude = lane_bits(x) & 0x7FFFFFFFU;
    lane size = lane_from_bits(magnitude);
    ulane narrow = shift_to_nearest_even(magnitude - FP16_REBIAS, 13);
    /* The last place of 0.5 is worth 2^-24, fp16's smallest step, so the adder does the rounding.
     */
    ulane subnormal = lane_bits(size + 0.5F) - lane_bits(lane_of(0.5F));
    narrow = ulane_select(lane_less(size, lane_of(0x1p-14F)), subnormal, narrow);
    narrow = ulane_select(lane_less(size, lane_of(65536.0F)), narrow, ulane_of(0x7C00U));
    narrow = ulane_select(lane_equal(x, x), narrow, ((magnitude >> 13U) & 0x3FFU) | 0x7E00U);
    return narrow | ((lane_bits(x) >> 16U) & 0x8000U);
}

#endif
