#include "tensor/ops/ops.h"

enum { SAVED_QKV, SAVED_OUT, SAVED_LOG_SUMS, SAVED_COUNT };

static attention_args shape_of(hst_shape qkv, hst_dtype dtype, const op_settings *s) {
    return (attention_args){
        .batch = qkv.dims[0],
        .length = qkv.dims[1],
        .heads = s->heads,
        .depth = qkv.dims[2] / 3 / s->heads,
        .row_stride = qkv.dims[2],
        .dtype = dtype,
        .dropout = s->dropout,
    };
}

static hst_tensor *plain(const op *call, const attention_args *a) {
    hst_context *context = call->context;
    const int64_t width = a->heads * a->depth;
    multiply_in(call);
    hst_tensor *qkv[3]; /* each [batch, heads, length, depth] */
    for (int i = 0; i < 3; i++) {
        hst_tensor *part = hst_slice(input(call, 0), 2, i * width, width);
        qkv[i] = hst_transpose(
            hst_reshape(part, HST_SHAPE(a->batch, a->length, a->heads, a->depth)), 1, 2);
    }
    /* Scaling first keeps the scores within fp16's range for longer. */
    hst_tensor *queries = hst_affine(qkv[0], 1 / sqrtf((float)a->depth), 0);
    hst_tensor *scores = hst_matmul(queries, hst_transpose(qkv[1], 2, 3));
    hst_tensor *position = hst_arange(context, a->length);
    hst_tensor *is_future = hst_less(hst_reshape(position, HST_SHAPE(a->length, 1)), position);
    hst_tensor *weights =
        hst_softmax(hst_where(is_future, hst_scalar(context, -INFINITY), scores), -1);
    hst_tensor *mixed = hst_matmul(hst_masked(weights, a->dropout), qkv[2]);
    return hst_reshape(hst_transpose(mixed, 1, 2), HST_SHAPE(a->batch, a->length, width));
}

static void *third(const tensor *qkv, int index) {
    return has_failed(qkv) ? NULL : element_at(data_of(qkv), qkv->dtype, index * last_dim(qkv) / 3);
}

static void point_at(attention_args *a, const tensor *qkv, const tensor *out,
                     const tensor *log_sums) {
    a->q = third(qkv, 0), a->k = third(qkv, 1), a->v = third(qkv, 2);
    a->out = data_of(out);
    a->log_sums = data_of(log_sums);
}

static hst_tensor *fused(const op *call, attention_args *a) {
    hst_context *context = call->context;
    const tensor *qkv = hst_values(call->in[0], call->dtype);
    const tensor *log_sums = hst_empty(context, HST_FP32, HST_SHAPE(a->batch, a->heads, a->length));
    tensor *out =
        hst_empty(context, call->dtype, HST_SHAPE(a->batch, a->length, a->heads * a->depth));
    point_at(a, qkv, out, log_sums);
    RUN(context, attention, a);
    return hst_record(call, out, (const tensor *[]){qkv, out, log_sums});
}

static hst_tensor *forward(op *call) {
    const tensor *qkv = call->in[0];
    const int64_t heads = call->settings.heads;
    if (qkv->shape.rank != 3 || heads < 1 || last_dim(qkv) % (3 * heads))
        return hst_refuse(call,
                          "%s is not [batch, length, 3 * width] with a width that %d heads divide",
                          hst_describe("input", qkv).text, call->settings.heads);
    call->settings.dropout = hst_dropout_mask(call, call->settings.constants[0]);
    attention_args a = shape_of(qkv->shape, call->dtype, &call->settings);
    bool (*takes)(hst_device *, const attention_args *) =
        call->context->device->kernels->takes_attention;
    a.q = data_of(qkv);
    return is_fused(call) && (!takes || takes(call->context->device, &a)) ? fused(call, &a)
                                                                          : plain(call, &a);
}

static void backward(node *self, hst_tensor *gradient) {
    hst_context *context = self->gradient.context;
    const hst_shape shape = self->inputs[0]->gradient.shape;
    const tensor *qkv_gradient = hst_empty(context, self->gradient.dtype, shape);
    attention_backward_args args = {
        .forward = shape_of(shape, self->gradient.dtype, &self->settings),
        .out_gradient = data_of(hst_open(gradient, "attention")),
        .q_gradient = third(qkv_gradient, 0),
        .k_gradient = third(qkv_gradient, 1),
        .v_gradient = third(qkv_gradient, 2),
    };
    point_at(&args.forward, hst_saved(self, SAVED_QKV), hst_saved(self, SAVED_OUT),
             hst_saved(self, SAVED_LOG_SUMS));
    RUN(context, attention_backward, &args);
    hst_accumulate(self, 0, hst_handle(qkv_gradient));
}

hst_tensor *hst_causal_attention(hst_tensor *qkv, int heads, float dropout) {
    static const op_kind kind = {"attention",          .is_product = true, .inputs = 1,
                                 .saved = SAVED_COUNT, .forward = forward, .backward = backward};
    return APPLY(&kind, ((op_settings){.heads = heads, .constants = {dropout}}), qkv);
}
