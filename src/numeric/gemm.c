/* Products on arrays: the fast one, the one with packed weights, and the reference. */
#include "numeric/arrays.h"

#include <halfstep/gemm.h>
#include <halfstep/vector.h>
#include <inttypes.h>

hst_gemm_options hst_gemm_defaults(void) { return (hst_gemm_options){.alpha = 1, .batch = 1}; }

typedef struct {
    array_call call;
    hst_array c, a, b;
    hst_gemm_options options;
    int64_t scale_step;
} problem;

static hst_array in_batch(hst_array x, int64_t index, int64_t step) {
    if (x.data) x.data = element_at(x.data, x.dtype, index * step);
    return x;
}

/* All of a batch as one array with a row for each matrix, if there is more than one. */
static hst_array whole_batch(hst_array x, int64_t batch, int64_t step) {
    if (batch == 1 || count_in(&x) == 0) return x;
    const int64_t reach = (x.rows - 1) * x.row_stride + (x.columns - 1) * x.column_stride + 1;
    return (hst_array){x.data, x.dtype, batch, reach, step, 1, x.device};
}

/* Against the whole batch at once and, only if that looks like an overlap, against each matrix. */
static hst_status check_apart(const problem *p, const hst_array *c, hst_array x, int64_t step) {
    const hst_array all = whole_batch(x, p->options.batch, step);
    if (hst_check_output(&p->call, c, &all, false) == HST_OK) return HST_OK;
    for (int64_t i = 0; i < p->options.batch; i++) {
        const hst_array one = in_batch(x, i, step);
        HST_TRY(hst_check_output(&p->call, c, &one, false));
    }
    return HST_OK;
}

static hst_status check_batch(const problem *p) {
    const hst_gemm_options *o = &p->options;
    const hst_array wholes[] = {whole_batch(p->a, o->batch, o->a_step),
                                whole_batch(p->b, o->batch, o->b_step),
                                whole_batch(p->c, o->batch, o->c_step)};
    for (int i = 0; i < COUNT_OF(wholes); i++) HST_TRY(hst_check_array(&p->call, &wholes[i], NULL));
    for (int64_t i = 0; i < o->batch; i++) {
        const hst_array c = in_batch(p->c, i, o->c_step);
        HST_TRY(check_apart(p, &c, p->a, o->a_step));
        HST_TRY(check_apart(p, &c, p->b, o->b_step));
        HST_TRY(hst_check_output(&p->call, &c, &o->b_scales, false));
        if (i > 0 && hst_check_output(&p->call, &p->c, &c, false) != HST_OK)
            return hst_fail(HST_INVALID, "%s: a c_step of %" PRId64 " makes the results overlap",
                            p->call.name, o->c_step);
    }
    return HST_OK;
}

static hst_status check(problem *p, const char *name, const hst_gemm_options *options,
                        bool (*takes)(hst_dtype), bool (*takes_b)(hst_dtype)) {
    const hst_array *a = &p->a, *b = &p->b, *c = &p->c;
    p->options = options ? *options : hst_gemm_defaults();
    HST_TRY(hst_begin_call(&p->call, name, c, takes));
    HST_TRY(hst_check_array(&p->call, a, takes));
    HST_TRY(hst_check_array(&p->call, b, takes_b));
    if (a->rows != c->rows || b->columns != c->columns || a->columns != b->rows)
        return hst_fail(HST_INVALID,
                        "%s: a %" PRId64 " x %" PRId64 " times b %" PRId64 " x %" PRId64
                        " does not give c %" PRId64 " x %" PRId64,
                        name, a->rows, a->columns, b->rows, b->columns, c->rows, c->columns);
    if (p->options.b_scales.data || p->options.b_scales.columns)
        HST_TRY(hst_check_scales(&p->call, &p->options.b_scales, b->columns, &p->scale_step));
    return check_batch(p);
}

/* A stride along an axis of one element means nothing, so it can be the 1 that kernels need. */
static hst_status matrix_for(const array_call *call, hst_array x, int64_t step, matrix *m) {
    if (x.columns == 1 && (x.row_stride != 1 || x.rows == 1)) x.column_stride = 1;
    if (x.rows == 1 && x.column_stride != 1) x.row_stride = 1;
    *m = (matrix){x.data, x.dtype, x.row_stride, x.column_stride, step};
    if (x.column_stride == 1 ? x.rows == 1 || x.row_stride >= x.columns
                             : x.row_stride == 1 && (x.columns == 1 || x.column_stride >= x.rows))
        return HST_OK;
    return hst_fail(HST_INVALID,
                    "%s: %" PRId64 " x %" PRId64 " has strides %" PRId64 " and %" PRId64
                    ", but one must be 1 and the other reach past it",
                    call->name, x.rows, x.columns, x.row_stride, x.column_stride);
}

/* With nothing to sum, c = beta * c. */
static hst_status scale_only(const problem *p) {
    for (int64_t i = 0; i < p->options.batch; i++) {
        const hst_array c = in_batch(p->c, i, p->options.c_step);
        const map_args zeros = {
            MAP_FILL, {2, {c.rows, c.columns}}, {c.data, c.dtype, {c.row_stride, c.column_stride}}};
        HST_TRY(p->options.beta == 0 ? p->call.device->kernels->map(p->call.device, &zeros)
                                     : hst_array_scale(c, p->options.beta, c));
    }
    return HST_OK;
}

static hst_status run(hst_device *device, gemm_args *g, const problem *p) {
    const hst_gemm_options *o = &p->options;
    if (o->beta != 0) g->finish.residual = (buffer){g->c.data, g->c.dtype};
    if (o->alpha != 1 || (o->beta != 0 && o->beta != 1) || o->b_scales.data)
        g->finish.scaling =
            (product_scaling){true, o->alpha, o->beta, o->b_scales.data, p->scale_step};
    return device->kernels->gemm(device, g);
}

/* Kernels write rows, so a c that lies by columns is made by way of one that does not. */
static hst_status run_into_copy(gemm_args g, const problem *p) {
    const hst_gemm_options *o = &p->options;
    block *room = device_take(p->call.device, count_in(&p->c) * element_bytes(p->c.dtype));
    if (!room) return HST_OUT_OF_MEMORY;
    hst_array copy = hst_matrix(room->data, p->c.dtype, g.m, g.n);
    copy.device = p->c.device;
    g.batch = 1;
    g.c = matrix_in(&copy);
    hst_status status = HST_OK;
    for (int64_t i = 0; status == HST_OK && i < o->batch; i++) {
        const hst_array c = in_batch(p->c, i, o->c_step);
        g.a.data = in_batch(p->a, i, o->a_step).data;
        g.b.data = in_batch(p->b, i, o->b_step).data;
        if (o->beta != 0) status = hst_cast(copy, c, NULL);
        if (status == HST_OK) status = run(p->call.device, &g, p);
        if (status == HST_OK) status = hst_cast(c, copy, NULL);
    }
    hst_pool_give(room);
    return status;
}

static hst_status multiply(const problem *p, const packed_weights *packed) {
    const hst_gemm_options *o = &p->options;
    gemm_args g = {o->batch, p->c.rows, p->c.columns, p->a.columns};
    if (g.batch == 0 || count_in(&p->c) == 0) return HST_OK;
    if (g.k == 0) return scale_only(p);
    HST_TRY(matrix_for(&p->call, p->a, o->a_step, &g.a));
    HST_TRY(matrix_for(&p->call, p->c, o->c_step, &g.c));
    if (packed)
        g.b = packed->b, g.panel_stride = packed->panel_stride;
    else
        HST_TRY(matrix_for(&p->call, p->b, o->b_step, &g.b));
    return g.c.column_stride == 1 ? run(p->call.device, &g, p) : run_into_copy(g, p);
}

hst_status hst_gemm(hst_array c, hst_array a, hst_array b, const hst_gemm_options *options) {
    problem p = {.c = c, .a = a, .b = b};
    HST_TRY(check(&p, "gemm", options, is_computable, fits_fp32));
    return multiply(&p, NULL);
}

/* It holds no pointer to its device, since a thread's own goes with the thread. */
struct hst_packed {
    heap host;
    const backend *kernels;
    hst_dtype a_dtype;
    int64_t k, n;
    packed_weights weights;
    block *copy; /* on a device that has no order of its own */
};

static hst_status pack(hst_packed *packed, const array_call *call, hst_array b) {
    hst_device *device = call->device;
    gemm_args g = {.n = b.columns, .k = b.rows, .a.dtype = packed->a_dtype};
    packed->weights.b.dtype = b.dtype;
    if (count_in(&b) == 0) return HST_OK;
    HST_TRY(matrix_for(call, b, 0, &g.b));
    if (device->kernels->pack_weights)
        return device->kernels->pack_weights(device, &g, &packed->weights);

    packed->copy = device_take(device, count_in(&b) * element_bytes(b.dtype));
    if (!packed->copy) return HST_OUT_OF_MEMORY;
    hst_array copy = hst_transposed(hst_matrix(packed->copy->data, b.dtype, b.columns, b.rows));
    copy.device = b.device;
    HST_TRY(matrix_for(call, copy, 0, &packed->weights.b));
    return hst_cast(copy, b, NULL);
}

hst_packed *hst_packed_new(hst_array b, hst_dtype a_dtype) {
    array_call call;
    if (hst_begin_call(&call, "packed_new", &b, fits_fp32) != HST_OK) return NULL;
    if (!is_computable(a_dtype)) {
        hst_fail(HST_INVALID, "packed_new: a cannot be %s", hst_dtype_name(a_dtype));
        return NULL;
    }
    hst_packed *packed = hst_heap_allocate(&call.device->host, sizeof *packed);
    if (!packed) return NULL;
    *packed = (hst_packed){call.device->host, call.device->kernels, a_dtype, b.rows, b.columns};
    if (pack(packed, &call, b) == HST_OK) return packed;
    hst_packed_free(packed);
    return NULL;
}

void hst_packed_free(hst_packed *packed) {
    if (!packed) return;
    heap host = packed->host;
    hst_pool_give(packed->copy);
    hst_heap_release(&host, packed->weights.memory);
    hst_heap_release(&host, packed);
}

hst_status hst_gemm_packed(hst_array c, hst_array a, const hst_packed *b,
                           const hst_gemm_options *options) {
    if (!b) return hst_fail(HST_INVALID, "gemm: the packed weights are NULL");
    problem p = {
        .c = c, .a = a, .b = hst_matrix(b->weights.b.data, b->weights.b.dtype, b->k, b->n)};
    p.b.device = c.device;
    if (options && options->b_step)
        return hst_fail(HST_INVALID, "gemm: packed weights take no b_step");
    HST_TRY(check(&p, "gemm", options, is_computable, fits_fp32));
    if (a.dtype != b->a_dtype || p.call.device->kernels != b->kernels)
        return hst_fail(HST_INVALID, "gemm: the weights were packed for %s on %s, not %s on %s",
                        hst_dtype_name(b->a_dtype), b->kernels->name, hst_dtype_name(a.dtype),
                        p.call.device->kernels->name);
    return multiply(&p, &b->weights);
}

/* x rounded to `format`, as contiguous doubles. `room` is scratch of the same size. */
static hst_status rounded_copy(hst_array x, double *to, void *room, hst_dtype format,
                               const hst_cast_options *options) {
    hst_array narrow = hst_matrix(room, format, x.rows, x.columns),
              exact = hst_matrix(to, HST_FP64, x.rows, x.columns);
    narrow.device = exact.device = x.device;
    HST_TRY(hst_cast(narrow, x, options));
    return hst_cast(exact, narrow, NULL);
}

static hst_status reference_product(const problem *p, int64_t index, double *room, hst_dtype format,
                                    hst_rounding rounding) {
    const hst_gemm_options *o = &p->options;
    const int64_t m = p->c.rows, n = p->c.columns, k = p->a.columns;
    double *a = room, *b = a + m * k, *c = b + k * n, *spare = c + m * n;
    hst_array result = in_batch(p->c, index, o->c_step), exact = hst_matrix(c, HST_FP64, m, n);
    exact.device = result.device;
    HST_TRY(rounded_copy(in_batch(p->a, index, o->a_step), a, spare, format,
                         &(hst_cast_options){rounding, .stream = 2 * index}));
    HST_TRY(rounded_copy(hst_transposed(in_batch(p->b, index, o->b_step)), b, spare, format,
                         &(hst_cast_options){rounding, .stream = 2 * index + 1}));
    if (o->beta != 0) HST_TRY(hst_cast(exact, result, NULL));
    for (int64_t i = 0; i < m; i++) {
        for (int64_t j = 0; j < n; j++) {
            double sum = 0;
            for (int64_t l = 0; l < k; l++) sum += a[i * k + l] * b[j * k + l];
            if (o->b_scales.data) sum *= ((const float *)o->b_scales.data)[j * p->scale_step];
            c[i * n + j] = o->alpha * sum + (o->beta != 0 ? o->beta * c[i * n + j] : 0);
        }
    }
    return hst_cast(result, exact, NULL);
}

hst_status hst_gemm_reference(hst_array c, hst_array a, hst_array b,
                              const hst_gemm_options *options, hst_dtype format,
                              hst_rounding rounding) {
    problem p = {.c = c, .a = a, .b = b};
    HST_TRY(check(&p, "gemm_reference", options, hst_dtype_is_float, hst_dtype_is_float));
    if (p.call.device->kernels->is_remote || !hst_dtype_is_float(format))
        return hst_fail(HST_INVALID, "gemm_reference: needs arrays on the CPU, and a float format");
    block *room = device_take(p.call.device,
                              (2 * (count_in(&a) + count_in(&b)) + count_in(&c)) * sizeof(double));
    hst_status status = room ? HST_OK : HST_OUT_OF_MEMORY;
    for (int64_t i = 0; status == HST_OK && i < p.options.batch; i++)
        status = reference_product(&p, i, room->data, format, rounding);
    hst_pool_give(room);
    return status;
}
