/* The loss scaler's rules. */
#ifndef HST_MATH_SCALER_H
#define HST_MATH_SCALER_H

#include "base/base.h"

#include <halfstep/scaler.h>
#include <math.h>

typedef struct {
    float scale;
    double aim;      /* adaptive: the log2 of the scale, before it is rounded */
    double headroom; /* adaptive: how far overflows have lowered the target, in log2 */
    int64_t clean_steps, overflows; /* in a row, since the scale last moved */
    int64_t stuck_steps;            /* overflows in a row that backing off could not mend */
    /* What has been seen since the last update. */
    int64_t checks;
    double scaled_squares;  /* not finite after an overflow */
    hst_scaler_stats stats; /* with the sum of the scales as their mean, and no rates */
} scaler_state;

SCALAR_FN void scaler_note(scaler_state *s, double scaled_squares) {
    s->checks++;
    s->scaled_squares += scaled_squares;
}

SCALAR_FN float within_bounds(double scale, const hst_scaler_options *o) {
    return (float)fmin(fmax(scale, (double)o->min_scale), (double)o->max_scale);
}

SCALAR_FN void scaler_aim_at(scaler_state *s, double aim, const hst_scaler_options *o) {
    s->aim = log2((double)within_bounds(exp2(aim), o));
    s->scale = within_bounds(ldexp(1.0, (int)rint(s->aim)), o);
}

SCALAR_FN bool can_back_off(const scaler_state *s, const hst_scaler_options *o) {
    return o->strategy != HST_SCALER_FIXED && s->scale > o->min_scale;
}

SCALAR_FN void scaler_back_off(scaler_state *s, const hst_scaler_options *o) {
    if (++s->overflows < o->hysteresis) return;
    s->overflows = 0;
    if (o->strategy == HST_SCALER_DYNAMIC) {
        s->scale = within_bounds(s->scale * o->backoff, o);
        return;
    }
    /* The target gives way too, or the scale would be steered straight back to the overflow. */
    const double drop = fmax(-log2((double)o->backoff), 1.0);
    const float before = s->scale;
    s->headroom += drop;
    scaler_aim_at(s, log2((double)before) - drop, o);
    if (s->scale >= before) s->scale = o->min_scale; /* a floor that rounds up is still reached */
}

SCALAR_FN void scaler_advance(scaler_state *s, const hst_scaler_options *o) {
    if (o->strategy == HST_SCALER_DYNAMIC && ++s->clean_steps >= o->growth_interval) {
        s->clean_steps = 0;
        s->scale = within_bounds(s->scale * o->growth, o);
    }
    if (o->strategy == HST_SCALER_ADAPTIVE && s->scaled_squares > 0) {
        s->headroom = fmax(s->headroom - 1.0 / o->growth_interval, 0.0);
        /* The norm at the unrounded scale. Steering by the rounded one would never settle. */
        const double norm = log2(s->scaled_squares) / 2 + (s->aim - log2((double)s->scale));
        scaler_aim_at(s, s->aim + o->rate * (log2((double)o->target_norm) - s->headroom - norm), o);
    }
}

/* `is_futile` says that an overflow is known to be one that no scale can mend. */
SCALAR_FN void scaler_update(scaler_state *s, const hst_scaler_options *o, bool is_futile) {
    hst_scaler_stats *stats = &s->stats;
    const double before = s->scale;
    if (isfinite(s->scaled_squares)) {
        s->stuck_steps = s->overflows = 0;
        scaler_advance(s, o);
        stats->applied_steps++, stats->steps_since_overflow++;
    } else {
        s->clean_steps = 0;
        if (is_futile || !can_back_off(s, o))
            s->stuck_steps++;
        else
            scaler_back_off(s, o);
        stats->overflowed_steps++, stats->steps_since_overflow = 0;
    }
    stats->increases += s->scale > before;
    stats->decreases += s->scale < before;
    stats->lowest_scale = stats->steps++ ? fmin(stats->lowest_scale, before) : before;
    stats->highest_scale = fmax(stats->highest_scale, before);
    stats->mean_scale += before;
    s->checks = 0, s->scaled_squares = 0;
}

#endif
