/* What happens around every op: checking its inputs, autocast, and a scope for its temporaries. */
#include "amp/amp.h"
#include "tensor/tape.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

hst_tensor *hst_refuse(const op *call, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return hst_handle(hst_poison(call->context, HST_INVALID, "%s: %s", call->kind->name, message));
}

tensor_text hst_describe(const char *role, const tensor *x) {
    tensor_text t;
    const shape_text shape = hst_shape_text(x->shape);
    if (x->node && x->node->name)
        snprintf(t.text, sizeof t.text, "%.16s \"%.80s\" %s", role, x->node->name, shape.text);
    else
        snprintf(t.text, sizeof t.text, "%.16s %s", role, shape.text);
    return t;
}

bool hst_resolve_axis(const op *call, int *axis) {
    const int rank = call->in[0]->shape.rank;
    if (*axis < -rank || *axis >= rank) {
        hst_refuse(call, "%s has no axis %d", hst_describe("input", call->in[0]).text, *axis);
        return false;
    }
    if (*axis < 0) *axis += rank;
    return true;
}

dropout_mask hst_dropout_mask(const op *call, float probability) {
    if (!(probability >= 0 && probability < 1))
        hst_refuse(call, "the dropout is %g, but must be in [0, 1)", probability);
    if (probability == 0 || !call->context->modes.training) return (dropout_mask){0};
    return (dropout_mask){probability, next_stream(call->context)};
}

/* Neither 16-bit format holds the other. */
hst_dtype hst_wider(hst_dtype a, hst_dtype b) { return a == b ? a : HST_FP32; }

hst_dtype hst_widest_input(const op *call, int first) {
    const tensor *leader = NULL;
    hst_dtype widest = HST_FP32;
    for (int i = first; i < call->kind->inputs; i++) {
        const tensor *x = call->in[i];
        if (!x || !is_computable(x->dtype)) continue;
        if (!leader || (leader->shape.rank == 0 && x->shape.rank > 0))
            leader = x, widest = x->dtype;
        else if (x->shape.rank > 0 || leader->shape.rank == 0)
            widest = hst_wider(widest, x->dtype);
    }
    return widest;
}

/* A parameter's layer is its name up to the last dot. */
static bool name_layer_after(const tensor *x, op_place *place) {
    const char *name = x && x->node ? x->node->name : NULL;
    if (!name) return false;
    const char *dot = strrchr(name, '.');
    const int64_t length =
        min64(dot ? dot - name : (int64_t)strlen(name), HST_LAYER_NAME_BYTES - 1);
    memcpy(place->layer, name, length);
    place->layer[length] = '\0';
    return true;
}

hst_dtype hst_linear_dtype(hst_tensor *weight) {
    const tensor *t = hst_open(weight, "linear_dtype");
    if (!t || !t->context->modes.policy) return t ? t->dtype : HST_FP32;
    op_place place = t->context->modes.place;
    name_layer_after(t, &place);
    return hst_dtype_under(t->context->modes.policy, "linear", place.layer, t->dtype);
}

/* Chooses the op's dtype. The ops that it is made of then follow their inputs. */
static void autocast(op *call) {
    modes *m = &call->context->modes;
    const hst_policy *policy = m->policy;
    if (!m->place.op) {
        m->place.op = call->kind->name;
        for (int i = 0; i < call->kind->inputs && !name_layer_after(call->in[i], &m->place);) i++;
        m->has_fp32_gradients = policy && policy->backward != policy->forward;
        m->has_narrow_sums = policy && !policy->fp32_sums;
    }
    call->dtype = hst_widest_input(call, 0);
    if (policy)
        call->dtype = hst_dtype_under(policy, call->kind->name, m->place.layer, call->dtype);
    m->policy = NULL;

    for (int i = 0; call->kind->is_product && i < call->kind->inputs; i++) {
        const tensor *x = call->in[i];
        if (x && x->dtype != call->dtype && element_bytes(x->dtype) == 2)
            call->in[i] = hst_open(hst_to(input(call, i), HST_FP32), call->kind->name);
    }
}

static void check_inputs(const op *call) {
    const op_kind *kind = call->kind;
    for (int i = 0; i < kind->inputs; i++) {
        const tensor *x = call->in[i];
        if (!x && i < kind->inputs - kind->optional_inputs)
            hst_refuse(call, "argument %d is NULL", i + 1);
        else if (x && x->context != call->context)
            hst_refuse(call, "argument %d belongs to another context", i + 1);
        else if (x && !is_computable(x->dtype) && !(kind->integer_inputs >> i & 1))
            hst_refuse(call, "argument %d is %s, not fp32, bf16 or fp16", i + 1,
                       hst_dtype_name(x->dtype));
    }
}

hst_tensor *hst_apply(const op_kind *kind, op_settings settings, hst_tensor *const *inputs) {
    op call = {.kind = kind, .settings = settings};
    for (int i = kind->inputs - 1; i >= 0; i--) {
        call.in[i] = inputs[i] ? hst_open(inputs[i], kind->name) : NULL;
        if (call.in[i]) call.context = call.in[i]->context;
    }
    hst_context *context = call.context;
    if (!context) return hst_handle(hst_open(NULL, kind->name));

    check_inputs(&call);
    scope temporaries = hst_enter(context);
    if (!context->error) autocast(&call);
    hst_tensor *made = context->error ? NULL : kind->forward(&call);
    tensor *result = context->error ? NULL : hst_open(made, kind->name);
    if (context->inspection && result && !temporaries.modes.place.op) hst_inspect_op(&call, result);
    /* The caller gets a handle of its own, even from an op that had nothing to do. */
    if (result && ((slot *)result)->depth <= temporaries.depth) result = hst_adopt(result);
    return hst_handle(
        hst_leave(context, temporaries, context->error ? &context->poison.value : result));
}
