/* Elementwise ops, with broadcasting. */
#include "tensor/ops/ops.h"

#include "math/constants.h"

static bool broadcast(hst_shape *shape, hst_shape other) {
    hst_shape wide = other.rank > shape->rank ? other : *shape;
    const hst_shape narrow = other.rank > shape->rank ? *shape : other;
    for (int axis = 0; axis < narrow.rank; axis++) {
        int64_t *dim = &wide.dims[axis + wide.rank - narrow.rank];
        if (*dim == 1) *dim = narrow.dims[axis];
        if (narrow.dims[axis] != *dim && narrow.dims[axis] != 1) return false;
    }
    *shape = wide;
    return true;
}

static tensor *compute(const op *call) {
    hst_shape shape = {0};
    for (int i = 0; i < call->kind->inputs; i++)
        if (!broadcast(&shape, call->in[i]->shape))
            hst_refuse(call, "shapes %s and %s do not broadcast", hst_shape_text(shape).text,
                       hst_shape_text(call->in[i]->shape).text);
    const op_settings *s = &call->settings;
    tensor *y = hst_empty(call->context, call->dtype, shape);
    map_args args = {
        .op = s->map, .constants = {s->constants[0], s->constants[1]}, .stream = s->dropout.stream};
    hst_map(args, y, call->kind->inputs, (const tensor *const *)call->in);
    return y;
}

/* Keeps as many of its inputs as the kind says. */
static hst_tensor *saving_inputs(op *call) {
    return hst_record(call, compute(call), (const tensor *const *)call->in);
}

static hst_tensor *saving_result(op *call) {
    tensor *y = compute(call);
    return hst_record(call, y, (const tensor *[]){y});
}

static hst_tensor *without_gradient(op *call) { return hst_handle(compute(call)); }

#define MAPPING(name) ((op_settings){.map = MAP_##name})

static hst_tensor *negated(hst_tensor *x) { return hst_affine(x, -1, 0); }

static void add_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, g);
    hst_accumulate(self, 1, g);
}

hst_tensor *hst_add(hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {"add", .inputs = 2, .forward = saving_inputs,
                                 .backward = add_backward};
    return APPLY(&kind, MAPPING(ADD), a, b);
}

static void sub_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, g);
    if (self->inputs[1]) hst_accumulate(self, 1, negated(g));
}

hst_tensor *hst_sub(hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {"sub", .inputs = 2, .forward = saving_inputs,
                                 .backward = sub_backward};
    return APPLY(&kind, MAPPING(SUB), a, b);
}

/* An fp32 scalar can meet 16-bit values, and its gradient must not be formed in their range. */
static hst_tensor *wide_enough(const node *self, int index, hst_tensor *g) {
    return self->inputs[index]->gradient.dtype == HST_FP32 ? hst_to(g, HST_FP32) : g;
}

static void mul_backward(node *self, hst_tensor *g) {
    for (int i = 0; i < 2; i++)
        if (self->inputs[i])
            hst_accumulate(self, i, hst_mul(wide_enough(self, i, g), saved(self, 1 - i)));
}

hst_tensor *hst_mul(hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {"mul", .inputs = 2, .saved = 2, .forward = saving_inputs,
                                 .backward = mul_backward};
    return APPLY(&kind, MAPPING(MUL), a, b);
}

static void div_backward(node *self, hst_tensor *g) {
    hst_tensor *b = saved(self, 1), *share = hst_div(hst_to(g, HST_FP32), b);
    hst_accumulate(self, 0, share);
    if (self->inputs[1])
        hst_accumulate(self, 1,
                       negated(hst_mul(share, hst_div(hst_to(saved(self, 0), HST_FP32), b))));
}

hst_tensor *hst_div(hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {"div", .inputs = 2, .saved = 2, .forward = saving_inputs,
                                 .backward = div_backward};
    return APPLY(&kind, MAPPING(DIV), a, b);
}

hst_tensor *hst_less(hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {"less", .inputs = 2, .forward = without_gradient};
    return APPLY(&kind, MAPPING(LESS), a, b);
}

static hst_tensor *where_forward(op *call) {
    /* The condition has no say, unless the policy has overruled all the inputs. */
    if (call->dtype == hst_widest_input(call, 0)) call->dtype = hst_widest_input(call, 1);
    return saving_inputs(call);
}

static void where_backward(node *self, hst_tensor *g) {
    hst_tensor *condition = saved(self, 0), *zero = hst_scalar(self->gradient.context, 0);
    if (self->inputs[1]) hst_accumulate(self, 1, hst_where(condition, g, zero));
    if (self->inputs[2]) hst_accumulate(self, 2, hst_where(condition, zero, g));
}

hst_tensor *hst_where(hst_tensor *condition, hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {"where",
                                 .inputs = 3,
                                 .integer_inputs = 1,
                                 .saved = 1,
                                 .forward = where_forward,
                                 .backward = where_backward};
    return APPLY(&kind, MAPPING(WHERE), condition, a, b);
}

static void affine_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, hst_affine(g, self->settings.constants[0], 0));
}

hst_tensor *hst_affine(hst_tensor *x, float factor, float offset) {
    static const op_kind kind = {"affine", .inputs = 1, .forward = saving_inputs,
                                 .backward = affine_backward};
    return APPLY(&kind, ((op_settings){.map = MAP_AFFINE, .constants = {factor, offset}}), x);
}

static void exp_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, hst_mul(g, saved(self, 0)));
}

hst_tensor *hst_exp(hst_tensor *x) {
    static const op_kind kind = {"exp", .inputs = 1, .saved = 1, .forward = saving_result,
                                 .backward = exp_backward};
    return APPLY(&kind, MAPPING(EXP), x);
}

static void log_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, hst_div(g, saved(self, 0)));
}

hst_tensor *hst_log(hst_tensor *x) {
    static const op_kind kind = {"log", .inputs = 1, .saved = 1, .forward = saving_inputs,
                                 .backward = log_backward};
    return APPLY(&kind, MAPPING(LOG), x);
}

static void sqrt_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, hst_div(g, hst_affine(saved(self, 0), 2, 0)));
}

hst_tensor *hst_sqrt(hst_tensor *x) {
    static const op_kind kind = {"sqrt", .inputs = 1, .saved = 1, .forward = saving_result,
                                 .backward = sqrt_backward};
    return APPLY(&kind, MAPPING(SQRT), x);
}

static hst_tensor *sigmoid_slope(hst_tensor *y) { return hst_mul(y, hst_affine(y, -1, 1)); }

static void sigmoid_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, hst_mul(g, sigmoid_slope(hst_to(saved(self, 0), HST_FP32))));
}

hst_tensor *hst_sigmoid(hst_tensor *x) {
    static const op_kind kind = {"sigmoid", .inputs = 1, .saved = 1, .forward = saving_result,
                                 .backward = sigmoid_backward};
    return APPLY(&kind, MAPPING(SIGMOID), x);
}

static void gelu_backward(node *self, hst_tensor *g) {
    hst_tensor *x = hst_to(saved(self, 0), HST_FP32), *square = hst_mul(x, x);
    hst_tensor *gate = hst_sigmoid(hst_mul(x, hst_affine(square, GELU_B, GELU_A)));
    hst_tensor *steepness = hst_mul(x, hst_affine(square, 3 * GELU_B, GELU_A));
    hst_tensor *is_curved =
        hst_less(square, hst_scalar(self->gradient.context, GELU_FLAT * GELU_FLAT));
    hst_tensor *slope =
        hst_where(is_curved, hst_add(gate, hst_mul(sigmoid_slope(gate), steepness)), gate);
    hst_accumulate(self, 0, hst_mul(g, slope));
}

hst_tensor *hst_gelu(hst_tensor *x) {
    static const op_kind kind = {"gelu", .inputs = 1, .saved = 1, .forward = saving_inputs,
                                 .backward = gelu_backward};
    return APPLY(&kind, MAPPING(GELU), x);
}

static hst_tensor *masked_forward(op *call) {
    return call->settings.dropout.probability > 0 ? saving_inputs(call) : input(call, 0);
}

static void masked_backward(node *self, hst_tensor *g) {
    hst_accumulate(self, 0, hst_masked(g, self->settings.dropout));
}

hst_tensor *hst_masked(hst_tensor *x, dropout_mask mask) {
    static const op_kind kind = {"dropout", .inputs = 1, .forward = masked_forward,
                                 .backward = masked_backward};
    return APPLY(
        &kind,
        ((op_settings){.map = MAP_DROPOUT, .constants = {mask.probability}, .dropout = mask}), x);
}

static hst_tensor *dropout_forward(op *call) {
    return hst_masked(hst_to(input(call, 0), call->dtype),
                      hst_dropout_mask(call, call->settings.constants[0]));
}

hst_tensor *hst_dropout(hst_tensor *x, float probability) {
    static const op_kind kind = {"dropout", .inputs = 1, .forward = dropout_forward};
    return APPLY(&kind, (op_settings){.constants = {probability}}, x);
}
