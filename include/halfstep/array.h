/* An array describes memory that stays the caller's. The functions on arrays (cast.h, vector.h and
 * gemm.h) need nothing to be created first, and take any length and, on a CPU, any alignment.
 *
 *   hst_array weights = hst_matrix(w, HST_BF16, 3072, 768);
 *   weights.row_stride = 1024;                                 a leading dimension
 *
 * The arrays of one call must agree in shape and device. An output may be the very same memory as
 * an input of the same element size, but any other overlap is refused. */
#ifndef HALFSTEP_ARRAY_H
#define HALFSTEP_ARRAY_H

#include "device.h"

HST_BEGIN_DECLS

typedef struct {
    void *data;
    hst_dtype dtype;
    int64_t rows, columns;
    int64_t row_stride, column_stride; /* in elements, and not negative */
    hst_device *device;                /* NULL: the CPU, on all cores */
} hst_array;

static inline hst_array hst_matrix(const void *data, hst_dtype dtype, int64_t rows,
                                   int64_t columns) {
    hst_array array = {(void *)data, dtype, rows, columns, columns, 1, NULL};
    return array;
}

static inline hst_array hst_vector(const void *data, hst_dtype dtype, int64_t count) {
    return hst_matrix(data, dtype, 1, count);
}

static inline hst_array hst_transposed(hst_array x) {
    hst_array array = {x.data, x.dtype, x.columns, x.rows, x.column_stride, x.row_stride, x.device};
    return array;
}

/* Copies a contiguous vector's bytes to or from the host, on whatever device it is. */
HST_API hst_status hst_array_read(hst_array x, void *to_host);
HST_API hst_status hst_array_write(hst_array x, const void *from_host);

HST_END_DECLS
#endif
