/* How a reduction starts and takes in one more value. */
#ifndef HST_BACKEND_SHARED_REDUCE_H
#define HST_BACKEND_SHARED_REDUCE_H

#include "backend/shared/access.h"

LANE_FN float reduce_start(reduce_op op) { return op == REDUCE_SUM ? 0 : -INFINITY; }

LANE_FN lane reduce_step(reduce_op op, lane so_far, lane x) {
    if (op == REDUCE_SUM) return so_far + x;
    return lane_select(lane_equal(x, x), lane_max(x, so_far), x);
}

/* The result over all of one lane's elements, in each of them. */
LANE_FN lane reduce_across(reduce_op op, lane x) {
    if (op == REDUCE_SUM) return lane_of(lane_sum(x));
    lane result = x;
    for (int i = 0; i < LANES; i++) result = reduce_step(op, result, lane_of(x[i]));
    return result;
}

#endif
