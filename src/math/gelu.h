/* GELU in its tanh form. As (1 + tanh u) / 2 = sigmoid(2u), it is x * sigmoid(x * (a + b x^2)). */
#ifndef HST_MATH_GELU_H
#define HST_MATH_GELU_H

#include "math/constants.h"
#include "math/elementary.h"

LANE_FN lane gelu_gate(lane x) {
    lane rate = lane_fma(x * x, lane_of(-GELU_B * LOG2_E), lane_of(-GELU_A * LOG2_E));
    return lane_reciprocal(1.0F + lane_exp2(x * rate));
}

LANE_FN lane gelu(lane x) { return x * gelu_gate(x); }

LANE_FN lane gelu_slope(lane x) {
    x = clamp(x, -GELU_FLAT, GELU_FLAT);
    lane gate = gelu_gate(x);
    lane steepness = x * lane_fma(x * x, lane_of(3 * GELU_B), lane_of(GELU_A));
    return lane_fma(gate * (1.0F - gate), steepness, gate);
}

#endif
