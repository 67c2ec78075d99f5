#include "backend/cpu/loops.h"

#include "math/elementary.h"

LANE_FN void score_row(hst_dtype dtype, const cross_entropy_args *a, int64_t row) {
    const buffer logits = buffer_from((buffer){a->logits.data, dtype}, row * a->row_stride);
    const int64_t classes = a->classes, label = a->labels[row];

    lane peaks = lane_of(-INFINITY), sums = lane_of(0);
    FOR_LANES (i, n, classes)
        peaks = lane_max(peaks, first_lanes(lane_load(logits, i, n), n, -INFINITY));
    const float peak = lane_largest(peaks), chosen = scalar_load(logits, label);
    FOR_LANES (i, n, classes) sums += first_lanes(exp_below(lane_load(logits, i, n), peak), n, 0);
    const float sum = lane_sum(sums);
    a->losses[row] = logf(sum) + (peak - chosen);
    if (a->factor == 0) return;

    const float factor = a->factor, share = factor / sum;
    FOR_LANES (i, n, classes)
        lane_store(logits, i, n, exp_below(lane_load(logits, i, n), peak) * share);
    lane_store(logits, label, 1, exp_below(lane_of(chosen), peak) * share - factor);
}

static void score_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const cross_entropy_args *a = argument;
    span rows = span_of(task, rows_per_task(a->classes), a->rows);
    for (int64_t row = rows.first; row < rows.end; row++)
        WITH_CONSTANT_DTYPE(a->logits.dtype, score_row, a, row);
}

hst_status ISA(cross_entropy)(hst_device *device, const cross_entropy_args *a) {
    HST_TRY(ISA(check_indices)(a->labels, a->rows, a->classes));
    hst_parallel_for(&device->threads, ceil_div(a->rows, rows_per_task(a->classes)), score_task, a);
    return HST_OK;
}
