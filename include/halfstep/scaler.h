/* The loss scaler. An optimizer has one inside it; this is for a loop with an optimizer of its own,
 * or with several:
 *
 *   hst_scaler_scale(scaler, &scale);
 *   my_backward(loss * scale);
 *   hst_scaler_check(scaler, gradients, count, &is_finite);
 *   if (is_finite) {
 *       hst_scaler_unscale(scaler, gradients, count);
 *       hst_clip_by_norm(gradients, count, 1, NULL);
 *       my_update();
 *   }
 *   hst_scaler_update(scaler);
 */
#ifndef HALFSTEP_SCALER_H
#define HALFSTEP_SCALER_H

#include "array.h"

HST_BEGIN_DECLS

typedef struct hst_scaler hst_scaler;

typedef enum {
    HST_SCALER_FIXED,    /* the scale never moves; overflows are still skipped */
    HST_SCALER_DYNAMIC,  /* backs off on overflow, grows after a run of clean steps */
    HST_SCALER_ADAPTIVE, /* backs off on overflow, and steers the scaled norm toward a target */
} hst_scaler_strategy;

typedef struct {
    hst_scaler_strategy strategy;
    float initial_scale;
    float min_scale, max_scale;
    float growth, backoff; /* the factors that move the scale */
    int growth_interval;   /* clean steps in a row before it grows */
    int hysteresis;        /* overflows in a row before it backs off */
    int patience;          /* overflows in a row that backing off cannot mend, to make a stall */
    float target_norm;     /* adaptive: of the scaled gradients */
    float rate;            /* adaptive: the share of the way there, in logs, that a step goes */
} hst_scaler_options;

/* The rates, and the scales, are 0 before the first step. */
typedef struct {
    int64_t steps, applied_steps, overflowed_steps; /* a batch that is retried counts each time */
    int64_t steps_since_overflow;
    int64_t increases, decreases; /* real moves of the scale */
    double lowest_scale, highest_scale, mean_scale;
    double overflow_rate; /* overflowed steps, over steps */
    double stability;     /* increases and decreases, over steps */
} hst_scaler_stats;

/* For fp16, dynamic from 65536; otherwise fixed at 1. */
HST_API hst_scaler_options hst_scaler_defaults(hst_dtype dtype);

/* NULL options are fp16's. */
HST_API hst_scaler *hst_scaler_new(hst_device *device, const hst_scaler_options *options);
HST_API void hst_scaler_free(hst_scaler *scaler);

/* Keeps the scale, within the new bounds, unless the strategy or the initial scale changes. */
HST_API hst_status hst_scaler_set_options(hst_scaler *scaler, const hst_scaler_options *options);

/* Every function from here on waits for the device. */
HST_API hst_status hst_scaler_scale(hst_scaler *scaler, float *scale);
HST_API hst_status hst_scaler_scale_loss(hst_scaler *scaler, float *loss);

/* Says whether scaled gradients are all finite, and keeps that and their norm for the update. */
HST_API hst_status hst_scaler_check(hst_scaler *scaler, const hst_array *gradients, int64_t count,
                                    bool *is_finite);

/* In place, so fp16 gradients may underflow: hst_step has no such loss. */
HST_API hst_status hst_scaler_unscale(hst_scaler *scaler, const hst_array *gradients,
                                      int64_t count);

/* Ends a step: moves the scale once, by all the checks and the optimizers' steps since the last.
 * Fails with HST_STALLED, having done so, if the overflows have outlasted its patience. */
HST_API hst_status hst_scaler_update(hst_scaler *scaler);

HST_API hst_status hst_scaler_get_stats(hst_scaler *scaler, hst_scaler_stats *stats);
HST_API hst_status hst_scaler_reset_stats(hst_scaler *scaler);
HST_API hst_status hst_scaler_reset(hst_scaler *scaler); /* the scale too */

/* Neither hides an overflow: inf and NaN stay. `norm` (optional) gets the norm before clipping. */
HST_API hst_status hst_clip_by_value(const hst_array *gradients, int64_t count, float limit);
HST_API hst_status hst_clip_by_norm(const hst_array *gradients, int64_t count, float limit,
                                    double *norm);

HST_END_DECLS
#endif
