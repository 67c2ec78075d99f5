/* AdamW (Loshchilov and Hutter). */
#ifndef HST_MATH_ADAMW_H
#define HST_MATH_ADAMW_H

#include "math/decision.h"

LANE_FN lane adamw(lane weight, lane gradient, lane *mean, lane *square, const adamw_factors *k) {
    *mean = lane_fma(gradient, lane_of(k->mean_rate), *mean * k->mean_keep);
    *square = lane_fma(gradient * k->square_rate, gradient, *square * k->square_keep);
    lane spread = lane_fma(lane_sqrt(*square), lane_of(k->square_debias), lane_of(k->epsilon));
    return lane_fma(*mean / spread, lane_of(-k->step_size), weight * k->weight_keep);
}

#endif
