/* Reductions, a piece at a time. */
#ifndef HST_BACKEND_SHARED_REDUCE_H
#define HST_BACKEND_SHARED_REDUCE_H

#include "backend/shared/access.h"

LANE_FN float reduce_start(reduce_op op) { return op == REDUCE_SUM ? 0 : -INFINITY; }

LANE_FN lane reduce_step(reduce_op op, lane so_far, lane x) {
    if (op == REDUCE_SUM) return so_far + x;
    return lane_select(lane_equal(x, x), lane_max(x, so_far), x);
}

/* A piece is one segment of one lane's worth of columns, or of a row if there is no inner axis. */
typedef struct {
    int64_t in, out, count, columns;
} reduce_piece;

SCALAR_FN int64_t reduce_pieces(const reduce_args *a) {
    return a->outer * ceil_div(a->length, a->segment) * ceil_div(a->inner, LANES);
}

LANE_FN reduce_piece reduce_piece_at(const reduce_args *a, int64_t index) {
    const int64_t segments = ceil_div(a->length, a->segment), strips = ceil_div(a->inner, LANES);
    const int64_t column = index % strips * LANES, out_row = index / strips;
    const int64_t first = out_row % segments * a->segment;
    reduce_piece piece = {(out_row / segments * a->length + first) * a->inner + column,
                          out_row * a->inner + column, min64(a->segment, a->length - first),
                          min64(a->inner - column, LANES)};
    return piece;
}

/* A piece's result. A row can be split among a team, whose members' results are then combined. */
LANE_FN lane reduce_share(const reduce_args *a, reduce_piece piece, int64_t member, int64_t team) {
    const float start = reduce_start(a->op);
    lane result = lane_of(start);
    if (a->inner > 1) {
        for (int64_t i = 0; i < piece.count; i++)
            result = reduce_step(a->op, result,
                                 lane_load(a->in, piece.in + i * a->inner, piece.columns));
        return result;
    }
    for (int64_t i = member * LANES; i < piece.count; i += team * LANES) {
        const int64_t n = min64(piece.count - i, LANES);
        result =
            reduce_step(a->op, result, first_lanes(lane_load(a->in, piece.in + i, n), n, start));
    }
    if (a->op == REDUCE_SUM) return lane_of(lane_sum(result));
    lane largest = result;
    for (int i = 0; i < LANES; i++) largest = reduce_step(a->op, largest, lane_of(result[i]));
    return largest;
}

#endif
