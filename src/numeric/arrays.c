#include "numeric/arrays.h"

#include <inttypes.h>
#include <pthread.h>

/* Arrays that name no device share one for each thread, which lives as long as the thread. */
static pthread_key_t thread_device;
static int key_error;

static void free_device(void *device) { hst_device_free(device); }

__attribute__((constructor)) static void make_key(void) {
    key_error = pthread_key_create(&thread_device, free_device);
}

__attribute__((destructor)) static void delete_key(void) {
    if (!key_error) pthread_key_delete(thread_device);
}

static hst_status find_default_device(hst_device **device) {
    *device = key_error ? NULL : pthread_getspecific(thread_device);
    if (*device) return HST_OK;
    *device = hst_device_new(NULL);
    if (!*device) return hst_error_status();
    if (!key_error && pthread_setspecific(thread_device, *device) == 0) return HST_OK;
    hst_device_free(*device);
    return hst_fail(HST_OUT_OF_MEMORY, "out of memory for a thread's own device");
}

/* Elements from the first to just past the last; in a double, which cannot overflow. */
static double reach_of(const hst_array *x) {
    return (double)(x->rows - 1) * (double)x->row_stride +
           (double)(x->columns - 1) * (double)x->column_stride + 1;
}

hst_status hst_check_array(const array_call *call, const hst_array *x, bool (*takes)(hst_dtype)) {
    if ((unsigned)x->dtype >= HST_DTYPE_COUNT || (takes && !takes(x->dtype)))
        return hst_fail(HST_INVALID, "%s: cannot take %s there", call->name,
                        hst_dtype_name(x->dtype));
    if ((x->rows | x->columns | x->row_stride | x->column_stride) < 0 || reach_of(x) > 0x1p48 ||
        (double)x->rows * (double)x->columns > 0x1p48)
        return hst_fail(HST_INVALID,
                        "%s: %" PRId64 " x %" PRId64 " with strides %" PRId64 " and %" PRId64
                        " is negative, or over 2^48 elements",
                        call->name, x->rows, x->columns, x->row_stride, x->column_stride);
    if (!x->data && count_in(x))
        return hst_fail(HST_INVALID, "%s: an array's data is NULL", call->name);
    if (x->device != call->first->device)
        return hst_fail(HST_INVALID, "%s: the arrays are on different devices", call->name);
    if (call->device->kernels->is_remote && (uintptr_t)x->data % element_bytes(x->dtype))
        return hst_fail(HST_INVALID, "%s: on this device, data must be aligned to its dtype",
                        call->name);
    return HST_OK;
}

hst_status hst_begin_call(array_call *call, const char *name, const hst_array *first,
                          bool (*takes)(hst_dtype)) {
    *call = (array_call){name, first->device, first};
    if (!call->device) HST_TRY(find_default_device(&call->device));
    return hst_check_array(call, first, takes);
}

hst_status hst_check_alike(const array_call *call, const hst_array *x, bool (*takes)(hst_dtype)) {
    const hst_array *first = call->first;
    if (x->rows == first->rows && x->columns == first->columns)
        return hst_check_array(call, x, takes);
    return hst_fail(HST_INVALID,
                    "%s: the arrays are %" PRId64 " x %" PRId64 " and %" PRId64 " x %" PRId64,
                    call->name, first->rows, first->columns, x->rows, x->columns);
}

static hst_array by_rows(const hst_array *x) {
    return x->rows > 1 && (x->columns == 1 || x->column_stride > x->row_stride) ? hst_transposed(*x)
                                                                                : *x;
}

static bool overlap(const hst_array *x, const hst_array *y) {
    const bool is_in_order = (uintptr_t)x->data <= (uintptr_t)y->data;
    const hst_array *a = is_in_order ? x : y, *b = is_in_order ? y : x;
    const int64_t distance = (int64_t)((uintptr_t)b->data - (uintptr_t)a->data);
    if (distance >= (int64_t)reach_of(a) * element_bytes(a->dtype)) return false;

    /* Different columns of one matrix interleave without touching. */
    hst_array runs[2] = {by_rows(a), by_rows(b)};
    int64_t periods[2], widths[2];
    for (int i = 0; i < 2; i++) {
        const bool is_line = runs[i].rows == 1;
        const int64_t size = element_bytes(runs[i].dtype);
        periods[i] = (is_line ? runs[i].column_stride : runs[i].row_stride) * size;
        widths[i] = (is_line ? 1 : (runs[i].columns - 1) * runs[i].column_stride + 1) * size;
    }
    if (periods[0] != periods[1] || periods[0] == 0) return true;
    return distance % periods[0] < widths[0] || distance % periods[0] + widths[1] > periods[0];
}

hst_status hst_check_output(const array_call *call, const hst_array *out, const hst_array *in,
                            bool may_coincide) {
    if (count_in(out) == 0 || count_in(in) == 0) return HST_OK;
    const hst_array rows = by_rows(out);
    if ((rows.columns > 1 && rows.column_stride == 0) ||
        (rows.rows > 1 && rows.row_stride <= (rows.columns - 1) * rows.column_stride))
        return hst_fail(HST_INVALID, "%s: the output's strides make its elements overlap",
                        call->name);
    const bool coincides = out->data == in->data &&
                           element_bytes(out->dtype) == element_bytes(in->dtype) &&
                           (out->rows == 1 || out->row_stride == in->row_stride) &&
                           (out->columns == 1 || out->column_stride == in->column_stride);
    if ((may_coincide && coincides) || !overlap(out, in)) return HST_OK;
    return hst_fail(HST_INVALID, "%s: the output overlaps an input", call->name);
}

static bool is_fp32(hst_dtype dtype) { return dtype == HST_FP32; }

hst_status hst_check_scales(const array_call *call, const hst_array *scales, int64_t count,
                            int64_t *step) {
    HST_TRY(hst_check_array(call, scales, is_fp32));
    *step = scales->columns != 1;
    if (scales->rows == 1 && (!*step || (scales->columns == count && scales->column_stride == 1)) &&
        (uintptr_t)scales->data % sizeof(float) == 0)
        return HST_OK;
    return hst_fail(HST_INVALID,
                    "%s: the scales are %" PRId64 " x %" PRId64
                    ", but must be an aligned, contiguous vector of 1 or %" PRId64,
                    call->name, scales->rows, scales->columns, count);
}

void hst_simplify(hst_array *arrays, int count, bool may_reorder) {
    const hst_array *first = &arrays[0];
    const bool flips =
        first->rows > 1 &&
        (first->columns == 1 || (may_reorder && first->column_stride > first->row_stride));
    bool joins = true;
    for (int i = 0; i < count; i++) {
        if (flips) arrays[i] = hst_transposed(arrays[i]);
        joins &= arrays[i].row_stride == arrays[i].columns * arrays[i].column_stride;
    }
    for (int i = 0; joins && i < count; i++)
        arrays[i].columns *= arrays[i].rows, arrays[i].rows = 1;
}

static hst_status begin_copy(array_call *call, const char *name, const hst_array *x) {
    HST_TRY(hst_begin_call(call, name, x, NULL));
    if (x->rows == 1 && x->column_stride == 1) return HST_OK;
    return hst_fail(HST_INVALID, "%s: takes only a contiguous vector", name);
}

hst_status hst_array_read(hst_array x, void *to_host) {
    array_call call;
    HST_TRY(begin_copy(&call, "array_read", &x));
    return x.columns ? call.device->kernels->download(call.device, to_host, x.data,
                                                      x.columns * element_bytes(x.dtype))
                     : HST_OK;
}

hst_status hst_array_write(hst_array x, const void *from_host) {
    array_call call;
    HST_TRY(begin_copy(&call, "array_write", &x));
    return x.columns ? call.device->kernels->upload(call.device, x.data, from_host,
                                                    x.columns * element_bytes(x.dtype))
                     : HST_OK;
}
