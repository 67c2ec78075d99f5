/* The optimizer's step, for one parameter and for one lane of it. */
#ifndef HST_BACKEND_SHARED_STEP_H
#define HST_BACKEND_SHARED_STEP_H

#include "backend/shared/access.h"
#include "math/random.h"
#include "math/update.h"

/* What the scan clips the gradients to, as they are stored; 0 for nothing. */
LANE_FN float stored_value_limit(const step_args *a) {
    return (float)(a->rules.max_grad_value * gradient_divisor(&a->rules, a->scaler));
}

LANE_FN void advance_parameter(const step_args *a, int64_t index) {
    const step_parameter *p = &a->parameters[index];
    step_progress *progress = p->progress;
    progress->overflows += !isfinite(a->squares[index]);
    if (a->state->report.outcome != HST_STEP_APPLIED || !p->gradient.data) return;
    progress->factors =
        update_factors_at(a->algorithm, &p->group, a->state->rate_factor, ++progress->updates);
}

/* All that is the same across a parameter, as a value that callers can fill with constants. */
typedef struct {
    step_parameter p;
    update_factors factors;
    hst_moment_storage moments;
    bool is_sgd;
    float unscale, value_limit, clip;
    float rescale; /* from the gradients as they are stored, to them as they were made */
    uint64_t key;
} update_job;

LANE_FN update_job update_job_for(const step_args *a, const step_parameter *p) {
    const update_job job = {*p,
                            p->progress->factors,
                            a->moments,
                            a->algorithm == HST_SGD,
                            a->state->unscale,
                            a->rules.max_grad_value,
                            a->state->clip,
                            a->state->unscale * a->state->report.scale,
                            random_at(p->seed, p->progress->updates)};
    return job;
}

LANE_FN lane load_master(const step_parameter *p, int64_t i, int64_t n) {
    if (p->storage == HST_WEIGHTS_FP32) return load_floats((const float *)p->exact + i, n);
    const lane weight = lane_load(p->narrow, i, n);
    if (p->storage == HST_WEIGHTS_STOCHASTIC) return weight;
    if (p->storage == HST_WEIGHTS_SPLIT)
        return join_split(weight, whole_words(load_halves((const uint16_t *)p->exact + i, n)));
    /* A weight that is not its master's rounding has been overwritten. */
    const lane master = load_floats((const float *)p->exact + i, n);
    return lane_select(lane_equal(lane_round(master, p->narrow.dtype), weight), master, weight);
}

/* Returns what load_master will give. */
LANE_FN lane store_master(const step_parameter *p, int64_t i, int64_t n, lane master,
                          hst_rounding mode, ulane noise) {
    if (p->storage == HST_WEIGHTS_STOCHASTIC) {
        const halves bits = low_halves(p->narrow.dtype == HST_BF16
                                           ? round_to_format(master, HST_BF16, mode, noise)
                                           : round_to_format(master, HST_FP16, mode, noise));
        store_halves((uint16_t *)p->narrow.data + i, n, bits);
        return p->narrow.dtype == HST_BF16 ? widen_bf16(bits) : widen_fp16(bits);
    }
    if (p->storage == HST_WEIGHTS_SPLIT) {
        store_halves((uint16_t *)p->narrow.data + i, n, low_halves(split_high(master)));
        store_halves((uint16_t *)p->exact + i, n, low_halves(split_low(master)));
    } else {
        store_floats((float *)p->exact + i, n, master);
        if (p->narrow.data) lane_store(p->narrow, i, n, master);
    }
    return master;
}

LANE_FN void move_master(const master_args *a, int64_t i, int64_t n) {
    if (a->sets)
        store_master(&a->parameter, i, n, load_floats(a->values + i, n), HST_NEAREST_EVEN,
                     ulane_of(0));
    else
        store_floats(a->values + i, n, load_master(&a->parameter, i, n));
}

LANE_FN ulane load_byte_lane(const void *from, int64_t i, int64_t n) {
    return whole_words(load_bytes((const uint8_t *)from + i, n));
}

LANE_FN lane load_moment(const update_job *job, int which, int64_t i, int64_t n) {
    const void *data = job->p.moments[which];
    if (!data) return lane_of(0);
    if (job->moments != HST_MOMENTS_8BIT)
        return lane_load(buffer_of(data, job->moments == HST_MOMENTS_FP32 ? HST_FP32 : HST_BF16), i,
                         n);
    const uint32_t base = job->p.bases[(uint64_t)i / MOMENT_BLOCK] >> 16 * which & 0xFFFF;
    return which == MEAN ? mean_from(load_byte_lane(data, i, n), base)
                         : square_from(load_byte_lane(data, i, n), base);
}

/* What an update leaves for its caller: 8-bit moments, which wait for the largest in their block,
 * and what the health counts are taken from. */
typedef struct {
    lane mean;
    ulane codes[MOMENTS];
    lane gradient, change, before, after;
} update_result;

LANE_FN ulane update_noise(const update_job *job, int64_t i) {
    const bool is_needed =
        job->p.storage == HST_WEIGHTS_STOCHASTIC || job->moments != HST_MOMENTS_FP32;
    return is_needed ? random_bits(job->key, i) : ulane_of(0);
}

/* An odd factor gives other top bits, as uniform as the last, and those are all that rounding uses.
 */
LANE_FN ulane next_noise(ulane *noise) { return *noise = *noise * 0x9E3779B9U; }

LANE_FN update_result update_lanes(const update_job *job, int64_t i, int64_t n, ulane *noise) {
    const step_parameter *p = &job->p;
    update_result r;
    lane moments[MOMENTS] = {load_moment(job, MEAN, i, n), load_moment(job, SQUARE, i, n)};
    r.gradient = lane_load(p->gradient, i, n);
    r.before = load_master(p, i, n);
    lane gradient = r.gradient * job->unscale;
    if (job->value_limit > 0) gradient = clamp(gradient, -job->value_limit, job->value_limit);
    r.change = weight_change(job->is_sgd, r.before, gradient * job->clip, &moments[MEAN],
                             &moments[SQUARE], &job->factors);

    r.after = store_master(p, i, n, r.before + r.change, HST_STOCHASTIC, next_noise(noise));
    r.mean = moments[MEAN];
    UNROLL
    for (int which = 0; which < MOMENTS; which++) {
        const ulane own_noise = next_noise(noise);
        /* Lanes past the end must not move their block's base. */
        r.codes[which] = moment_code(first_lanes(moments[which], n, 0), own_noise);
        if (p->moments[which] && job->moments == HST_MOMENTS_FP32)
            store_floats((float *)p->moments[which] + i, n, moments[which]);
        if (p->moments[which] && job->moments == HST_MOMENTS_BF16)
            store_halves(
                (uint16_t *)p->moments[which] + i, n,
                low_halves(round_to_format(moments[which], HST_BF16, HST_STOCHASTIC, own_noise)));
    }
    return r;
}

/* Both of a block's bases in one word, from its largest codes. */
LANE_FN uint32_t bases_under(uint32_t mean_code, uint32_t square_code) {
    return base_under(mean_code, TOP_MEAN_CODE) | base_under(square_code, TOP_SQUARE_CODE) << 16;
}

LANE_FN void store_byte_moments(const step_parameter *p, int64_t i, int64_t n, lane mean,
                                const ulane *codes, uint32_t bases) {
    if (p->moments[MEAN])
        store_bytes((uint8_t *)p->moments[MEAN] + i, n,
                    mean_byte(mean, codes[MEAN], bases & 0xFFFF));
    if (p->moments[SQUARE])
        store_bytes((uint8_t *)p->moments[SQUARE] + i, n, above_base(codes[SQUARE], bases >> 16));
}

/* Each chunk gives a few elements to the health counts at every eighth update, from the first chunk
 * at the first update on. */
enum { SAMPLE_ELEMENTS = 16, NO_SAMPLE = -SAMPLE_ELEMENTS };

LANE_FN int64_t sample_start(const update_job *job, int64_t first, int64_t count) {
    const uint64_t dice = random_at(job->key, first);
    if ((first / STEP_CHUNK + job->p.progress->updates) % 8 != 1) return NO_SAMPLE;
    return first +
           (int64_t)((uint32_t)dice % (uint32_t)ceil_div(count, SAMPLE_ELEMENTS)) * SAMPLE_ELEMENTS;
}

LANE_FN void count_health(const update_job *job, const update_result *r, int64_t n,
                          int64_t counts[HEALTH_COUNTS]) {
    const lane zero = lane_of(0), one = first_lanes(lane_of(1), n, 0);
    const lane smallest = lane_of((float)limits_of(job->p.source_dtype).smallest_normal);
    counts[SAMPLED] = min64(n, LANES);
    counts[UNDERFLOWED] = (int64_t)lane_sum(
        lane_select(lane_less(magnitude_of(r->gradient) * job->rescale, smallest), one, zero));
    counts[LOST] =
        (int64_t)lane_sum(lane_select(lane_equal(r->after, r->before),
                                      lane_select(lane_equal(r->change, zero), zero, one), zero));
}

#endif
