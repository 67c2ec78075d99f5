/* A policy says how a model is trained in mixed precision. It is a plain value:
 *
 *   hst_policy policy = hst_policy_for(HST_FP16);
 *   policy.max_grad_norm = 1;
 */
#ifndef HALFSTEP_POLICY_H
#define HALFSTEP_POLICY_H

#include "dtype.h"

HST_BEGIN_DECLS

typedef enum {
    HST_SCALER_FIXED,   /* the scale never moves; overflows are still skipped */
    HST_SCALER_DYNAMIC, /* backs off on overflow, grows after a run of clean steps */
} hst_scaler_strategy;

typedef struct {
    hst_scaler_strategy strategy;
    float initial_scale;
    float min_scale, max_scale;
    float growth, backoff; /* the factors that move the scale */
    int growth_interval;   /* clean steps in a row before it grows */
    int hysteresis;        /* overflows in a row before it backs off */
    int patience;          /* overflows in a row with no room to back off that make a stall */
} hst_scaler_options;

typedef struct {
    /* The dtype of linear, matmul and attention under autocast. Parameters, their gradients and
     * the ops that need the range stay fp32. HST_FP32 switches autocast off. */
    hst_dtype forward;
    hst_scaler_options scaler;
    float max_grad_norm; /* the limit on the global gradient norm; 0 for none */
} hst_policy;

/* fp16 gets a dynamic scale that starts at 65536; bf16 and fp32 a fixed scale of 1. */
HST_API hst_policy hst_policy_for(hst_dtype forward);

/* Fails, naming the setting, if the policy cannot be used. */
HST_API hst_status hst_policy_check(const hst_policy *policy);

HST_END_DECLS
#endif
