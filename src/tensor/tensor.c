/* Making tensors, asking about them, and moving their values to and from the host. */
#include "tensor/tensor.h"

#include <inttypes.h>

static hst_tensor *generate(hst_context *context, hst_dtype dtype, hst_shape shape, map_args args) {
    if (!context) return NULL;
    tensor *x = hst_empty(context, dtype, shape);
    if (!is_computable(dtype))
        return hst_handle(hst_poison(context, HST_INVALID, "full: %s is not fp32, bf16 or fp16",
                                     hst_dtype_name(dtype)));
    hst_map(args, x, 0, NULL);
    return hst_handle(x);
}

hst_tensor *hst_full(hst_context *context, hst_dtype dtype, hst_shape shape, float value) {
    return generate(context, dtype, shape, (map_args){.op = MAP_FILL, .constants = {value}});
}

hst_tensor *hst_scalar(hst_context *context, float value) {
    return hst_full(context, HST_FP32, (hst_shape){0}, value);
}

hst_tensor *hst_arange(hst_context *context, int64_t count) {
    if (context && count > 1 << 24)
        hst_poison(context, HST_INVALID, "arange: fp32 cannot count to %" PRId64, count);
    return generate(context, HST_FP32, HST_SHAPE(count), (map_args){.op = MAP_POSITION});
}

hst_tensor *hst_normal(hst_context *context, hst_shape shape, float deviation) {
    if (!context) return NULL;
    map_args args = {.op = MAP_NORMAL, .constants = {deviation}, .stream = next_stream(context)};
    return generate(context, HST_FP32, shape, args);
}

static size_t bytes_of(const tensor *x) {
    return hst_element_count(x->shape) * element_bytes(x->dtype);
}

static void upload(tensor *contiguous, const void *values) {
    if (bytes_of(contiguous) == 0) return;
    if (!values) hst_poison(contiguous->context, HST_INVALID, "the values to copy are NULL");
    RUN(contiguous->context, upload, data_of(contiguous), values, bytes_of(contiguous));
}

hst_tensor *hst_from(hst_context *context, hst_dtype dtype, hst_shape shape, const void *values) {
    if (!context) return NULL;
    tensor *x = hst_empty(context, dtype, shape);
    upload(x, values);
    return hst_handle(x);
}

hst_status hst_check(hst_tensor *x) {
    const tensor *t = hst_open(x, "check");
    return t ? hst_take_error(t->context) : HST_INVALID;
}

hst_shape hst_shape_of(hst_tensor *x) {
    const tensor *t = hst_open(x, "shape_of");
    return t ? t->shape : (hst_shape){0};
}

hst_dtype hst_dtype_of(hst_tensor *x) {
    const tensor *t = hst_open(x, "dtype_of");
    return t ? t->dtype : HST_FP32;
}

int64_t hst_count_of(hst_tensor *x) { return hst_element_count(hst_shape_of(x)); }

hst_tensor *hst_detach(hst_tensor *x) {
    const tensor *t = hst_open(x, "detach");
    if (!t) return NULL;
    tensor view = *t;
    view.node = NULL;
    return hst_handle(hst_adopt(&view));
}

static void check_host_side(const char *user, const tensor *x, hst_dtype dtype, int64_t count) {
    if (count != hst_element_count(x->shape))
        hst_poison(x->context, HST_INVALID, "%s: %" PRId64 " values for a tensor of shape %s", user,
                   count, hst_shape_text(x->shape).text);
    if (dtype != x->dtype && !(is_computable(dtype) && is_computable(x->dtype)))
        hst_poison(x->context, HST_INVALID, "%s: %s values for a tensor of %s", user,
                   hst_dtype_name(dtype), hst_dtype_name(x->dtype));
}

hst_status hst_read(hst_tensor *x, hst_dtype dtype, void *values, int64_t count) {
    const tensor *t = hst_open(x, "read");
    if (!t) return HST_INVALID;
    hst_context *context = t->context;
    check_host_side("read", t, dtype, count);
    if (!values && count)
        hst_poison(context, HST_INVALID, "read: the place for the values is NULL");
    scope temporaries = hst_enter(context);
    const tensor *ready = hst_values(t, dtype);
    if (count) RUN(context, download, values, data_of(ready), bytes_of(ready));
    hst_leave(context, temporaries, NULL);
    return hst_take_error(context);
}

hst_status hst_write(hst_tensor *x, hst_dtype dtype, const void *values, int64_t count) {
    tensor *t = hst_open(x, "write");
    if (!t) return HST_INVALID;
    hst_context *context = t->context;
    check_host_side("write", t, dtype, count);
    if (context->error) return hst_take_error(context);

    scope temporaries = hst_enter(context);
    tensor *arrived =
        dtype == t->dtype && hst_is_contiguous(t) ? t : hst_empty(context, dtype, t->shape);
    upload(arrived, values);
    if (arrived != t) hst_copy_into(t, arrived);
    t->storage->version++;
    hst_refresh_working_copy(t);
    hst_leave(context, temporaries, NULL);
    return hst_take_error(context);
}
