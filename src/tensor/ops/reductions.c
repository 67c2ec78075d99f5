/* Reductions along an axis, and softmax, which is made of them. */
#include "tensor/ops/ops.h"

/* A long axis is reduced in segments, and then those: the rounding error grows with the log of the
 * length, and there is parallel work even when the result is one number. */
static tensor *reduce(const tensor *x, int axis, reduce_op how, hst_dtype dtype) {
    enum { ROW_SEGMENT = 4096, COLUMN_SEGMENT = 128 };
    hst_context *context = x->context;
    hst_shape shape = x->shape;
    reduce_args args = {.op = how, .outer = 1, .inner = 1};
    for (int i = 0; i < shape.rank; i++)
        if (i != axis) *(i < axis ? &args.outer : &args.inner) *= shape.dims[i];
    args.segment = args.inner == 1 ? ROW_SEGMENT : COLUMN_SEGMENT;
    if (is_empty(x)) {
        shape.dims[axis] = 1;
        return hst_open(hst_full(context, dtype, shape, 0), "reduce");
    }

    tensor *partial = hst_values(x, x->dtype);
    do {
        args.length = shape.dims[axis];
        args.in = buffer_in(partial);
        shape.dims[axis] = ceil_div(args.length, args.segment);
        partial = hst_empty(context, shape.dims[axis] == 1 ? dtype : HST_FP32, shape);
        args.out = buffer_in(partial);
        RUN(context, reduce, &args);
    } while (shape.dims[axis] > 1);
    return partial;
}

static hst_tensor *reduce_forward(op *call) {
    op_settings *s = &call->settings;
    const tensor *x = call->in[0];
    if (!hst_resolve_axis(call, &s->axes[0])) return NULL;
    if (s->reduce == REDUCE_MAX && x->shape.dims[s->axes[0]] == 0)
        return hst_refuse(call, "axis %d of %s is empty", s->axes[0],
                          hst_describe("input", x).text);
    tensor *y = reduce(x, s->axes[0], s->reduce, call->dtype);
    return hst_record(call, y, (const tensor *[]){x, y});
}

static void sum_backward(node *self, hst_tensor *g) {
    const tensor *x = &self->inputs[0]->gradient;
    hst_accumulate(self, 0, hst_add(hst_full(x->context, x->dtype, x->shape, 0), g));
}

hst_tensor *hst_sum(hst_tensor *x, int axis) {
    static const op_kind kind = {"sum", .inputs = 1, .forward = reduce_forward,
                                 .backward = sum_backward};
    return APPLY(&kind, ((op_settings){.reduce = REDUCE_SUM, .axes = {axis}}), x);
}

/* Ties share the gradient. */
static void max_backward(node *self, hst_tensor *g) {
    hst_tensor *is_top = hst_affine(hst_less(saved(self, 0), saved(self, 1)), -1, 1);
    hst_tensor *ties = hst_sum(hst_to(is_top, HST_FP32), self->settings.axes[0]);
    hst_accumulate(self, 0, hst_mul(is_top, hst_div(g, ties)));
}

hst_tensor *hst_max(hst_tensor *x, int axis) {
    static const op_kind kind = {"max", .inputs = 1, .saved = 2, .forward = reduce_forward,
                                 .backward = max_backward};
    return APPLY(&kind, ((op_settings){.reduce = REDUCE_MAX, .axes = {axis}}), x);
}

static hst_tensor *mean_forward(op *call) {
    int axis = call->settings.axes[0];
    if (!hst_resolve_axis(call, &axis)) return NULL;
    hst_tensor *sum = hst_sum(hst_to(input(call, 0), HST_FP32), axis);
    return hst_to(hst_affine(sum, 1 / (float)call->in[0]->shape.dims[axis], 0), call->dtype);
}

hst_tensor *hst_mean(hst_tensor *x, int axis) {
    static const op_kind kind = {"mean", .inputs = 1, .forward = mean_forward};
    return APPLY(&kind, (op_settings){.axes = {axis}}, x);
}

/* The input in fp32, less its peak along the axis, so that exp cannot overflow. */
static hst_tensor *below_peak(op *call) {
    hst_tensor *x = hst_to(input(call, 0), HST_FP32);
    if (!hst_resolve_axis(call, &call->settings.axes[0]) || is_empty(call->in[0])) return x;
    return hst_sub(x, hst_max(hst_detach(x), call->settings.axes[0]));
}

static hst_tensor *softmax_forward(op *call) {
    hst_tensor *weights = hst_exp(below_peak(call));
    return hst_to(hst_div(weights, hst_sum(weights, call->settings.axes[0])), call->dtype);
}

hst_tensor *hst_softmax(hst_tensor *x, int axis) {
    static const op_kind kind = {"softmax", .inputs = 1, .forward = softmax_forward};
    return APPLY(&kind, (op_settings){.axes = {axis}}, x);
}

static hst_tensor *log_softmax_forward(op *call) {
    hst_tensor *x = below_peak(call);
    return hst_to(hst_sub(x, hst_log(hst_sum(hst_exp(x), call->settings.axes[0]))), call->dtype);
}

hst_tensor *hst_log_softmax(hst_tensor *x, int axis) {
    static const op_kind kind = {"log_softmax", .inputs = 1, .forward = log_softmax_forward};
    return APPLY(&kind, (op_settings){.axes = {axis}}, x);
}
