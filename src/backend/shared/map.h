/* The elementwise ops, and how a strided array is read and written. */
#ifndef HST_BACKEND_SHARED_MAP_H
#define HST_BACKEND_SHARED_MAP_H

#include "backend/shared/access.h"
#include "math/gelu.h"
#include "math/random.h"

/* `position` is the first lane's index in row-major order. */
LANE_FN lane map_formula(map_op op, const lane *x, const float *constants, uint64_t key,
                         int64_t position) {
    switch (op) {
    case MAP_FILL: return lane_of(constants[0]);
    case MAP_POSITION: return lane_from_int(lane_positions() + (uint32_t)position);
    case MAP_NORMAL: return random_normal(key, position) * constants[0];
    case MAP_COPY: return x[0];
    case MAP_AFFINE: return x[0] * constants[0] + constants[1];
    case MAP_CLIP: return clip_finite(x[0], constants[0]);
    case MAP_DROPOUT: return x[0] * dropout_factor(key, position, constants[0]);
    case MAP_EXP: return lane_exp(x[0]);
    case MAP_LOG: return lane_log(x[0]);
    case MAP_SQRT: return lane_sqrt(x[0]);
    case MAP_SIGMOID: return lane_sigmoid(x[0]);
    case MAP_GELU: return gelu(x[0]);
    case MAP_AXPY: return x[0] * constants[0] + x[1];
    case MAP_ADD: return x[0] + x[1];
    case MAP_SUB: return x[0] - x[1];
    case MAP_MUL: return x[0] * x[1];
    case MAP_DIV: return x[0] / x[1];
    case MAP_LESS: return lane_select(lane_less(x[0], x[1]), lane_of(1), lane_of(0));
    case MAP_WHERE: return lane_select(lane_equal(x[0], lane_of(0)), x[2], x[1]);
    }
    return lane_of(NAN);
}

/* One row of a strided array: its last axis. */
typedef struct {
    buffer start;
    int64_t stride;
} strided_row;

typedef struct {
    strided_row out, in[MAP_INPUTS];
} map_row;

LANE_FN strided_row row_of(const strided *array, int64_t offset, int rank) {
    strided_row row = {buffer_from(buffer_of(array->data, array->dtype), offset),
                       array->strides[rank - 1]};
    return row;
}

LANE_FN map_row map_row_at(const map_args *a, int inputs, int64_t row) {
    int64_t out = 0, in[MAP_INPUTS] = {0};
    for (int axis = a->shape.rank - 2; axis >= 0; axis--) {
        int64_t index = axis ? row % a->shape.dims[axis] : row;
        if (axis) row /= a->shape.dims[axis];
        out += index * a->out.strides[axis];
        for (int i = 0; i < inputs; i++) in[i] += index * a->in[i].strides[axis];
    }
    map_row rows;
    rows.out = row_of(&a->out, out, a->shape.rank);
    for (int i = 0; i < inputs; i++) rows.in[i] = row_of(&a->in[i], in[i], a->shape.rank);
    return rows;
}

LANE_FN lane load_number(buffer from, int64_t index, int64_t n) {
    if (from.dtype != HST_I32) return lane_load(from, index, n);
    return lane_from_int(lane_bits(load_floats((const float *)from.data + index, n)));
}

LANE_FN lane strided_load(strided_row row, int64_t column, int64_t n) {
    if (row.stride == 1) return load_number(row.start, column, n);
    lane x = lane_of(load_number(row.start, column * row.stride, 1)[0]);
    if (row.stride == 0) return x;
    for (int i = 1; i < LANES; i++)
        if (i < n) x[i] = load_number(row.start, (column + i) * row.stride, 1)[0];
    return x;
}

LANE_FN void strided_store(strided_row row, int64_t column, int64_t n, lane x) {
    if (row.stride == 1) {
        lane_store(row.start, column, n, x);
        return;
    }
    for (int i = 0; i < LANES; i++)
        if (i < n) lane_store(row.start, (column + i) * row.stride, 1, lane_of(x[i]));
}

/* One lane of one row, which starts at `origin` in row-major order. */
LANE_FN void map_lane(map_op op, int inputs, map_row row, const float *constants, uint64_t key,
                      int64_t origin, int64_t column, int64_t n) {
    lane x[MAP_INPUTS] = {lane_of(0), lane_of(0), lane_of(0)};
    UNROLL
    for (int i = 0; i < inputs; i++) x[i] = strided_load(row.in[i], column, n);
    strided_store(row.out, column, n, map_formula(op, x, constants, key, origin + column));
}

#endif
