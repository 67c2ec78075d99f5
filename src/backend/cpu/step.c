#include "backend/cpu/loops.h"

#include "backend/shared/step.h"

enum { CHUNKS_PER_TASK = 4 };

static span elements_of(const step_parameter *p, int64_t chunk) {
    return span_of(chunk - p->first_chunk, STEP_CHUNK, p->count);
}

/* The rare chunk that must be summed again is still in the cache. */
static double sum_of_squares(buffer x, int64_t count) {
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
        a->chunk_squares[chunk] =
            p->gradient.data ? sum_of_squares(buffer_from(p->gradient, s.first), s.end - s.first)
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
    decide_step(a->state, squares, &a->policy, &a->options);
    for (int64_t i = 0; i < a->parameter_count; i++) advance_parameter(a, i);
}

hst_status ISA(step_decide)(hst_device *device, const step_args *a) {
    hst_parallel_for(&device->threads, 1, decide_task, a); /* for its floating-point mode */
    return HST_OK;
}

static void apply_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const step_args *a = argument;
    const float gradient_factor = a->state->gradient_factor;
    span chunks = span_of(task, CHUNKS_PER_TASK, a->chunk_count);
    for (int64_t chunk = chunks.first; chunk < chunks.end; chunk++) {
        const step_parameter p = a->parameters[a->chunk_owners[chunk]];
        const adamw_factors factors = p.progress->factors;
        if (!p.gradient.data) continue;
        span s = elements_of(&p, chunk);
        FOR_LANES (i, n, s.end - s.first)
            update_lanes(&p, &factors, gradient_factor, s.first + i, n);
    }
}

hst_status ISA(step_apply)(hst_device *device, const step_args *a) {
    if (a->state->report.outcome != HST_STEP_APPLIED) return HST_OK;
    hst_parallel_for(&device->threads, ceil_div(a->chunk_count, CHUNKS_PER_TASK), apply_task, a);
    return HST_OK;
}
