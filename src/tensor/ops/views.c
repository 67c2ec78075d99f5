/* Ops that change only how a tensor's elements are arranged or stored. */
#include "tensor/ops/ops.h"

#include <inttypes.h>

static tensor *view_of(const tensor *x) { return hst_open(hst_detach(hst_handle(x)), "view"); }

static hst_tensor *reshape_forward(op *call) {
    const tensor *x = call->in[0];
    const int64_t count = hst_element_count(x->shape);
    hst_shape shape = call->settings.shape;
    bool fits = shape.rank >= 0 && shape.rank <= HST_MAX_RANK;
    int64_t *unknown = NULL, known = 1;
    for (int axis = 0; fits && axis < shape.rank; axis++) {
        if (shape.dims[axis] == -1 && !unknown)
            unknown = &shape.dims[axis];
        else
            fits =
                shape.dims[axis] >= 0 && !__builtin_mul_overflow(known, shape.dims[axis], &known);
    }
    fits = fits && (unknown ? known > 0 && count % known == 0 : known == count);
    if (fits && unknown) *unknown = count / known;
    if (!fits || !hst_is_valid_shape(shape))
        return hst_refuse(call, "%s does not fit shape %s", hst_describe("input", x).text,
                          hst_shape_text(shape).text);

    tensor *y = hst_values(x, x->dtype);
    if (!has_failed(y)) hst_set_contiguous_shape(y, shape);
    return hst_record(call, y, NULL);
}

static void reshape_backward(node *self, hst_tensor *gradient) {
    hst_accumulate(self, 0, hst_reshape(gradient, self->inputs[0]->gradient.shape));
}

hst_tensor *hst_reshape(hst_tensor *x, hst_shape shape) {
    static const op_kind kind = {"reshape", .inputs = 1, .integer_inputs = 1,
                                 .forward = reshape_forward, .backward = reshape_backward};
    return APPLY(&kind, (op_settings){.shape = shape}, x);
}

static hst_tensor *transpose_forward(op *call) {
    int *axes = call->settings.axes;
    const tensor *x = call->in[0];
    if (!hst_resolve_axis(call, &axes[0]) || !hst_resolve_axis(call, &axes[1])) return NULL;
    tensor *y = view_of(x);
    for (int i = 0; i < 2 && !has_failed(y); i++) {
        y->shape.dims[axes[i]] = x->shape.dims[axes[1 - i]];
        y->strides[axes[i]] = x->strides[axes[1 - i]];
    }
    return hst_record(call, y, NULL);
}

static void transpose_backward(node *self, hst_tensor *gradient) {
    hst_accumulate(self, 0,
                   hst_transpose(gradient, self->settings.axes[0], self->settings.axes[1]));
}

hst_tensor *hst_transpose(hst_tensor *x, int first_axis, int second_axis) {
    static const op_kind kind = {"transpose", .inputs = 1, .integer_inputs = 1,
                                 .forward = transpose_forward, .backward = transpose_backward};
    return APPLY(&kind, ((op_settings){.axes = {first_axis, second_axis}}), x);
}

static void narrow(tensor *x, const op_settings *s) {
    x->offset += s->start * x->strides[s->axes[0]];
    x->shape.dims[s->axes[0]] = s->length;
}

static hst_tensor *slice_forward(op *call) {
    op_settings *s = &call->settings;
    const tensor *x = call->in[0];
    if (!hst_resolve_axis(call, &s->axes[0])) return NULL;
    if (s->start < 0 || s->length < 0 || s->length > x->shape.dims[s->axes[0]] - s->start)
        return hst_refuse(call, "%s has no %" PRId64 " elements from %" PRId64 " on along axis %d",
                          hst_describe("input", x).text, s->length, s->start, s->axes[0]);
    tensor *y = view_of(x);
    if (!has_failed(y)) narrow(y, s);
    return hst_record(call, y, NULL);
}

static void slice_backward(node *self, hst_tensor *gradient) {
    tensor part = *hst_whole_gradient(self, 0);
    narrow(&part, &self->settings);
    hst_map((map_args){.op = MAP_ADD}, &part, 2,
            (const tensor *[]){&part, hst_open(gradient, "slice")});
}

hst_tensor *hst_slice(hst_tensor *x, int axis, int64_t start, int64_t length) {
    static const op_kind kind = {"slice", .inputs = 1, .integer_inputs = 1,
                                 .forward = slice_forward, .backward = slice_backward};
    return APPLY(&kind, ((op_settings){.axes = {axis}, .start = start, .length = length}), x);
}

static hst_tensor *to_forward(op *call) {
    const hst_dtype dtype = call->settings.dtype;
    if (!is_computable(dtype))
        return hst_refuse(call, "%s is not fp32, bf16 or fp16", hst_dtype_name(dtype));
    if (call->in[0]->dtype == dtype) return input(call, 0);
    return hst_record(call, hst_values(call->in[0], dtype), NULL);
}

static void to_backward(node *self, hst_tensor *gradient) { hst_accumulate(self, 0, gradient); }

hst_tensor *hst_to(hst_tensor *x, hst_dtype dtype) {
    static const op_kind kind = {"to", .inputs = 1, .forward = to_forward, .backward = to_backward};
    return APPLY(&kind, (op_settings){.dtype = dtype}, x);
}
