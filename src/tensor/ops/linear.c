/* The linear layer, fused with its bias, activation, dropout and residual. */
#include "tensor/ops/ops.h"

#include <inttypes.h>

enum { X, WEIGHT, BIAS, RESIDUAL };
enum { SAVED_X, SAVED_WEIGHT, SAVED_PREACTIVATION, SAVED_COUNT };

bool hst_check_weight(const op *call, const tensor *x, const tensor *weight) {
    if (x->shape.rank < 1 || weight->shape.rank != 2)
        hst_refuse(call, "%s and %s are not [..., in] and [out, in]", hst_describe("input", x).text,
                   hst_describe("weight", weight).text);
    else if (last_dim(x) != last_dim(weight))
        hst_refuse(call, "%s has %" PRId64 " features, %s expects %" PRId64,
                   hst_describe("input", x).text, last_dim(x), hst_describe("weight", weight).text,
                   last_dim(weight));
    return !has_failed(x);
}

static int64_t rows_of(hst_shape shape) {
    shape.rank--;
    return hst_element_count(shape);
}

static hst_tensor *plain(const op *call, hst_shape shape) {
    multiply_in(call);
    hst_tensor *x = hst_reshape(input(call, X), HST_SHAPE(rows_of(shape), last_dim(call->in[X])));
    hst_tensor *y = hst_reshape(hst_matmul(x, hst_transpose(input(call, WEIGHT), 0, 1)), shape);
    if (call->in[BIAS]) y = hst_to(hst_add(y, input(call, BIAS)), call->dtype);
    if (call->settings.activation == HST_GELU) y = hst_gelu(y);
    y = hst_masked(y, call->settings.dropout);
    return call->in[RESIDUAL] ? hst_add(input(call, RESIDUAL), y) : y;
}

static hst_tensor *fused(const op *call, hst_shape shape) {
    hst_context *context = call->context;
    const tensor *bias = call->in[BIAS], *residual = call->in[RESIDUAL];
    const tensor *x = hst_operand(call->in[X], call->dtype);
    const tensor *weight = hst_operand(call->in[WEIGHT], call->dtype);
    const bool records =
        needs_gradient(call, X) || needs_gradient(call, WEIGHT) || needs_gradient(call, BIAS);
    const tensor *preactivation = records && call->settings.activation != HST_IDENTITY
                                      ? hst_empty(context, call->dtype, shape)
                                      : NULL;
    tensor *y =
        hst_empty(context, residual ? hst_wider(call->dtype, residual->dtype) : call->dtype, shape);
    const gemm_args product = {
        .batch = 1,
        .m = rows_of(shape),
        .n = last_dim(y),
        .k = last_dim(x),
        .a = matrix_of(x),
        .b = transposed(matrix_of(weight)),
        .c = matrix_of(y),
        .finish = {buffer_in(bias ? hst_operand(bias, y->dtype) : NULL), buffer_in(preactivation),
                   call->settings.activation, call->settings.dropout,
                   buffer_in(residual ? hst_values(residual, residual->dtype) : NULL)},
    };
    RUN(context, gemm, &product);
    return hst_record(call, y, (const tensor *[]){x, weight, preactivation});
}

static hst_tensor *forward(op *call) {
    const tensor *x = call->in[X], *weight = call->in[WEIGHT];
    const tensor *bias = call->in[BIAS], *residual = call->in[RESIDUAL];
    if (!hst_check_weight(call, x, weight)) return NULL;
    hst_shape shape = x->shape;
    shape.dims[shape.rank - 1] = weight->shape.dims[0];
    if (bias && !hst_same_shape(bias->shape, HST_SHAPE(weight->shape.dims[0])))
        return hst_refuse(call, "%s does not match %s", hst_describe("bias", bias).text,
                          hst_describe("weight", weight).text);
    if (residual && !hst_same_shape(residual->shape, shape))
        return hst_refuse(call, "%s does not match the result %s",
                          hst_describe("residual", residual).text, hst_shape_text(shape).text);
    if (call->settings.activation != HST_IDENTITY && call->settings.activation != HST_GELU)
        return hst_refuse(call, "%d is not an activation", (int)call->settings.activation);
    call->settings.dropout = hst_dropout_mask(call, call->settings.constants[0]);
    return is_fused(call) ? fused(call, shape) : plain(call, shape);
}

/* One pass takes the gradient back through the epilogue, rounds it for the products, and sums it
 * for the bias. */
static const tensor *through_epilogue(node *self, const tensor *gradient, hst_dtype dtype) {
    const op_settings *s = &self->settings;
    const bool changes =
        gradient->dtype != dtype || s->activation != HST_IDENTITY || s->dropout.probability > 0;
    const bool is_spare = gradient->dtype == dtype && gradient->storage->references == 1 &&
                          gradient->storage->memory && !self->inputs[RESIDUAL];
    const tensor *sums =
        !changes || is_spare ? gradient : hst_empty(gradient->context, dtype, gradient->shape);
    const epilogue_backward_args args = {
        .rows = rows_of(gradient->shape),
        .columns = last_dim(gradient),
        .finish = {.preactivation = buffer_in(hst_saved(self, SAVED_PREACTIVATION)),
                   .activation = s->activation,
                   .dropout = s->dropout},
        .result_gradient = buffer_in(gradient),
        .sum_gradient = {changes ? data_of(sums) : NULL, dtype},
        .bias = hst_sink(self, BIAS),
    };
    if (changes || self->inputs[BIAS]) RUN(gradient->context, epilogue_backward, &args);
    return sums;
}

static void backward(node *self, hst_tensor *gradient) {
    hst_context *context = self->gradient.context;
    if (self->inputs[X] || self->inputs[WEIGHT] || self->inputs[BIAS]) {
        const tensor *x = hst_saved(self, SAVED_X), *weight = hst_saved(self, SAVED_WEIGHT);
        const matrix sums =
            matrix_of(through_epilogue(self, hst_open(gradient, "linear"), x->dtype));
        const int64_t rows = rows_of(self->gradient.shape);
        const int64_t in = last_dim(x), out = last_dim(&self->gradient);
        hst_product_into(
            context,
            (gemm_args){.m = out, .n = in, .k = rows, .a = transposed(sums), .b = matrix_of(x)},
            hst_sink(self, WEIGHT));
        hst_product_into(
            context, (gemm_args){.m = rows, .n = in, .k = out, .a = sums, .b = matrix_of(weight)},
            hst_sink(self, X));
    }
    hst_accumulate(self, RESIDUAL, gradient);
}

hst_tensor *hst_dense(hst_tensor *x, hst_tensor *weight, hst_tensor *bias,
                      hst_dense_options options) {
    static const op_kind kind = {"linear",
                                 .is_product = true,
                                 .inputs = 4,
                                 .optional_inputs = 2,
                                 .saved = SAVED_COUNT,
                                 .forward = forward,
                                 .backward = backward};
    const op_settings settings = {.activation = options.activation, .constants = {options.dropout}};
    return APPLY(&kind, settings, x, weight, bias, options.residual);
}

hst_tensor *hst_linear(hst_tensor *x, hst_tensor *weight, hst_tensor *bias) {
    return hst_dense(x, weight, bias, (hst_dense_options){0});
}
