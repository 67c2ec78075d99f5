#include "amp/amp.h"

#include <string.h>

/* Each op, with the last level at which it is kept in fp32. */
enum { PRODUCT = -1, NEVER = HST_O0 };

static const struct {
    const char *name;
    int fp32_through;
} ops[] = {
    {"linear", PRODUCT},     {"matmul", PRODUCT},
    {"attention", PRODUCT},  {"linear_cross_entropy", PRODUCT},
    {"exp", HST_O3},         {"log", HST_O3},
    {"sqrt", HST_O3},        {"cross_entropy", HST_O3},
    {"layer_norm", HST_O2},  {"softmax", HST_O1},
    {"log_softmax", HST_O1}, {"sum", HST_O1},
    {"mean", HST_O1},        {"add", NEVER},
    {"sub", NEVER},          {"mul", NEVER},
    {"div", NEVER},          {"affine", NEVER},
    {"sigmoid", NEVER},      {"gelu", NEVER},
    {"dropout", NEVER},      {"max", NEVER},
    {"embedding", NEVER},    {"where", NEVER},
    {"less", NEVER},
};

const char *hst_op_name(int index) {
    return index >= 0 && index < COUNT_OF(ops) ? ops[index].name : NULL;
}

static int op_index(const char *name) {
    for (int i = 0; i < COUNT_OF(ops); i++)
        if (ops[i].name[0] == name[0] && strcmp(ops[i].name, name) == 0) return i;
    return -1;
}

hst_policy hst_policy_at(hst_level level, hst_dtype dtype) {
    if (level == HST_O0) dtype = HST_FP32;
    const bool is_narrow = level >= HST_O2 && dtype != HST_FP32;
    hst_policy policy = {
        .forward = dtype,
        .backward = dtype,
        .parameters = is_narrow ? dtype : HST_FP32,
        .weights = !is_narrow        ? HST_WEIGHTS_FP32
                   : level == HST_O2 ? HST_WEIGHTS_MASTER
                                     : HST_WEIGHTS_STOCHASTIC,
        .fp32_sums = true,
        .scaler = hst_scaler_defaults(dtype),
        .max_grad_norm = level == HST_O3 ? 1 : 0,
    };
    if (dtype == HST_FP16 && is_narrow) policy.scaler.initial_scale /= level == HST_O2 ? 2 : 4;
    for (int i = 0; i < COUNT_OF(ops); i++)
        policy.op_classes[i] = ops[i].fp32_through == PRODUCT      ? HST_REDUCED
                               : (int)level <= ops[i].fp32_through ? HST_KEEPS_FP32
                                                                   : HST_FOLLOWS_INPUTS;
    return policy;
}

hst_policy hst_policy_for(hst_dtype dtype) {
    return hst_policy_at(dtype == HST_FP32 ? HST_O0 : HST_O1, dtype);
}

static hst_status check_op(const char *op) {
    return op_index(op) < 0 ? hst_fail(HST_INVALID, "unknown op \"%s\"", op) : HST_OK;
}

hst_status hst_policy_set_op(hst_policy *policy, const char *op, hst_op_class op_class) {
    HST_TRY(check_op(op));
    HST_TRY(hst_require((unsigned)op_class <= HST_KEEPS_FP32, "the op's class", op_class,
                        "an hst_op_class"));
    policy->op_classes[op_index(op)] = op_class;
    return HST_OK;
}

static hst_status check_dtype(const char *setting, hst_dtype dtype) {
    if (is_computable(dtype)) return HST_OK;
    return hst_fail(HST_INVALID, "%s is %s, but must be fp32, bf16 or fp16", setting,
                    hst_dtype_name(dtype));
}

hst_status hst_policy_set_layer(hst_policy *policy, const char *layer, hst_dtype dtype) {
    HST_TRY(check_dtype("a layer's dtype", dtype));
    int i = 0;
    while (i < policy->layer_count && strcmp(policy->layers[i].name, layer) != 0) i++;
    if (!*layer || strlen(layer) >= HST_LAYER_NAME_BYTES || i >= HST_MAX_LAYER_OVERRIDES)
        return hst_fail(HST_INVALID, "layer \"%s\": a policy takes up to %d names of 1 to %d bytes",
                        layer, HST_MAX_LAYER_OVERRIDES, HST_LAYER_NAME_BYTES - 1);
    policy->layer_count += i == policy->layer_count;
    policy->layers[i] = (hst_layer_override){.dtype = dtype};
    memcpy(policy->layers[i].name, layer, strlen(layer) + 1);
    return HST_OK;
}

static const hst_layer_override *override_for(const hst_policy *policy, const char *layer) {
    const hst_layer_override *best = NULL;
    for (const hst_layer_override *o = policy->layers;
         layer && o < policy->layers + policy->layer_count; o++) {
        const size_t length = strlen(o->name);
        const bool covers =
            strncmp(layer, o->name, length) == 0 && (!layer[length] || layer[length] == '.');
        if (covers && (!best || length > strlen(best->name))) best = o;
    }
    return best;
}

hst_dtype hst_dtype_under(const hst_policy *policy, const char *op, const char *layer,
                          hst_dtype input) {
    const int index = op_index(op);
    if (index < 0) return input;
    const hst_layer_override *override = override_for(policy, layer);
    const hst_dtype reduced = override ? override->dtype : policy->forward;
    if (reduced == HST_FP32 || policy->op_classes[index] == HST_KEEPS_FP32) return HST_FP32;
    return policy->op_classes[index] == HST_REDUCED ? reduced : input;
}

hst_status hst_policy_dtype(const hst_policy *policy, const char *op, const char *layer,
                            hst_dtype input, hst_dtype *dtype) {
    HST_TRY(check_op(op));
    *dtype = hst_dtype_under(policy, op, layer, input);
    return HST_OK;
}

hst_status hst_require(bool holds, const char *setting, double value, const char *rule) {
    if (holds && isfinite(value)) return HST_OK;
    return hst_fail(HST_INVALID, "%s is %g, but must be %s", setting, value, rule);
}

hst_status hst_policy_check(const hst_policy *p) {
    HST_TRY(check_dtype("the precision", p->forward));
    HST_TRY(check_dtype("the parameters' dtype", p->parameters));
    if (p->backward != p->forward && p->backward != HST_FP32)
        return hst_fail(HST_INVALID,
                        "the backward dtype is %s, but must be the forward one or fp32",
                        hst_dtype_name(p->backward));
    HST_TRY(hst_require((unsigned)p->weights <= HST_WEIGHTS_STOCHASTIC, "weights", p->weights,
                        "an hst_weight_storage"));
    HST_TRY(hst_require((unsigned)p->moments <= HST_MOMENTS_8BIT, "moments", p->moments,
                        "an hst_moment_storage"));
    if ((p->weights == HST_WEIGHTS_FP32) != (p->parameters == HST_FP32))
        return hst_fail(HST_INVALID, "fp32 weights go with fp32 parameters (O0 and O1), and the "
                                     "other storages with 16-bit ones (O2 and O3)");
    if (p->weights == HST_WEIGHTS_SPLIT && p->parameters != HST_BF16)
        return hst_fail(HST_INVALID, "split weights need bf16 parameters, not %s",
                        hst_dtype_name(p->parameters));
    HST_TRY(hst_require(p->max_grad_value >= 0, "max_grad_value", p->max_grad_value, "0 or more"));
    HST_TRY(hst_require(p->max_grad_norm >= 0, "max_grad_norm", p->max_grad_norm, "0 or more"));
    HST_TRY(hst_require((unsigned)p->layer_count <= HST_MAX_LAYER_OVERRIDES, "layer_count",
                        p->layer_count, "as hst_policy_set_layer left it"));
    return hst_scaler_check_options(&p->scaler);
}
