/* Checking users' arrays, and finding the device that they are on. */
#ifndef HST_NUMERIC_ARRAYS_H
#define HST_NUMERIC_ARRAYS_H

#include "backend/backend.h"

/* One public call. */
typedef struct {
    const char *name;
    hst_device *device;
    const hst_array *first;
} array_call;

/* Checks `first`, whose shape and device the others must have, and finds that device. */
hst_status hst_begin_call(array_call *call, const char *name, const hst_array *first,
                          bool (*takes)(hst_dtype));

/* Any shape, on the call's device, of a dtype that `takes` accepts (any, if it is NULL). */
hst_status hst_check_array(const array_call *call, const hst_array *x, bool (*takes)(hst_dtype));
hst_status hst_check_alike(const array_call *call, const hst_array *x, bool (*takes)(hst_dtype));

/* That no two elements of `out` are one, and that it is clear of `in` or, if `may_coincide`, is it.
 */
hst_status hst_check_output(const array_call *call, const hst_array *out, const hst_array *in,
                            bool may_coincide);

/* Checks an fp32 vector of 1 or `count` scales, and gives the step from each to the next. */
hst_status hst_check_scales(const array_call *call, const hst_array *scales, int64_t count,
                            int64_t *step);

/* Gives alike arrays the longest contiguous rows that they can share. Unless `may_reorder`, their
 * elements keep their row-major order. */
void hst_simplify(hst_array *arrays, int count, bool may_reorder);

/* arrays[0] = op(the `inputs` arrays after it), with `alpha` as its constant. */
hst_status hst_map_arrays(const char *name, map_op op, float alpha, hst_array *arrays, int inputs);

/* Each piece's result, on the host. The caller gives the block back. */
hst_status hst_fold_pieces(hst_device *device, fold_op op, hst_array x, hst_array y, float factor,
                           block **results);

static inline int64_t count_in(const hst_array *x) { return x->rows * x->columns; }

static inline matrix matrix_in(const hst_array *x) {
    return (matrix){x->data, x->dtype, x->row_stride, x->column_stride, 0};
}

/* The larger, or NaN if either is. */
static inline double larger(double a, double b) { return a < b || b != b ? b : a; }

#endif
