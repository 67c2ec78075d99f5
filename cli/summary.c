#include "summary.h"

#include <inttypes.h>
#include <stdio.h>

void print_policy(const hst_policy *p, const char *remark) {
    static const char *const weights[] = {"", " with fp32 masters", " split from their remainders",
                                          " rounded stochastically"};
    static const char *const moments[] = {"fp32", "bf16", "8-bit"};
    printf("precision  %s products%s; %s weights%s; %s moments\n", hst_dtype_name(p->forward),
           remark, hst_dtype_name(p->parameters), weights[p->weights], moments[p->moments]);
}

/* A share over all the elements, and the parameter where it is highest. */
typedef struct {
    double elements, worst;
    const char *worst_name;
} share;

static void add_share(share *s, const hst_parameter_health *health, double value) {
    s->elements += value * (double)health->count;
    if (value > s->worst) s->worst = value, s->worst_name = health->name;
}

static void print_share(const char *title, const share *s, double total, const char *what) {
    printf("%-10s %.2f%% of %s", title, 100 * s->elements / total, what);
    if (s->worst >= 0.00005) printf("; at most %.2f%%, in %s", 100 * s->worst, s->worst_name);
    putchar('\n');
}

hst_status print_health(hst_trainer *trainer, const hst_step_report *last_overflow) {
    hst_optimizer *optimizer = hst_trainer_optimizer(trainer);
    hst_step_report report;
    hst_scaler_stats scaler;
    HST_TRY(hst_optimizer_report(optimizer, &report));
    HST_TRY(hst_scaler_get_stats(hst_optimizer_scaler(optimizer), &scaler));
    printf("steps      %" PRId64 " applied, %" PRId64 " skipped, %" PRId64
           " retries at a lower scale\n",
           report.applied_steps, report.skipped_steps,
           scaler.overflowed_steps - report.skipped_steps);
    const hst_overflow *o = &last_overflow->overflow;
    if (o->pass)
        printf("overflow   last in the %s pass, at %s in %s\n",
               o->pass == HST_FORWARD_OVERFLOW ? "forward" : "backward", o->op,
               *o->layer ? o->layer : "the model");
    else if (last_overflow->culprit)
        printf("overflow   last in the gradient of %s\n", last_overflow->culprit);
    printf("loss scale %.10g at the end, between %.10g and %.10g; raised %" PRId64
           " times, lowered %" PRId64 "\n",
           report.scale, scaler.lowest_scale, scaler.highest_scale, scaler.increases,
           scaler.decreases);

    share underflowed = {0}, lost = {0};
    double total = 0;
    for (int64_t i = 0; i < hst_optimizer_count(optimizer); i++) {
        hst_parameter_health health;
        HST_TRY(hst_optimizer_health(optimizer, i, &health));
        total += (double)health.count;
        add_share(&underflowed, &health, health.underflowed);
        add_share(&lost, &health, health.lost);
    }
    print_share("underflow", &underflowed, total, "gradients were subnormal or zero");
    const bool is_stochastic = hst_trainer_policy(trainer)->weights == HST_WEIGHTS_STOCHASTIC;
    print_share("rounding", &lost, total,
                is_stochastic ? "updates moved no weight, and the others made up for it"
                              : "updates were lost");
    return HST_OK;
}
