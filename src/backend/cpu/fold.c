#include "backend/cpu/loops.h"

#include "backend/shared/fold.h"

/* Several sums side by side, so that each addition need not wait for the last. */
enum { CHAINS = 4 };

LANE_FN lane fold_next(fold_op op, bool paired, lane so_far, buffer x, buffer y, float factor,
                       int64_t i, int64_t n) {
#if HAS_PAIR_DOT
    if (paired)
        return pair_dot(load_pairs((uint16_t *)x.data + i, n),
                        load_pairs((uint16_t *)y.data + i, n), so_far);
#endif
    (void)paired;
    return fold_lane(op, so_far, x, y, factor, i, n);
}

LANE_FN float fold_with(fold_op op, buffer x, buffer y, float factor, int64_t count) {
    const bool paired =
        HAS_PAIR_DOT && op == FOLD_DOT && x.dtype == HST_BF16 && y.dtype == HST_BF16;
    const int64_t step = paired ? 2 * LANES : LANES;
    lane sums[CHAINS] = {0};
    int64_t i = 0;
    for (; i + CHAINS * step <= count; i += CHAINS * step) {

        UNROLL
        for (int chain = 0; chain < CHAINS; chain++)
            sums[chain] = fold_next(op, paired, sums[chain], x, y, factor, i + chain * step, step);
    }
    for (; i < count; i += step)
        sums[0] = fold_next(op, paired, sums[0], x, y, factor, i, count - i);
    return fold_across(op, fold_combine(op, fold_combine(op, sums[0], sums[1]),
                                        fold_combine(op, sums[2], sums[3])));
}

LANE_FN float fold_dtype(hst_dtype dtype, fold_op op, buffer x, buffer y, float factor,
                         int64_t count) {
    x.dtype = dtype;
    if (op == FOLD_SUM) return fold_with(FOLD_SUM, x, x, 1, count);
    if (op == FOLD_LARGEST) return fold_with(FOLD_LARGEST, x, x, 1, count);
    if (op == FOLD_SQUARES && factor != 1) return fold_with(FOLD_SQUARES, x, x, factor, count);
    if (op == FOLD_SQUARES) return fold_with(FOLD_DOT, x, x, 1, count);
    if (y.dtype == dtype) return fold_with(FOLD_DOT, x, buffer_of(y.data, dtype), 1, count);
    return fold_with(FOLD_DOT, x, y, 1, count);
}

float ISA(fold_run)(fold_op op, buffer x, buffer y, float factor, int64_t count) {
    return WITH_CONSTANT_DTYPE(x.dtype, fold_dtype, op, x, y, factor, count);
}

static int64_t pieces_per_task(const fold_args *a) {
    return LIGHT_TASK_ELEMENTS / min64(a->columns, FOLD_PIECE);
}

static void fold_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const fold_args *a = argument;
    const int64_t per_row = ceil_div(a->columns, FOLD_PIECE);
    const span pieces = span_of(task, pieces_per_task(a), a->rows * per_row);
    for (int64_t piece = pieces.first; piece < pieces.end; piece++) {
        const span columns = span_of(piece % per_row, FOLD_PIECE, a->columns);
        a->results[piece] = ISA(fold_run)(a->op, matrix_at(a->x, piece / per_row, columns.first),
                                          matrix_at(a->y, piece / per_row, columns.first),
                                          a->factor, columns.end - columns.first);
    }
}

hst_status ISA(fold)(hst_device *device, const fold_args *a) {
    hst_parallel_for(&device->threads,
                     ceil_div(a->rows * ceil_div(a->columns, FOLD_PIECE), pieces_per_task(a)),
                     fold_task, a);
    return HST_OK;
}
