/* The scaler as an object, and the pieces of a step for a loop that has its own optimizer. */
#include "amp/amp.h"
#include "numeric/arrays.h"

#include <halfstep/vector.h>
#include <inttypes.h>

hst_scaler_options hst_scaler_defaults(hst_dtype dtype) {
    return (hst_scaler_options){
        .strategy = dtype == HST_FP16 ? HST_SCALER_DYNAMIC : HST_SCALER_FIXED,
        .initial_scale = dtype == HST_FP16 ? 65536 : 1,
        .min_scale = 1,
        .max_scale = 0x1p32F,
        .growth = 2,
        .backoff = 0.5F,
        .growth_interval = 2000,
        .hysteresis = 1,
        .patience = 20,
        .target_norm = 8192, /* no element is larger, so the norm can grow eightfold and fit fp16 */
        .rate = 0.05F,
    };
}

hst_status hst_scaler_check_options(const hst_scaler_options *s) {
    HST_TRY(hst_require((unsigned)s->strategy <= HST_SCALER_ADAPTIVE, "strategy", s->strategy,
                        "an hst_scaler_strategy"));
    HST_TRY(hst_require(s->initial_scale >= 0x1p-100F && s->initial_scale <= 0x1p100F,
                        "initial_scale", s->initial_scale, "in [2^-100, 2^100]"));
    HST_TRY(hst_require(s->patience > 0, "patience", s->patience, "1 or more"));
    if (s->strategy == HST_SCALER_FIXED) return HST_OK;
    HST_TRY(hst_require(s->min_scale >= 0x1p-100F && s->min_scale <= s->initial_scale, "min_scale",
                        s->min_scale, "from 2^-100 to initial_scale"));
    HST_TRY(hst_require(s->max_scale >= s->initial_scale && s->max_scale <= 0x1p100F, "max_scale",
                        s->max_scale, "from initial_scale to 2^100"));
    HST_TRY(hst_require(s->growth >= 1, "growth", s->growth, "1 or more"));
    HST_TRY(hst_require(s->backoff > 0 && s->backoff < 1, "backoff", s->backoff, "in (0, 1)"));
    HST_TRY(
        hst_require(s->growth_interval > 0, "growth_interval", s->growth_interval, "1 or more"));
    HST_TRY(hst_require(s->hysteresis > 0, "hysteresis", s->hysteresis, "1 or more"));
    if (s->strategy == HST_SCALER_DYNAMIC) return HST_OK;
    HST_TRY(hst_require(s->target_norm > 0, "target_norm", s->target_norm, "above 0"));
    return hst_require(s->rate > 0 && s->rate <= 1, "rate", s->rate, "in (0, 1]");
}

hst_status hst_scaler_read(hst_scaler *scaler, scaler_state *state) {
    return scaler->device->kernels->download(scaler->device, state, scaler->state->data,
                                             sizeof *state);
}

hst_status hst_scaler_write(hst_scaler *scaler, const scaler_state *state) {
    return scaler->device->kernels->upload(scaler->device, scaler->state->data, state,
                                           sizeof *state);
}

static scaler_state starting_at(float scale) {
    return (scaler_state){.scale = scale, .aim = log2((double)scale)};
}

hst_status hst_scaler_reset(hst_scaler *scaler) {
    const scaler_state start = starting_at(scaler->options.initial_scale);
    return hst_scaler_write(scaler, &start);
}

hst_scaler *hst_scaler_new(hst_device *device, const hst_scaler_options *options) {
    const hst_scaler_options o = options ? *options : hst_scaler_defaults(HST_FP16);
    if (!device || hst_scaler_check_options(&o) != HST_OK) return NULL;
    hst_scaler *scaler = hst_heap_allocate(&device->host, sizeof *scaler);
    if (!scaler) return NULL;
    *scaler = (hst_scaler){device, o, device_take(device, sizeof(scaler_state))};
    if (scaler->state && hst_scaler_reset(scaler) == HST_OK) return scaler;
    hst_scaler_free(scaler);
    return NULL;
}

void hst_scaler_free(hst_scaler *scaler) {
    if (!scaler) return;
    hst_pool_give(scaler->state);
    hst_heap_release(&scaler->device->host, scaler);
}

hst_status hst_scaler_set_options(hst_scaler *scaler, const hst_scaler_options *options) {
    scaler_state s;
    HST_TRY(hst_scaler_check_options(options));
    HST_TRY(hst_scaler_read(scaler, &s));
    const bool restarts = options->strategy != scaler->options.strategy ||
                          options->initial_scale != scaler->options.initial_scale;
    const float scale = restarts || options->strategy == HST_SCALER_FIXED
                            ? options->initial_scale
                            : within_bounds(s.scale, options);
    if (restarts || scale != s.scale) {
        const scaler_state old = s;
        s = starting_at(scale);
        s.checks = old.checks, s.scaled_squares = old.scaled_squares, s.stats = old.stats;
    }
    scaler->options = *options;
    scaler->revision++;
    return hst_scaler_write(scaler, &s);
}

hst_status hst_scaler_scale(hst_scaler *scaler, float *scale) {
    scaler_state s;
    HST_TRY(hst_scaler_read(scaler, &s));
    *scale = s.scale;
    return HST_OK;
}

hst_status hst_scaler_scale_loss(hst_scaler *scaler, float *loss) {
    float scale = 1;
    HST_TRY(hst_scaler_scale(scaler, &scale));
    *loss *= scale;
    return HST_OK;
}

static hst_status sum_squares(const hst_array *gradients, int64_t count, double *squares) {
    *squares = 0;
    for (int64_t i = 0; i < count; i++) {
        double norm;
        HST_TRY(hst_norm(gradients[i], &norm));
        *squares += norm * norm;
    }
    return HST_OK;
}

static hst_status scale_all(const hst_array *gradients, int64_t count, double factor) {
    for (int64_t i = 0; i < count; i++)
        HST_TRY(hst_array_scale(gradients[i], (float)factor, gradients[i]));
    return HST_OK;
}

hst_status hst_scaler_check(hst_scaler *scaler, const hst_array *gradients, int64_t count,
                            bool *is_finite) {
    scaler_state s;
    double squares;
    *is_finite = false;
    HST_TRY(sum_squares(gradients, count, &squares));
    HST_TRY(hst_scaler_read(scaler, &s));
    scaler_note(&s, squares);
    HST_TRY(hst_scaler_write(scaler, &s));
    *is_finite = isfinite(squares);
    return HST_OK;
}

hst_status hst_scaler_unscale(hst_scaler *scaler, const hst_array *gradients, int64_t count) {
    float scale = 1;
    HST_TRY(hst_scaler_scale(scaler, &scale));
    return scale_all(gradients, count, 1.0 / scale);
}

hst_status hst_scaler_update(hst_scaler *scaler) {
    scaler_state s;
    HST_TRY(hst_scaler_read(scaler, &s));
    if (s.checks == 0)
        return hst_fail(HST_INVALID,
                        "scaler_update: no gradients have been checked since the last update");
    scaler_update(&s, &scaler->options, false);
    HST_TRY(hst_scaler_write(scaler, &s));
    if (s.stuck_steps < scaler->options.patience) return HST_OK;
    return hst_fail(HST_STALLED,
                    "%" PRId64
                    " steps in a row have overflowed at a scale of %g, which cannot go lower",
                    s.stuck_steps, s.scale);
}

hst_status hst_scaler_get_stats(hst_scaler *scaler, hst_scaler_stats *stats) {
    scaler_state s;
    HST_TRY(hst_scaler_read(scaler, &s));
    const double steps = (double)max64(s.stats.steps, 1);
    *stats = s.stats;
    stats->mean_scale /= steps;
    stats->overflow_rate = (double)stats->overflowed_steps / steps;
    stats->stability = (double)(stats->increases + stats->decreases) / steps;
    return HST_OK;
}

hst_status hst_scaler_reset_stats(hst_scaler *scaler) {
    scaler_state s;
    HST_TRY(hst_scaler_read(scaler, &s));
    s.stats = (hst_scaler_stats){0};
    return hst_scaler_write(scaler, &s);
}

hst_status hst_clip_by_value(const hst_array *gradients, int64_t count, float limit) {
    HST_TRY(hst_require(limit > 0, "the limit", limit, "above 0"));
    for (int64_t i = 0; i < count; i++)
        HST_TRY(hst_map_arrays("clip_by_value", MAP_CLIP, limit,
                               (hst_array[]){gradients[i], gradients[i]}, 1));
    return HST_OK;
}

hst_status hst_clip_by_norm(const hst_array *gradients, int64_t count, float limit, double *norm) {
    double squares;
    HST_TRY(hst_require(limit > 0, "the limit", limit, "above 0"));
    HST_TRY(sum_squares(gradients, count, &squares));
    if (norm) *norm = sqrt(squares);
    return isfinite(squares) && sqrt(squares) > limit
               ? scale_all(gradients, count, limit / sqrt(squares))
               : HST_OK;
}
