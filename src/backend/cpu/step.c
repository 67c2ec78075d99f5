#include "backend/cpu/loops.h"

#include "backend/shared/step.h"

enum { CHUNKS_PER_TASK = 4 };

static span elements_of(const step_parameter *p, int64_t chunk) {
    return span_of(chunk - p->first_chunk, STEP_CHUNK, p->count);
}

/* The rare chunk that must be summed again is still in the cache. */
static double sum_of_squares(buffer x, int64_t count, float limit) {
    float clipped[STEP_CHUNK];
    if (limit > 0) {
        FOR_LANES (i, n, count)
            store_floats(clipped + i, LANES, clip_finite(lane_load(x, i, n), limit));
        x = buffer_of(clipped, HST_FP32);
    }
    const float sum = ISA(fold_run)(FOLD_SQUARES, x, x, 1, count);
    const double factor = factor_for_squares(sum);
    return factor == 1
               ? sum
               : ISA(fold_run)(FOLD_SQUARES, x, x, (float)factor, count) / (factor * factor);
}

static void scan_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const step_args *a = argument;
    span chunks = span_of(task, CHUNKS_PER_TASK, a->chunk_count);
    for (int64_t chunk = chunks.first; chunk < chunks.end; chunk++) {
        const step_parameter *p = &a->parameters[a->chunk_owners[chunk]];
        span s = elements_of(p, chunk);
        a->chunk_squares[chunk] = p->gradient.data
                                      ? sum_of_squares(buffer_from(p->gradient, s.first),
                                                       s.end - s.first, stored_value_limit(a))
                                      : 0;
    }
}

hst_status ISA(step_scan)(hst_device *device, const step_args *a) {
    hst_parallel_for(&device->threads, ceil_div(a->chunk_count, CHUNKS_PER_TASK), scan_task, a);
    for (int64_t i = 0; i < a->parameter_count; i++) a->squares[i] = 0;
    for (int64_t chunk = 0; chunk < a->chunk_count; chunk++)
        a->squares[a->chunk_owners[chunk]] += a->chunk_squares[chunk];
    return HST_OK;
}

static void decide_task(const void *argument, int64_t task, int worker) {
    (void)task, (void)worker;
    const step_args *a = argument;
    double squares = 0;
    for (int64_t i = 0; i < a->parameter_count; i++) squares += a->squares[i];
    decide_step(a->state, a->scaler, &a->rules, squares);
    for (int64_t i = 0; i < a->parameter_count; i++) advance_parameter(a, i);
}

hst_status ISA(step_decide)(hst_device *device, const step_args *a) {
    hst_parallel_for(&device->threads, 1, decide_task, a); /* for its floating-point mode */
    return HST_OK;
}

enum { BLOCK_LANES = MOMENT_BLOCK / LANES };

/* Codes are small whole numbers, which floats hold. */
LANE_FN uint32_t largest_code(ulane codes) { return (uint32_t)lane_largest(lane_from_int(codes)); }

/* `counts` (optional) takes the health of the sample that starts at `sample`. */
LANE_FN void update_block(const update_job *job, int64_t first, int64_t count, int64_t sample,
                          int64_t *counts) {
    lane means[BLOCK_LANES];
    ulane codes[BLOCK_LANES][MOMENTS], largest[MOMENTS] = {0};
    ulane noise = update_noise(job, first);
    FOR_LANES (i, n, count) {
        const update_result r =
            update_lanes(job, first + i, count == MOMENT_BLOCK ? LANES : n, &noise);
        if (counts && (uint64_t)(first + i - sample) < SAMPLE_ELEMENTS) {
            int64_t found[HEALTH_COUNTS];
            count_health(job, &r, n, found);
            for (int j = 0; j < HEALTH_COUNTS; j++) counts[j] += found[j];
        }
        if (job->moments != HST_MOMENTS_8BIT) continue;
        means[i / LANES] = r.mean;
        UNROLL
        for (int which = 0; which < MOMENTS; which++) {
            codes[i / LANES][which] = r.codes[which];
            largest[which] = ulane_max(largest[which], r.codes[which]);
        }
    }
    if (job->moments != HST_MOMENTS_8BIT) return;
    const uint32_t bases = bases_under(largest_code(largest[MEAN]), largest_code(largest[SQUARE]));
    job->p.bases[first / MOMENT_BLOCK] = bases;
    FOR_LANES (i, n, count)
        store_byte_moments(&job->p, first + i, count == MOMENT_BLOCK ? LANES : n, means[i / LANES],
                           codes[i / LANES], bases);
}

/* Takes any block. The loops after it take whole ones, with the storages as constants. */
static void update_any_block(const update_job *job, int64_t first, int64_t count, int64_t sample,
                             int64_t *counts) {
    update_block(job, first, count, sample, counts);
}

/* The usual case, Adam with fp32 or bf16 throughout, has the rest as constants too. */
LANE_FN void update_whole_blocks(hst_weight_storage storage, hst_moment_storage moments,
                                 bool is_usual, update_job job, span s) {
    job.p.storage = storage;
    job.moments = moments;
    if (storage == HST_WEIGHTS_SPLIT || (is_usual && storage != HST_WEIGHTS_FP32))
        job.p.narrow.dtype = HST_BF16;
    if (job.p.narrow.dtype == HST_FP32) __builtin_unreachable();
    if (is_usual) {
        job.p.gradient.dtype = storage == HST_WEIGHTS_FP32 ? HST_FP32 : HST_BF16;
        job.is_sgd = false, job.value_limit = 0;
        if (!job.p.moments[MEAN] || !job.p.moments[SQUARE]) __builtin_unreachable();
    }
    for (int64_t first = s.first; first < s.end; first += MOMENT_BLOCK)
        update_block(&job, first, MOMENT_BLOCK, 0, NULL);
}

static void update_blocks(const update_job *job, span s) {
    const hst_dtype usual = job->p.storage == HST_WEIGHTS_FP32 ? HST_FP32 : HST_BF16;
    const bool is_usual = !job->is_sgd && job->value_limit == 0 && job->p.gradient.dtype == usual &&
                          (usual == HST_FP32 || job->p.narrow.dtype == usual);
    UNROLL
    for (int choice = 0; choice < 4 * 3; choice++) {
        const hst_weight_storage storage = choice / 3;
        const hst_moment_storage moments = choice % 3;
        if (job->p.storage != storage || job->moments != moments) continue;
        if (is_usual)
            update_whole_blocks(storage, moments, true, *job, s);
        else
            update_whole_blocks(storage, moments, false, *job, s);
    }
}

static void update_chunk(const update_job *job, span s) {
    const int64_t sample = sample_start(job, s.first, s.end - s.first);
    if (sample < 0 && s.end % MOMENT_BLOCK == 0) {
        update_blocks(job, s);
        return;
    }
    const span sampled = span_of(max64(sample, s.first) / MOMENT_BLOCK, MOMENT_BLOCK, s.end);
    const int64_t whole_end = max64(s.end / MOMENT_BLOCK * MOMENT_BLOCK, sampled.end);
    int64_t counts[HEALTH_COUNTS] = {0};
    update_blocks(job, (span){s.first, sampled.first});
    update_any_block(job, sampled.first, sampled.end - sampled.first, sample, counts);
    update_blocks(job, (span){sampled.end, whole_end});
    if (whole_end < s.end) update_any_block(job, whole_end, s.end - whole_end, sample, counts);
    for (int i = 0; i < HEALTH_COUNTS; i++)
        if (counts[i]) __atomic_fetch_add(&job->p.progress->health[i], counts[i], __ATOMIC_RELAXED);
}

static void apply_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const step_args *a = argument;
    span chunks = span_of(task, CHUNKS_PER_TASK, a->chunk_count);
    for (int64_t chunk = chunks.first; chunk < chunks.end; chunk++) {
        const update_job job = update_job_for(a, &a->parameters[a->chunk_owners[chunk]]);
        if (job.p.gradient.data) update_chunk(&job, elements_of(&job.p, chunk));
    }
}

hst_status ISA(step_apply)(hst_device *device, const step_args *a) {

    if (a->state->report.outcome != HST_STEP_APPLIED) return HST_OK;
    hst_parallel_for(&device->threads, ceil_div(a->chunk_count, CHUNKS_PER_TASK), apply_task, a);
    return HST_OK;
}

static void master_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const master_args a = *(const master_args *)argument;
    const span s = span_of(task, LIGHT_TASK_ELEMENTS, a.parameter.count);
    FOR_LANES (i, n, s.end - s.first) move_master(&a, s.first + i, n);
}

hst_status ISA(master)(hst_device *device, const master_args *a) {
    hst_parallel_for(&device->threads, ceil_div(a->parameter.count, LIGHT_TASK_ELEMENTS),
                     master_task, a);
    return HST_OK;
}
