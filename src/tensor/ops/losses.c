/* Cross-entropy, alone and fused with the output head. */
#include "tensor/ops/ops.h"

static bool check_labels(const op *call, const tensor *x, const tensor *labels) {
    hst_shape rows = x->shape;
    rows.rank--;
    if (labels->dtype != HST_I32 || rows.rank < 0 || !hst_same_shape(rows, labels->shape))
        hst_refuse(call, "%s needs an i32 label for each row, not %s %s",
                   hst_describe("input", x).text, hst_dtype_name(labels->dtype),
                   hst_describe("labels", labels).text);
    return !has_failed(x);
}

static hst_tensor *mean_of_all(hst_tensor *x) {
    return hst_reshape(hst_mean(hst_reshape(x, HST_SHAPE(hst_count_of(x))), 0), (hst_shape){0});
}

static hst_tensor *cross_entropy_forward(op *call) {
    if (!check_labels(call, call->in[0], call->in[1])) return NULL;
    hst_tensor *log_likelihoods = hst_log_softmax(hst_to(input(call, 0), HST_FP32), -1);
    return hst_affine(mean_of_all(hst_pick(log_likelihoods, input(call, 1))), -1, 0);
}

hst_tensor *hst_cross_entropy(hst_tensor *logits, hst_tensor *labels) {
    static const op_kind kind = {"cross_entropy", .inputs = 2, .integer_inputs = 1 << 1,
                                 .forward = cross_entropy_forward};
    return APPLY(&kind, NO_SETTINGS, logits, labels);
}

/* ---- The output head.
 *
 * Each chunk of logits becomes its own gradient while it is at hand, and goes straight into the
 * gradients of x and the weight, since making the logits again would cost a third more. Those two
 * are fp32 and are formed for the loss scale that is expected; any other costs one more pass. */

enum { X, WEIGHT, LABELS };
enum { SAVED_X_GRADIENT = X, SAVED_WEIGHT_GRADIENT = WEIGHT, SAVED_SCALE, SAVED_COUNT };

/* The logits' gradient lies in [-1, 1]. Stored times this, it uses fp16's whole range. */
#define LOGIT_GRADIENT_BOOST 0x1p15F

typedef struct {
    const tensor *x, *weight, *labels, *logits, *losses, *factor;
    const tensor *x_gradient, *weight_gradient; /* optional */
} head;

static void run_chunk(const head *h, int64_t first, int64_t rows) {
    hst_context *context = h->x->context;
    const int64_t classes = h->weight->shape.dims[0], width = last_dim(h->x);
    const matrix weight = matrix_of(h->weight), logits = matrix_of(h->logits);
    matrix x = matrix_of(h->x);
    x.data = element_at(x.data, x.dtype, first * width);

    RUN(context, gemm, &(gemm_args){1, rows, classes, width, x, transposed(weight), .c = logits});
    const cross_entropy_args scoring = {
        .rows = rows,
        .classes = classes,
        .row_stride = logits.row_stride,
        .logits = buffer_in(h->logits),
        .labels = (int32_t *)data_of(h->labels) + first,
        .losses = (float *)data_of(h->losses) + first,
        .factor = h->factor ? LOGIT_GRADIENT_BOOST : 0,
    };
    RUN(context, cross_entropy, &scoring);

    const float *factor = data_of(h->factor);
    if (h->x_gradient)
        hst_product_into(
            context, (gemm_args){1, rows, width, classes, logits, weight, .factor = factor},
            (gradient_sink){{(float *)data_of(h->x_gradient) + first * width, HST_FP32}, false});
    hst_product_into(context,
                     (gemm_args){1, classes, width, rows, transposed(logits), x, .factor = factor},
                     (gradient_sink){buffer_in(h->weight_gradient), first > 0});
}

static const tensor *gradient_for(const op *call, int index) {
    return needs_gradient(call, index) ? hst_empty(call->context, HST_FP32, call->in[index]->shape)
                                       : NULL;
}

static hst_tensor *fused_head(const op *call) {
    hst_context *context = call->context;
    const int64_t rows = hst_element_count(call->in[LABELS]->shape);
    const tensor *scale = hst_adopt(context->modes.loss_scale);
    head h = {
        .x = hst_operand(call->in[X], call->dtype),
        .weight = hst_operand(call->in[WEIGHT], call->dtype),
        .labels = hst_values(call->in[LABELS], HST_I32),
        .losses = hst_empty(context, HST_FP32, HST_SHAPE(rows)),
        .x_gradient = gradient_for(call, X),
        .weight_gradient = gradient_for(call, WEIGHT),
    };
    if (h.x_gradient || h.weight_gradient)
        h.factor = hst_open(
            hst_affine(hst_handle(scale), 1 / (LOGIT_GRADIENT_BOOST * (float)rows), 0), "head");

    /* Logits that feed no product can stay in fp32. */
    const hst_dtype dtype = h.factor ? call->dtype : HST_FP32;
    const int64_t stride = round_up(call->in[WEIGHT]->shape.dims[0], LOGIT_ALIGNMENT);
    const int64_t chunks =
        ceil_div(rows * stride * element_bytes(dtype), context->device->kernels->logit_bytes);
    const int64_t chunk = min64(round_up(ceil_div(rows, chunks), LOGIT_ALIGNMENT), rows);
    h.logits = hst_empty(context, dtype, HST_SHAPE(chunk, stride));
    for (int64_t first = 0; first < rows && !context->error; first += chunk)
        run_chunk(&h, first, min64(chunk, rows - first));

    tensor *loss = hst_open(mean_of_all(hst_handle(h.losses)), "head");
    return hst_record(call, loss, (const tensor *[]){h.x_gradient, h.weight_gradient, scale});
}

static hst_tensor *head_forward(op *call) {
    if (!hst_check_weight(call, call->in[X], call->in[WEIGHT]) ||
        !check_labels(call, call->in[X], call->in[LABELS]))
        return NULL;
    if (is_fused(call)) return fused_head(call);
    multiply_in(call);
    return hst_cross_entropy(hst_linear(input(call, X), input(call, WEIGHT), NULL),
                             input(call, LABELS));
}

static void head_backward(node *self, hst_tensor *gradient) {
    const tensor *expected = hst_saved(self, SAVED_SCALE);
    const bool as_expected = hst_open(gradient, "head")->storage == expected->storage;
    hst_tensor *correction = as_expected ? NULL : hst_div(gradient, hst_handle(expected));
    for (int i = X; i <= WEIGHT; i++)
        if (self->inputs[i])
            hst_accumulate(self, i,
                           correction ? hst_mul(saved(self, i), correction) : saved(self, i));
}

hst_tensor *hst_linear_cross_entropy(hst_tensor *x, hst_tensor *weight, hst_tensor *labels) {
    static const op_kind kind = {
        "linear_cross_entropy",        .is_product = true,   .inputs = 3,
        .integer_inputs = 1 << LABELS, .saved = SAVED_COUNT, .forward = head_forward,
        .backward = head_backward};
    return APPLY(&kind, NO_SETTINGS, x, weight, labels);
}
