/* Folds and elementwise operations on arrays. */
#include "numeric/arrays.h"

#include <halfstep/vector.h>

/* Gives an array contiguous rows, in a copy if it must. */
static hst_status gather_rows(hst_device *device, hst_array *x, block **copy) {
    if (x->column_stride == 1 || x->columns == 1) return HST_OK;
    *copy = device_take(device, count_in(x) * element_bytes(x->dtype));
    if (!*copy) return HST_OUT_OF_MEMORY;
    const hst_array from = *x;
    *x = hst_matrix((*copy)->data, from.dtype, from.rows, from.columns);
    x->device = from.device;
    return hst_cast(*x, from, NULL);
}

static hst_status fold_rows(hst_device *device, fold_args args, block **results) {
    const size_t bytes = args.rows * ceil_div(args.columns, FOLD_PIECE) * sizeof(float);
    *results = hst_pool_take(&device->on_host, bytes);
    block *pieces = *results ? device_take(device, bytes) : NULL;
    if (!pieces) return HST_OUT_OF_MEMORY;
    args.results = pieces->data;
    hst_status status = device->kernels->fold(device, &args);
    if (status == HST_OK)
        status = device->kernels->download(device, (*results)->data, pieces->data, bytes);
    hst_pool_give(pieces);
    return status;
}

hst_status hst_fold_pieces(hst_device *device, fold_op op, hst_array x, hst_array y, float factor,
                           block **results) {
    block *copies[2] = {NULL, NULL};
    *results = NULL;
    hst_status status = gather_rows(device, &x, &copies[0]);
    if (op != FOLD_DOT) y = x;
    if (status == HST_OK) status = gather_rows(device, &y, &copies[1]);
    if (status == HST_OK)
        status = fold_rows(device,
                           (fold_args){op, x.rows, x.columns, matrix_in(&x), matrix_in(&y), factor},
                           results);
    hst_pool_give(copies[0]);
    hst_pool_give(copies[1]);
    return status;
}

static hst_status fold(const char *name, fold_op op, hst_array x, hst_array y, float factor,
                       double *result) {
    array_call call;
    HST_TRY(hst_begin_call(&call, name, &x, is_computable));
    if (op == FOLD_DOT) HST_TRY(hst_check_alike(&call, &y, is_computable));
    *result = 0;
    if (count_in(&x) == 0) return HST_OK;

    hst_array both[2] = {x, y};
    hst_simplify(both, 2, true);
    block *pieces;
    const hst_status status = hst_fold_pieces(call.device, op, both[0], both[1], factor, &pieces);
    double total = 0;
    for (int64_t i = 0, count = both[0].rows * ceil_div(both[0].columns, FOLD_PIECE);
         status == HST_OK && i < count; i++) {
        const float piece = ((const float *)pieces->data)[i];
        total = op == FOLD_LARGEST ? larger(total, piece) : total + piece;
    }
    hst_pool_give(pieces);
    *result = status == HST_OK ? total : NAN;
    return status;
}

hst_status hst_dot(hst_array x, hst_array y, double *result) {
    return fold("dot", FOLD_DOT, x, y, 1, result);
}
hst_status hst_total(hst_array x, double *result) {
    return fold("total", FOLD_SUM, x, x, 1, result);
}

hst_status hst_largest_magnitude(hst_array x, double *result) {
    return fold("largest_magnitude", FOLD_LARGEST, x, x, 1, result);
}

hst_status hst_norm(hst_array x, double *result) {
    HST_TRY(fold("norm", FOLD_SQUARES, x, x, 1, result));
    const double factor = factor_for_squares(*result);
    if (factor != 1) HST_TRY(fold("norm", FOLD_SQUARES, x, x, (float)factor, result));
    *result = sqrt(*result) / factor;
    return HST_OK;
}

hst_status hst_all_finite(hst_array x, bool *result) {
    double largest = NAN;
    const hst_status status = fold("all_finite", FOLD_LARGEST, x, x, 1, &largest);
    *result = isfinite(largest);
    return status;
}

hst_status hst_map_arrays(const char *name, map_op op, float alpha, hst_array *arrays, int inputs) {
    array_call call;
    HST_TRY(hst_begin_call(&call, name, &arrays[0], is_computable));
    for (int i = 1; i <= inputs; i++) {
        HST_TRY(hst_check_alike(&call, &arrays[i], is_computable));
        HST_TRY(hst_check_output(&call, &arrays[0], &arrays[i], true));
    }
    if (count_in(arrays) == 0) return HST_OK;
    hst_simplify(arrays, 1 + inputs, true);
    /* Adding -0 changes no value, not even -0. */
    map_args args = {op, {2, {arrays->rows, arrays->columns}}, .constants = {alpha, -0.0F}};
    for (int i = 0; i <= inputs; i++)
        *(i ? &args.in[i - 1] : &args.out) = (strided){
            arrays[i].data, arrays[i].dtype, {arrays[i].row_stride, arrays[i].column_stride}};
    return call.device->kernels->map(call.device, &args);
}

hst_status hst_axpy(hst_array y, float alpha, hst_array x) {
    return hst_map_arrays("axpy", MAP_AXPY, alpha, (hst_array[]){y, x, y}, 2);
}
hst_status hst_array_add(hst_array out, hst_array x, hst_array y) {
    return hst_map_arrays("add", MAP_ADD, 0, (hst_array[]){out, x, y}, 2);
}
hst_status hst_array_mul(hst_array out, hst_array x, hst_array y) {
    return hst_map_arrays("mul", MAP_MUL, 0, (hst_array[]){out, x, y}, 2);
}
hst_status hst_array_scale(hst_array out, float alpha, hst_array x) {
    return hst_map_arrays("scale", MAP_AFFINE, alpha, (hst_array[]){out, x}, 1);
}
