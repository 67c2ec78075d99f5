/* The scalar part of a step: whether to skip, the next loss scale, clipping and the rate. It runs
 * where the gradients are, so that a GPU never waits for the host to decide. */
#ifndef HST_MATH_DECISION_H
#define HST_MATH_DECISION_H

#include "base/base.h"

#include <halfstep/optimizer.h>
#include <math.h>

typedef struct {
    float scale;
    int clean_steps;     /* in a row, since the scale last moved */
    int overflows;       /* in a row, since the scale last moved */
    int64_t stuck_steps; /* overflows in a row that left no room to back off */
} scaler_state;

SCALAR_FN void scaler_update(scaler_state *s, const hst_scaler_options *o, bool overflowed) {
    bool is_dynamic = o->strategy == HST_SCALER_DYNAMIC;
    if (!overflowed) {
        s->stuck_steps = s->overflows = 0;
        if (!is_dynamic || ++s->clean_steps < o->growth_interval) return;
        s->scale = fminf(s->scale * o->growth, o->max_scale);
    } else if (!is_dynamic || s->scale <= o->min_scale) {
        s->stuck_steps++;
    } else if (++s->overflows >= o->hysteresis) {
        s->scale = fmaxf(s->scale * o->backoff, o->min_scale);
        s->overflows = 0;
    }
    s->clean_steps = 0;
}

/* The share of the peak rate, for the step that follows `applied` applied ones. */
SCALAR_FN double schedule_factor(const hst_schedule *s, int64_t applied) {
    if (applied < s->warmup_steps) return (double)(applied + 1) / (double)s->warmup_steps;
    if (s->total_steps <= s->warmup_steps) return 1;
    double progress =
        (double)(applied - s->warmup_steps) / (double)(s->total_steps - s->warmup_steps);
    double height = (1 + cos(fmin(progress, 1) * 3.14159265358979323846)) / 2;
    return s->final_ratio + (1 - s->final_ratio) * height;
}

typedef struct {
    scaler_state scaler;
    hst_step_report report;
    float gradient_factor; /* unscales and clips at once */
} step_state;

/* `squares` is over all scaled gradients. Summed in fp64 it is finite exactly when they all are. */
SCALAR_FN void decide_step(step_state *s, double squares, const hst_policy *policy,
                           const hst_optimizer_options *o) {
    hst_step_report *r = &s->report;
    r->scale = s->scaler.scale;
    r->grad_norm = sqrt(squares) / r->scale;
    r->learning_rate = (float)(o->learning_rate * schedule_factor(&o->schedule, r->applied_steps));

    bool overflowed = !isfinite(squares);
    scaler_update(&s->scaler, &policy->scaler, overflowed);
    if (overflowed) {
        bool stalled = s->scaler.stuck_steps >= policy->scaler.patience;
        r->outcome = stalled ? HST_STEP_STALLED : HST_STEP_SKIPPED;
        r->skipped_steps++;
        return;
    }
    r->outcome = HST_STEP_APPLIED;
    r->applied_steps++;
    bool clips = policy->max_grad_norm > 0 && r->grad_norm > policy->max_grad_norm;
    s->gradient_factor = (float)((clips ? policy->max_grad_norm / r->grad_norm : 1) / r->scale);
}

typedef struct {
    float mean_rate, mean_keep, square_rate, square_keep, square_debias, epsilon, step_size,
        weight_keep;
} adamw_factors;

/* For a parameter's update number `step`, from 1. */
SCALAR_FN adamw_factors adamw_factors_at(const hst_optimizer_options *o, double rate, int64_t step,
                                         bool decays) {
    adamw_factors k;
    k.mean_rate = (float)(1 - o->beta1);
    k.mean_keep = (float)o->beta1;
    k.square_rate = (float)(1 - o->beta2);
    k.square_keep = (float)o->beta2;
    k.square_debias = (float)(1 / sqrt(1 - pow(o->beta2, (double)step)));
    k.epsilon = o->epsilon;
    k.step_size = (float)(rate / (1 - pow(o->beta1, (double)step)));
    k.weight_keep = decays ? (float)(1 - rate * o->weight_decay) : 1;
    return k;
}

#endif
