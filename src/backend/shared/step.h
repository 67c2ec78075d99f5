/* The optimizer's step, for one parameter and for one lane of it. */
#ifndef HST_BACKEND_SHARED_STEP_H
#define HST_BACKEND_SHARED_STEP_H

#include "backend/shared/access.h"
#include "math/adamw.h"

LANE_FN void advance_parameter(const step_args *a, int64_t index) {
    const step_parameter *p = &a->parameters[index];
    if (a->state->report.outcome != HST_STEP_APPLIED || !p->gradient.data) return;
    step_progress *progress = p->progress;
    progress->factors = adamw_factors_at(&a->options, a->state->report.learning_rate,
                                         ++progress->updates, p->decays);
}

LANE_FN void update_lanes(const step_parameter *p, const adamw_factors *factors,
                          float gradient_factor, int64_t i, int64_t n) {
    lane weight = load_floats(p->master + i, n);
    lane mean = load_floats(p->mean + i, n), square = load_floats(p->square + i, n);
    lane gradient = lane_load(p->gradient, i, n) * gradient_factor;
    if (p->working_leads) {
        lane working = lane_load(p->working, i, n);
        lane_mask is_ours = lane_equal(lane_round(weight, p->working.dtype), working);
        weight = lane_select(is_ours, weight, working);
    }
    weight = adamw(weight, gradient, &mean, &square, factors);
    store_floats(p->master + i, n, weight);
    store_floats(p->mean + i, n, mean);
    store_floats(p->square + i, n, square);
    if (p->working.data) lane_store(p->working, i, n, weight);
}

#endif
