#include "amp/amp.h"

#include <math.h>

hst_policy hst_policy_for(hst_dtype forward) {
    const bool needs_scaling = forward == HST_FP16;
    return (hst_policy){
        .forward = forward,
        .scaler.strategy = needs_scaling ? HST_SCALER_DYNAMIC : HST_SCALER_FIXED,
        .scaler.initial_scale = needs_scaling ? 65536 : 1,
        .scaler.min_scale = 1,
        .scaler.max_scale = 0x1p32F,
        .scaler.growth = 2,
        .scaler.backoff = 0.5F,
        .scaler.growth_interval = 2000,
        .scaler.hysteresis = 1,
        .scaler.patience = 20,
    };
}

hst_status hst_require(bool holds, const char *setting, double value, const char *rule) {
    if (holds && isfinite(value)) return HST_OK;
    return hst_fail(HST_INVALID, "%s is %g, but must be %s", setting, value, rule);
}

hst_status hst_policy_check(const hst_policy *policy) {
    const hst_scaler_options *s = &policy->scaler;
    if (!is_computable(policy->forward))
        return hst_fail(HST_INVALID, "the precision is %s, but must be fp32, bf16 or fp16",
                        hst_dtype_name(policy->forward));
    HST_TRY(hst_require(policy->max_grad_norm >= 0, "max_grad_norm", policy->max_grad_norm,
                        "0 or more"));
    HST_TRY(hst_require(s->initial_scale > 0, "initial_scale", s->initial_scale, "above 0"));
    HST_TRY(hst_require(s->patience > 0, "patience", s->patience, "1 or more"));
    if (s->strategy == HST_SCALER_FIXED) return HST_OK;
    HST_TRY(hst_require(s->strategy == HST_SCALER_DYNAMIC, "strategy", s->strategy,
                        "an hst_scaler_strategy"));
    HST_TRY(hst_require(s->min_scale > 0 && s->min_scale <= s->initial_scale, "min_scale",
                        s->min_scale, "above 0 and at most initial_scale"));
    HST_TRY(hst_require(s->max_scale >= s->initial_scale, "max_scale", s->max_scale,
                        "at least initial_scale"));
    HST_TRY(hst_require(s->growth >= 1, "growth", s->growth, "1 or more"));
    HST_TRY(hst_require(s->backoff > 0 && s->backoff < 1, "backoff", s->backoff, "in (0, 1)"));
    HST_TRY(
        hst_require(s->growth_interval > 0, "growth_interval", s->growth_interval, "1 or more"));
    return hst_require(s->hysteresis > 0, "hysteresis", s->hysteresis, "1 or more");
}
