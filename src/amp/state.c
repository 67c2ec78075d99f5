/* An optimizer's state as named vectors. These names, and the order of the numbers within each, are
 * what checkpoints store: docs/files.md lists them. */
#include "amp/optimizer.h"

#include <halfstep/cast.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    hst_optimizer *optimizer;
    hst_state_fn visit;
    void *user;
} visitor;

typedef struct {
    void *address;
    hst_dtype dtype;
} number;

#define NUMBER(x)                                                                                  \
    {                                                                                              \
        &(x), _Generic((x), float                                                                  \
                       : HST_FP32, double                                                          \
                       : HST_FP64, int64_t                                                         \
                       : HST_I64, int                                                              \
                       : HST_I32, unsigned                                                         \
                       : HST_U32, bool                                                             \
                       : HST_U8)                                                                   \
    }

/* Fields of the host's, as one vector of fp64. */
static hst_status visit_numbers(const visitor *v, const char *name, const number *numbers,
                                int count) {
    double values[32];
    for (int i = 0; i < count; i++)
        HST_TRY(hst_cast(hst_vector(&values[i], HST_FP64, 1),
                         hst_vector(numbers[i].address, numbers[i].dtype, 1), NULL));
    HST_TRY(v->visit(v->user, name, hst_vector(values, HST_FP64, count)));
    for (int i = 0; i < count; i++)
        HST_TRY(hst_cast(hst_vector(numbers[i].address, numbers[i].dtype, 1),
                         hst_vector(&values[i], HST_FP64, 1), NULL));
    return HST_OK;
}

#define VISIT_NUMBERS(v, name, ...)                                                                \
    visit_numbers(v, name, (number[]){__VA_ARGS__},                                                \
                  (int)(sizeof((number[]){__VA_ARGS__}) / sizeof(number)))

static hst_status visit_scaler(const visitor *v, hst_scaler *scaler) {
    scaler_state s;
    hst_scaler_options o = scaler->options;
    HST_TRY(hst_scaler_read(scaler, &s));
    HST_TRY(VISIT_NUMBERS(v, "scaler/options", NUMBER(o.strategy), NUMBER(o.initial_scale),
                          NUMBER(o.min_scale), NUMBER(o.max_scale), NUMBER(o.growth),
                          NUMBER(o.backoff), NUMBER(o.growth_interval), NUMBER(o.hysteresis),
                          NUMBER(o.patience), NUMBER(o.target_norm), NUMBER(o.rate)));
    HST_TRY(VISIT_NUMBERS(v, "scaler/state", NUMBER(s.scale), NUMBER(s.aim), NUMBER(s.headroom),
                          NUMBER(s.clean_steps), NUMBER(s.overflows), NUMBER(s.stuck_steps),
                          NUMBER(s.checks), NUMBER(s.scaled_squares)));
    hst_scaler_stats *t = &s.stats;
    HST_TRY(VISIT_NUMBERS(v, "scaler/stats", NUMBER(t->steps), NUMBER(t->applied_steps),
                          NUMBER(t->overflowed_steps), NUMBER(t->steps_since_overflow),
                          NUMBER(t->increases), NUMBER(t->decreases), NUMBER(t->lowest_scale),
                          NUMBER(t->highest_scale), NUMBER(t->mean_scale)));
    HST_TRY(hst_scaler_check_options(&o));
    scaler->revision +=
        memcmp(&scaler->options, &o, sizeof o) != 0; // NOLINT(*-memory-comparison): no padding
    scaler->options = o;
    return hst_scaler_write(scaler, &s);
}

static bool are_same_group(const hst_group *a, const hst_group *b) {
    return a->learning_rate == b->learning_rate && a->weight_decay == b->weight_decay &&
           a->beta1 == b->beta1 && a->beta2 == b->beta2 && a->epsilon == b->epsilon &&
           a->momentum == b->momentum && a->nesterov == b->nesterov;
}

static hst_status visit_settings(const visitor *v) {
    hst_optimizer *o = v->optimizer;
    hst_optimizer_options *options = &o->options;
    const hst_optimizer before = *o;
    hst_algorithm algorithm = options->algorithm;
    hst_weight_storage weights = o->weights;
    hst_moment_storage moments = o->moments;
    HST_TRY(
        VISIT_NUMBERS(v, "optimizer/kind", NUMBER(algorithm), NUMBER(weights), NUMBER(moments)));
    if (algorithm != options->algorithm || weights != o->weights || moments != o->moments)
        return hst_fail(
            HST_INVALID,
            "the state is of another algorithm, or of other storages, than this optimizer's");

    hst_schedule *s = &options->schedule;
    HST_TRY(VISIT_NUMBERS(v, "optimizer/settings", NUMBER(s->warmup_steps), NUMBER(s->total_steps),
                          NUMBER(s->final_ratio), NUMBER(o->max_grad_value),
                          NUMBER(o->max_grad_norm), NUMBER(options->sums_micro_batches)));
    const hst_schedule *old = &before.options.schedule;
    o->revision += s->warmup_steps != old->warmup_steps || s->total_steps != old->total_steps ||
                   s->final_ratio != old->final_ratio ||
                   o->max_grad_value != before.max_grad_value ||
                   o->max_grad_norm != before.max_grad_norm;
    for (int i = 0; i < o->group_count; i++) {
        char name[32];
        hst_group g = o->groups[i];
        snprintf(name, sizeof name, "optimizer/group/%d", i);
        HST_TRY(VISIT_NUMBERS(v, name, NUMBER(g.learning_rate), NUMBER(g.weight_decay),
                              NUMBER(g.beta1), NUMBER(g.beta2), NUMBER(g.epsilon),
                              NUMBER(g.momentum), NUMBER(g.nesterov)));
        if (!are_same_group(&g, &o->groups[i])) HST_TRY(hst_optimizer_set_group(o, i, &g));
    }
    return HST_OK;
}

static hst_status visit_progress(const visitor *v) {
    hst_optimizer *o = v->optimizer;
    hst_step_report r;
    HST_TRY(o->device->kernels->download(o->device, &r, o->state->data, sizeof r));
    HST_TRY(VISIT_NUMBERS(v, "optimizer/progress", NUMBER(r.applied_steps), NUMBER(r.skipped_steps),
                          NUMBER(r.outcome), NUMBER(r.loss), NUMBER(r.grad_norm), NUMBER(r.scale),
                          NUMBER(r.learning_rate), NUMBER(o->accumulated_weight),
                          NUMBER(o->accumulated_loss)));
    return o->device->kernels->upload(o->device, o->state->data, &r, sizeof r);
}

typedef struct {
    char text[NAME_BYTES + 16];
} part_name;

static part_name name_of(const char *part, const parameter_record *record) {
    part_name name;
    snprintf(name.text, sizeof name.text, "%s/%s", part, record->name);
    return name;
}

static hst_status visit_part(const visitor *v, const char *part, const parameter_record *record,
                             void *data, hst_dtype dtype, int64_t count) {
    hst_array array = hst_vector(data, dtype, count);
    array.device = v->optimizer->device;
    return data ? v->visit(v->user, name_of(part, record).text, array) : HST_OK;
}

static hst_status visit_parameter(const visitor *v, parameter_record *r, step_parameter *p) {
    hst_optimizer *o = v->optimizer;
    const hst_dtype moment_dtypes[] = {HST_FP32, HST_BF16, HST_U8};
    const uint64_t seed = p->seed;
    HST_TRY(v->visit(v->user, name_of("seed", r).text, hst_vector(&p->seed, HST_I64, 1)));
    o->table_changed = true;
    o->revision += p->seed != seed;
    HST_TRY(visit_part(v, "counts", r, p->progress, HST_I64, 2 + HEALTH_COUNTS));
    HST_TRY(visit_part(v, "weights", r, r->buffers.weights, r->buffers.weight_dtype, p->count));
    if (p->storage == HST_WEIGHTS_MASTER)
        HST_TRY(visit_part(v, "master", r, p->exact, HST_FP32, p->count));
    if (p->storage == HST_WEIGHTS_SPLIT)
        HST_TRY(visit_part(v, "remainder", r, p->exact, HST_U8, 2 * p->count));
    HST_TRY(visit_part(v, "mean", r, p->moments[MEAN], moment_dtypes[o->moments], p->count));
    HST_TRY(visit_part(v, "square", r, p->moments[SQUARE], moment_dtypes[o->moments], p->count));
    HST_TRY(visit_part(v, "bases", r, p->bases, HST_U32, base_count(o, p->count)));
    HST_TRY(hst_refresh_working(o, &r->buffers));

    if (hst_is_accumulating(o))
        HST_TRY(VISIT_NUMBERS(v, name_of("has_sums", r).text, NUMBER(r->has_sums),
                              NUMBER(r->summed_dtype)));
    else
        r->has_sums = false;
    if (!r->has_sums) return HST_OK;
    HST_TRY(hst_reserve_sums(o, r));
    return visit_part(v, "sums", r, r->sums->data, HST_FP32, p->count);
}

hst_status hst_optimizer_visit_state(hst_optimizer *optimizer, hst_state_fn visit, void *user) {
    const visitor v = {optimizer, visit, user};
    HST_TRY(visit_settings(&v));
    HST_TRY(visit_progress(&v));
    HST_TRY(visit_scaler(&v, optimizer->scaler));
    for (int64_t i = 0; i < optimizer->count; i++)
        HST_TRY(visit_parameter(&v, &optimizer->records[i], &optimizer->table[i]));
    return HST_OK;
}
