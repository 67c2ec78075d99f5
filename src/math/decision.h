/* The scalar part of a step: whether to skip, the next loss scale, clipping and the rate. It runs
 * where the gradients are, so that a GPU never waits for the host to decide. */
#ifndef HST_MATH_DECISION_H
#define HST_MATH_DECISION_H

#include "math/scaler.h"

#include <halfstep/optimizer.h>

/* The share of the peak rate, for the step that follows `applied` applied ones. */
SCALAR_FN double schedule_factor(const hst_schedule *s, int64_t applied) {
    if (applied < s->warmup_steps) return (double)(applied + 1) / (double)s->warmup_steps;
    if (s->total_steps <= s->warmup_steps) return 1;
    double progress =
        (double)(applied - s->warmup_steps) / (double)(s->total_steps - s->warmup_steps);
    double height = (1 + cos(fmin(progress, 1.0) * 3.14159265358979323846)) / 2;
    return s->final_ratio + (1 - s->final_ratio) * height;
}

typedef struct {
    hst_scaler_options scaler;
    bool updates_scaler; /* not if others share it */
    float max_grad_value, max_grad_norm;
    hst_schedule schedule;
    float first_rate;
    /* What accumulated gradients are to be divided by. 0 for ones that carry the loss scale. */
    double accumulated;
    bool is_retry; /* of the step before, which then no longer counts as skipped */
} step_rules;

typedef struct {
    hst_step_report report;
    double rate_factor;
    float unscale, clip; /* the factors before and after clipping by value */
    scaler_state scaler_before;
} step_state;

SCALAR_FN double gradient_divisor(const step_rules *rules, const scaler_state *scaler) {
    return rules->accumulated > 0 ? rules->accumulated : scaler->scale;
}

/* `squares` is over all the gradients. Summed in fp64 it is finite exactly when they all are. */
SCALAR_FN void decide_step(step_state *s, scaler_state *scaler, const step_rules *rules,
                           double squares) {
    hst_step_report *r = &s->report;
    const double divisor = gradient_divisor(rules, scaler);
    if (sqrt(squares) / divisor > FLT_MAX) squares = INFINITY; /* unscaling could overflow */
    r->scale = scaler->scale;
    r->grad_norm = sqrt(squares) / divisor;
    s->rate_factor = schedule_factor(&rules->schedule, r->applied_steps);
    r->learning_rate = (float)(rules->first_rate * s->rate_factor);
    s->unscale = (float)(1 / divisor);
    const bool clips = rules->max_grad_norm > 0 && r->grad_norm > rules->max_grad_norm;
    s->clip = clips ? (float)(rules->max_grad_norm / r->grad_norm) : 1;

    const bool stalls =
        !can_back_off(scaler, &rules->scaler) && scaler->stuck_steps + 1 >= rules->scaler.patience;
    r->outcome = isfinite(squares) ? HST_STEP_APPLIED
                 : stalls          ? HST_STEP_STALLED
                                   : HST_STEP_SKIPPED;
    r->applied_steps += r->outcome == HST_STEP_APPLIED;
    r->skipped_steps += (r->outcome != HST_STEP_APPLIED) - rules->is_retry;

    scaler_note(scaler, squares * (r->scale / divisor) * (r->scale / divisor));
    s->scaler_before = *scaler;
    if (rules->updates_scaler) scaler_update(scaler, &rules->scaler, false);
}

/* SGD's momentum is a mean with a `mean_rate` of 1. */
typedef struct {
    float step_size;
    float coupled_decay, decoupled_decay; /* into the gradient, and straight off the weight */
    float mean_rate, mean_keep;
    float square_rate, square_keep, square_debias, epsilon;
    float gradient_share, mean_share; /* SGD's direction is a mix of the two */
} update_factors;

/* For a parameter's update number `step`, from 1. */
SCALAR_FN update_factors update_factors_at(hst_algorithm algorithm, const hst_group *g,
                                           double rate_factor, int64_t step) {
    const double rate = g->learning_rate * rate_factor;
    update_factors k = {(float)rate};
    k.coupled_decay = algorithm == HST_ADAMW ? 0 : g->weight_decay;
    k.decoupled_decay = algorithm == HST_ADAMW ? (float)(rate * g->weight_decay) : 0;
    if (algorithm == HST_SGD) {
        k.mean_rate = 1, k.mean_keep = g->momentum;
        k.gradient_share = g->nesterov ? 1 : 0, k.mean_share = g->nesterov ? g->momentum : 1;
        return k;
    }
    k.step_size = (float)(rate / (1 - pow(g->beta1, (double)step)));
    k.mean_rate = (float)(1 - g->beta1), k.mean_keep = (float)g->beta1;
    k.square_rate = (float)(1 - g->beta2), k.square_keep = (float)g->beta2;
    k.square_debias = (float)(1 / sqrt(1 - pow(g->beta2, (double)step)));
    k.epsilon = g->epsilon;
    return k;
}

#endif
