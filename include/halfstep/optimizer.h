/* Loss scaling, clipping and AdamW on raw buffers, for an engine with its own backward pass.
 *
 *   hst_policy policy = hst_policy_for(HST_FP16);
 *   hst_optimizer *optimizer = hst_optimizer_new(device, &policy, NULL);
 *   hst_optimizer_add(optimizer, "fc1.weight", &(hst_buffers){
 *       .count = n, .weights = w, .weight_dtype = HST_FP16,
 *       .gradients = g, .gradient_dtype = HST_FP16});
 *
 *   hst_loss_scale(optimizer, &scale);
 *   my_backward(scale);
 *   hst_step(optimizer, &report);
 *   if (report.outcome == HST_STEP_SKIPPED) printf("overflow in %s\n", report.culprit);
 *
 * A step makes two passes. The first reads the gradients for their norm and for overflow. The
 * second unscales, clips, updates and writes the 16-bit weights. Gradients are only ever read: the
 * caller zeroes or overwrites them, after a skipped step too. */
#ifndef HALFSTEP_OPTIMIZER_H
#define HALFSTEP_OPTIMIZER_H

#include "device.h"
#include "policy.h"

HST_BEGIN_DECLS

typedef struct hst_optimizer hst_optimizer;

/* The rate climbs in a line to its peak, then falls along a cosine. Only applied steps count. */
typedef struct {
    int64_t warmup_steps;
    int64_t total_steps; /* where the fall ends; 0 for no fall */
    float final_ratio;   /* the last rate, as a share of the peak */
} hst_schedule;

/* Runs between the scan and the decision, with each parameter's sum of squared gradients in the
 * device's memory. Processes that each hold a shard add theirs up here, and so decide alike. */
typedef hst_status (*hst_reduce_fn)(void *user, double *squares, int64_t count);

typedef struct {
    float learning_rate;
    double beta1, beta2;
    float epsilon;
    float weight_decay;
    hst_schedule schedule;
    hst_reduce_fn reduce; /* optional */
    void *reduce_user;
} hst_optimizer_options;

/* One parameter, in the device's memory. The buffers stay the caller's. */
typedef struct {
    int64_t count;
    /* 16-bit weights get an fp32 master inside the optimizer. Overwriting them is safe: the master
     * follows any element that no longer matches it. */
    void *weights;
    hst_dtype weight_dtype;
    const void *gradients; /* times the loss scale; NULL leaves the parameter out of the step */
    hst_dtype gradient_dtype;
    void *working; /* optional: a 16-bit copy of fp32 weights, which each applied step rewrites */
    hst_dtype working_dtype;
    bool no_decay;
} hst_buffers;

typedef enum {
    HST_STEP_APPLIED,
    HST_STEP_SKIPPED, /* a gradient was inf or NaN; weights, moments and schedule are unchanged */
    HST_STEP_STALLED, /* skipped, once too often at a scale that cannot go lower */
} hst_step_outcome;

typedef struct {
    hst_step_outcome outcome;
    float loss;          /* of a trainer's latest backward pass; otherwise NaN */
    double grad_norm;    /* unscaled, before clipping */
    float scale;         /* the loss scale that this step's gradients carried */
    float learning_rate; /* as scheduled for this step */
    int64_t applied_steps, skipped_steps;
    const char *culprit; /* the last-added parameter whose gradient overflowed, or NULL */
} hst_step_report;

/* PyTorch's: rate 1e-3, betas 0.9 and 0.999, epsilon 1e-8, decay 0.01, no schedule. */
HST_API hst_optimizer_options hst_optimizer_defaults(void);

/* A NULL policy is fp32's, and NULL options are the defaults. */
HST_API hst_optimizer *hst_optimizer_new(hst_device *device, const hst_policy *policy,
                                         const hst_optimizer_options *options);
HST_API void hst_optimizer_free(hst_optimizer *optimizer);

/* Parameters are numbered from 0 as they are added. A repeated name is refused, and so are weights
 * that overlap another parameter's. */
HST_API hst_status hst_optimizer_add(hst_optimizer *optimizer, const char *name,
                                     const hst_buffers *buffers);

/* Points a parameter at other gradients, or at none. */
HST_API hst_status hst_optimizer_set_gradients(hst_optimizer *optimizer, int64_t parameter,
                                               const void *gradients, hst_dtype dtype);

/* What to multiply the next loss by. Waits for the device. */
HST_API hst_status hst_loss_scale(hst_optimizer *optimizer, float *scale);

/* Takes one step. With a NULL report it does not wait for the device. */
HST_API hst_status hst_step(hst_optimizer *optimizer, hst_step_report *report);

/* The report of the latest step. Waits for the device. */
HST_API hst_status hst_optimizer_report(hst_optimizer *optimizer, hst_step_report *report);

HST_END_DECLS
#endif
