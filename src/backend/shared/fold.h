/* One lane's contribution to a fold. */
#ifndef HST_BACKEND_SHARED_FOLD_H
#define HST_BACKEND_SHARED_FOLD_H

#include "backend/shared/access.h"
#include "math/elementary.h"

LANE_FN lane fold_combine(fold_op op, lane a, lane b) {
    if (op != FOLD_LARGEST) return a + b;
    /* Magnitudes are in the order of their bits, with NaN above all. */
    return lane_from_bits(ulane_max(lane_bits(a), lane_bits(b)));
}

LANE_FN lane fold_lane(fold_op op, lane so_far, buffer x, buffer y, float factor, int64_t i,
                       int64_t n) {
    const lane value = lane_load(x, i, n);
    if (op == FOLD_DOT) return lane_fma(value, lane_load(y, i, n), so_far);
    if (op == FOLD_SQUARES) return lane_fma(value * factor, value * factor, so_far);
    return fold_combine(op, so_far, op == FOLD_SUM ? value : magnitude_of(value));
}

LANE_FN float fold_across(fold_op op, lane x) {
    if (op != FOLD_LARGEST) return lane_sum(x);
    lane largest = x;
    for (int i = 0; i < LANES; i++) largest = fold_combine(op, largest, lane_of(x[i]));
    return largest[0];
}

#endif
