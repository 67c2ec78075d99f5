#include "tensor/ops/ops.h"

enum { X, WEIGHT, BIAS };
enum { SAVED_X, SAVED_WEIGHT, SAVED_STATISTICS, SAVED_COUNT };

static hst_tensor *plain(const op *call) {
    hst_tensor *x = hst_to(input(call, X), HST_FP32);
    hst_tensor *offset = hst_sub(x, hst_mean(x, -1));
    hst_tensor *variance = hst_mean(hst_mul(offset, offset), -1);
    hst_tensor *normal =
        hst_div(offset, hst_sqrt(hst_affine(variance, 1, call->settings.constants[0])));
    return hst_to(hst_add(hst_mul(normal, input(call, WEIGHT)), input(call, BIAS)), call->dtype);
}

static layer_norm_args arguments(const tensor *x, const tensor *weight, const tensor *statistics) {
    return (layer_norm_args){
        .rows = statistics->shape.dims[0],
        .width = last_dim(x),
        .x = buffer_in(x),
        .weight = data_of(weight),
        .statistics = data_of(statistics),
    };
}

static hst_tensor *fused(const op *call) {
    const hst_shape shape = call->in[X]->shape;
    const int64_t rows = hst_element_count(shape) / last_dim(call->in[X]);
    const tensor *x = hst_values(call->in[X], call->in[X]->dtype);
    const tensor *weight = hst_values(call->in[WEIGHT], HST_FP32);
    const tensor *statistics = hst_empty(call->context, HST_FP32, HST_SHAPE(rows, 2));
    tensor *y = hst_empty(call->context, call->dtype, shape);
    layer_norm_args args = arguments(x, weight, statistics);
    args.epsilon = call->settings.constants[0];
    args.bias = data_of(hst_values(call->in[BIAS], HST_FP32));
    args.y = buffer_in(y);
    RUN(call->context, layer_norm, &args);
    return hst_record(call, y, (const tensor *[]){x, weight, statistics});
}

static hst_tensor *forward(op *call) {
    const tensor *x = call->in[X];
    for (int i = WEIGHT; i <= BIAS; i++)
        if (x->shape.rank == 0 || !hst_same_shape(call->in[i]->shape, HST_SHAPE(last_dim(x))))
            return hst_refuse(call, "%s does not match the last axis of %s",
                              hst_describe(i == BIAS ? "bias" : "weight", call->in[i]).text,
                              hst_describe("input", x).text);
    if (!(call->settings.constants[0] >= 0))
        return hst_refuse(call, "epsilon is %g, but must be 0 or more",
                          call->settings.constants[0]);
    bool (*takes)(int64_t) = call->context->device->kernels->takes_layer_norm;
    return is_fused(call) && (!takes || takes(last_dim(x))) ? fused(call) : plain(call);
}

static hst_tensor *forward_to(op *call) {
    call->dtype = call->settings.dtype;
    if (is_computable(call->dtype)) return forward(call);
    return hst_refuse(call, "%s is not fp32, bf16 or fp16", hst_dtype_name(call->dtype));
}

static void backward(node *self, hst_tensor *gradient) {
    layer_norm_backward_args args = {
        .forward = arguments(hst_saved(self, SAVED_X), hst_saved(self, SAVED_WEIGHT),
                             hst_saved(self, SAVED_STATISTICS)),
        .y_gradient = buffer_in(hst_open(gradient, "layer_norm")),
    };
    /* In the kernel's order, since one tensor may be more than one of the inputs. */
    args.x = hst_sink(self, X);
    args.weight = hst_sink(self, WEIGHT);
    args.bias = hst_sink(self, BIAS);
    RUN(self->gradient.context, layer_norm_backward, &args);
}

hst_tensor *hst_layer_norm(hst_tensor *x, hst_tensor *weight, hst_tensor *bias, float epsilon) {
    static const op_kind kind = {"layer_norm", .inputs = 3, .saved = SAVED_COUNT,
                                 .forward = forward, .backward = backward};
    return APPLY(&kind, (op_settings){.constants = {epsilon}}, x, weight, bias);
}

hst_tensor *hst_layer_norm_to(hst_tensor *x, hst_tensor *weight, hst_tensor *bias, float epsilon,
                              hst_dtype dtype) {
    static const op_kind kind = {"layer_norm", .inputs = 3, .saved = SAVED_COUNT,
                                 .forward = forward_to, .backward = backward};
    return APPLY(&kind, ((op_settings){.constants = {epsilon}, .dtype = dtype}), x, weight, bias);
}
