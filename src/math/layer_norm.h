/* Layer normalisation of one row, once its statistics are known. */
#ifndef HST_MATH_LAYER_NORM_H
#define HST_MATH_LAYER_NORM_H

#include "base/base.h"

#include <math.h>

SCALAR_FN float inverse_deviation(float variance, float epsilon) {
    return 1.0F / sqrtf(variance + epsilon);
}

LANE_FN lane normalized(lane x, float mean, float inverse) { return (x - mean) * inverse; }

/* `pull` is the output's gradient times the weight. The means are over the row: of the pull, and of
 * the pull times the normalized value. */
LANE_FN lane layer_norm_gradient(lane pull, lane normal, float mean_pull, float mean_aligned,
                                 float inverse) {
    return (pull - lane_fma(normal, lane_of(mean_aligned), lane_of(mean_pull))) * inverse;
}

#endif
