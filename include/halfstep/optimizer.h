/* The mixed-precision step on raw buffers, for an engine with its own backward pass.
 *
 *   hst_policy policy = hst_policy_at(HST_O2, HST_FP16);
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

#include "policy.h"

HST_BEGIN_DECLS

typedef struct hst_optimizer hst_optimizer;

typedef enum { HST_ADAMW, HST_ADAM, HST_SGD } hst_algorithm;

/* The settings of a group of parameters, as in PyTorch. */
typedef struct {
    float learning_rate;
    float weight_decay;
    double beta1, beta2; /* Adam and AdamW */
    float epsilon;
    float momentum; /* SGD */
    bool nesterov;
} hst_group;

/* Every optimizer starts with two groups: the one in its options, and the same without decay. */
enum { HST_DECAY, HST_NO_DECAY };

/* A factor on every group's rate, which climbs in a line to 1 and then falls along a cosine. Only
 * applied steps count. For another shape, set the groups' rates from the report's applied_steps. */
typedef struct {
    int64_t warmup_steps;
    int64_t total_steps; /* where the fall ends; 0 for no fall */
    float final_ratio;
} hst_schedule;

/* Runs between the scan and the decision, with each parameter's sum of squared gradients in the
 * device's memory. Processes that each hold a shard add theirs up here, and so decide alike. */
typedef hst_status (*hst_reduce_fn)(void *user, double *squares, int64_t count);

typedef struct {
    hst_algorithm algorithm;
    hst_group group;
    hst_schedule schedule;
    bool sums_micro_batches; /* in place of their weighted mean */
    uint64_t seed;           /* for stochastic rounding */
    /* Optional, in place of the policy's: one that outlives the optimizer and may serve others too.
     * Call hst_scaler_update once after all their steps. */
    hst_scaler *scaler;
    hst_reduce_fn reduce; /* optional */
    void *reduce_user;
} hst_optimizer_options;

/* One parameter, in the device's memory. The buffers stay the caller's. */
typedef struct {
    int64_t count;
    /* 16-bit weights are held as the policy says, or with masters if it says fp32. You may
     * overwrite them, and training goes on from the new values: exactly, except that split storage
     * keeps its remainders, each under half a unit in the last place. */
    void *weights;
    hst_dtype weight_dtype;
    const void *gradients; /* times the loss scale; NULL leaves the parameter out of the step */
    hst_dtype gradient_dtype;
    void *working; /* optional: a 16-bit copy of fp32 weights, which each applied step rewrites */
    hst_dtype working_dtype;
    int group;
} hst_buffers;

typedef enum {
    HST_STEP_APPLIED,
    HST_STEP_SKIPPED, /* a gradient was inf or NaN; weights, moments and schedule are unchanged */
    HST_STEP_STALLED, /* skipped, once too often where no lower scale could help */
} hst_step_outcome;

typedef enum { HST_NO_OVERFLOW, HST_FORWARD_OVERFLOW, HST_BACKWARD_OVERFLOW } hst_overflow_pass;

/* Where values first went non-finite, as a trainer finds by running the batch again. */
typedef struct {
    hst_overflow_pass pass;
    const char *op;
    char layer[HST_LAYER_NAME_BYTES]; /* may be empty */
} hst_overflow;

typedef struct {
    hst_step_outcome outcome;
    float loss;          /* from a trainer; otherwise NaN */
    double grad_norm;    /* unscaled and clipped by value, before clipping by norm */
    float scale;         /* the loss scale that this step's gradients carried */
    float learning_rate; /* the first group's, as scheduled for this step */
    int64_t applied_steps, skipped_steps;
    /* Of the parameters whose gradients overflowed, the last to have been added, and their number.
     * hst_optimizer_health tells of each. */
    const char *culprit;
    int64_t culprit_count;
    int retries;           /* by a trainer, at lower scales */
    hst_overflow overflow; /* the step's first, even if a retry then mended it */
} hst_step_report;

/* The shares are of a sample of the elements, over the applied steps so far. */
typedef struct {
    const char *name;
    int64_t count, updates, overflows;
    bool overflowed;    /* in the latest step */
    double underflowed; /* scaled gradients that were subnormal in their dtype, or zero */
    double lost; /* updates that left the stored weight as it was, though they were not zero */
} hst_parameter_health;

/* PyTorch's AdamW: rate 1e-3, betas 0.9 and 0.999, epsilon 1e-8, decay 0.01; no schedule. */
HST_API hst_optimizer_options hst_optimizer_defaults(void);

/* Of the policy it takes the storages, the scaler and the clipping. NULL is O0, or the defaults. */
HST_API hst_optimizer *hst_optimizer_new(hst_device *device, const hst_policy *policy,
                                         const hst_optimizer_options *options);
HST_API void hst_optimizer_free(hst_optimizer *optimizer);

/* Changes the scaler and the clipping. The storages must be as they were. */
HST_API hst_status hst_optimizer_set_policy(hst_optimizer *optimizer, const hst_policy *policy);

/* Changes a group or, given the number after the last, adds one. */
HST_API hst_status hst_optimizer_set_group(hst_optimizer *optimizer, int group,
                                           const hst_group *settings);
HST_API hst_status hst_optimizer_get_group(const hst_optimizer *optimizer, int group,
                                           hst_group *settings);

/* A repeated name is refused, and so are weights that overlap another parameter's. */
HST_API hst_status hst_optimizer_add(hst_optimizer *optimizer, const char *name,
                                     const hst_buffers *buffers);
HST_API hst_status hst_optimizer_remove(hst_optimizer *optimizer, const char *name);

/* Parameters are numbered from 0 in the order that they were added. One that is not there is -1. */
HST_API int64_t hst_optimizer_count(const hst_optimizer *optimizer);
HST_API int64_t hst_optimizer_find(const hst_optimizer *optimizer, const char *name);

/* Points a parameter at other buffers, keeping its state. The count and the weights' dtype stay. */
HST_API hst_status hst_optimizer_rebind(hst_optimizer *optimizer, const char *name,
                                        const hst_buffers *buffers);
HST_API hst_status hst_optimizer_set_gradients(hst_optimizer *optimizer, const char *name,
                                               const void *gradients, hst_dtype dtype);

/* A parameter's exact values, to or from the host. Setting them sets its weights too. */
HST_API hst_status hst_optimizer_get_master(hst_optimizer *optimizer, const char *name,
                                            float *values, int64_t count);
HST_API hst_status hst_optimizer_set_master(hst_optimizer *optimizer, const char *name,
                                            const float *values, int64_t count);

HST_API hst_scaler *hst_optimizer_scaler(const hst_optimizer *optimizer);

/* What to multiply the next loss by. Waits for the device. */
HST_API hst_status hst_loss_scale(hst_optimizer *optimizer, float *scale);

/* Adds the gradients, which are a mean over `weight` samples or tokens, to sums in fp32. The next
 * step then takes those sums, and not the gradient buffers, and clears them. */
HST_API hst_status hst_optimizer_accumulate(hst_optimizer *optimizer, double weight);

/* Takes one step. With a NULL report it does not wait for the device. */
HST_API hst_status hst_step(hst_optimizer *optimizer, hst_step_report *report);

/* These wait for the device. The report is the latest step's. */
HST_API hst_status hst_optimizer_report(hst_optimizer *optimizer, hst_step_report *report);
HST_API hst_status hst_optimizer_health(hst_optimizer *optimizer, int64_t parameter,
                                        hst_parameter_health *health);

/* All that a run needs to go on exactly, as named vectors in a fixed order: weights, masters,
 * moments, counts, settings, the scaler and any accumulation. `visit` may read each one, to save
 * it, or overwrite it, to load it; hst_array_read and hst_array_write do so on any device. An array
 * is valid only during its visit. */
typedef hst_status (*hst_state_fn)(void *user, const char *name, hst_array array);
HST_API hst_status hst_optimizer_visit_state(hst_optimizer *optimizer, hst_state_fn visit,
                                             void *user);

HST_END_DECLS
#endif
