#include "backend/cpu/streaming.h"

#include "backend/shared/cast.h"

/* A task is a stretch of the elements in row-major order. With a summary it is one of a fixed
 * number of parts, so that the sums do not depend on the threads. */
typedef struct {
    const cast_args *args;
    int64_t task_elements;
    bool streams;
} cast_job;

/* Contiguous elements of one row. */
typedef struct {
    char *to;
    const char *from;
    int64_t count, position;
} run;

/* What a loop gathers besides the results. */
typedef enum { NOTHING, MISFITS, STATISTICS } gathering;

static void add_tally(cast_summary *summary, const cast_tally *t) {
    for (int i = 0; i < CAST_SUMS; i++) summary->sums[i] += lane_sum(t->sums[i]);
    for (int i = 0; i < CAST_MAXIMA; i++)
        summary->largest[i] = fmax(summary->largest[i], lane_largest(t->largest[i]));
}

LANE_FN void cast_run(cast_rule rule, gathering gathers, run r, cast_summary *summary,
                      bool histogram) {
    const int64_t from_size = element_bytes(rule.from),
                  to_size = rule.stays_fp32 ? 4 : element_bytes(rule.format);
    cast_tally tally = {0};
    lane misfits = lane_of(0);
    FOR_LANES (i, n, r.count) {
        char *to = gathers != STATISTICS || r.to ? r.to + i * to_size : NULL;
        const cast_effect effect = cast_lane(&rule, to, r.from + i * from_size, n, r.position + i);
        if (gathers != NOTHING) misfits += effect.clamped;
        if (gathers == STATISTICS) tally_lane(&tally, effect);
        if (gathers == STATISTICS && histogram) {
            const ulane bins = exponent_bins(effect);
            for (int j = 0; j < LANES; j++) summary->exponents[bins[j]]++;
        }
    }
    if (gathers == STATISTICS) add_tally(summary, &tally);
    if (gathers != NOTHING) summary->misfits += lane_sum(misfits);
}

/* The loops below fix what they can of the rule, so that its tests fold away. */
LANE_FN cast_rule plain_rule(hst_dtype from, hst_dtype format) { return (cast_rule){from, format}; }

LANE_FN bool cast_plainly_from(hst_dtype from, hst_dtype format, run r, cast_summary *summary) {
    UNROLL
    for (hst_dtype candidate = 0; candidate < HST_DTYPE_COUNT; candidate++) {
        const bool is_common = !(is_integer(from) && candidate != HST_FP32) &&
                               !(is_integer(candidate) && from != HST_FP32);
        if (!is_common || format != candidate) continue;
        cast_run(plain_rule(from, candidate), is_integer(candidate) ? MISFITS : NOTHING, r, summary,
                 false);
        return true;
    }
    return false;
}

static bool cast_plainly(const cast_rule *rule, run r, cast_summary *summary) {
    UNROLL
    for (hst_dtype candidate = 0; candidate < HST_DTYPE_COUNT; candidate++)
        if (rule->from == candidate) return cast_plainly_from(candidate, rule->format, r, summary);
    return false;
}

/* Between the formats that fp32 holds, with any options. */
LANE_FN void cast_narrowly(cast_rule rule, gathering gathers, run r, cast_summary *summary,
                           bool histogram) {
    if (!fits_fp32(rule.from)) __builtin_unreachable();
    UNROLL
    for (hst_dtype candidate = 0; candidate <= HST_E5M2; candidate++) {
        if (rule.format != candidate) continue;
        rule.format = candidate;
        cast_run(rule, gathers, r, summary, histogram);
        return;
    }
}

static void cast_contiguous(const cast_args *a, const cast_rule *rule, run r,
                            cast_summary *summary) {
    const bool is_plain = rule->rounding == HST_NEAREST_EVEN && !rule->saturates &&
                          !rule->scaling && !rule->stays_fp32;
    if (is_plain && !a->measures && cast_plainly(rule, r, summary)) return;
    if (!fits_fp32(rule->from) || !fits_fp32(rule->format))
        cast_run(*rule, STATISTICS, r, summary, a->histogram);
    else if (a->measures)
        cast_narrowly(*rule, STATISTICS, r, summary, a->histogram);
    else
        cast_narrowly(*rule, NOTHING, r, summary, false);
}

/* Part of a row. A side that is not contiguous, or that is streamed, goes by way of a tile. */
static void cast_columns(const cast_job *job, int64_t row, span columns, cast_summary *summary) {
    enum { LONGEST_TALLY = 4096 };
    const cast_args *a = job->args;
    const matrix *from = &a->from, *to = &a->to;
    const cast_rule rule = cast_rule_for(a, row);
    const bool gathers = from->column_stride != 1, scatters = to->data && to->column_stride != 1;
    const bool uses_tile = gathers || scatters || job->streams;
    tile in, out;
    for (int64_t column = columns.first, count; column < columns.end; column += count) {
        char *target = to->data ? element_at(to->data, to->dtype,
                                             row * to->row_stride + column * to->column_stride)
                                : NULL;
        const char *source = element_at(from->data, from->dtype,
                                        row * from->row_stride + column * from->column_stride);
        count = uses_tile ? stretch_at(target, to->dtype, columns.end - column)
                          : min64(columns.end - column, LONGEST_TALLY);
        if (gathers)
            copy_strided(in.bytes, 1, source, from->column_stride, count,
                         element_bytes(from->dtype));
        const run r = {scatters || job->streams ? out.bytes : target, gathers ? in.bytes : source,
                       count, row * a->columns + column};
        cast_contiguous(a, &rule, r, summary);
        if (scatters)
            copy_strided(target, to->column_stride, out.bytes, 1, count, element_bytes(to->dtype));
        else if (job->streams)
            stream_out(target, &out, count * element_bytes(to->dtype));
    }
}

static void cast_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const cast_job *job = argument;
    const cast_args *a = job->args;
    const span elements = span_of(task, job->task_elements, a->rows * a->columns);
    cast_summary unread;
    cast_summary *summary = a->summaries ? &a->summaries[task] : &unread;
    memset(summary, 0, a->summaries ? sizeof *summary : offsetof(cast_summary, exponents));
    for (int64_t row = elements.first / a->columns; row * a->columns < elements.end; row++)
        cast_columns(job, row, columns_within(elements, row, a->columns), summary);
    if (job->streams) finish_streaming();
}

hst_status ISA(cast)(hst_device *device, const cast_args *a) {
    const int64_t count = a->rows * a->columns;
    const cast_job job = {
        .args = a,
        .task_elements =
            a->summaries ? round_up(ceil_div(count, a->parts), TILE_ELEMENTS) : LIGHT_TASK_ELEMENTS,
        .streams =
            a->to.data && a->to.data != a->from.data && is_worth_streaming(count, a->to.dtype),
    };
    hst_parallel_for(&device->threads, a->summaries ? a->parts : ceil_div(count, job.task_elements),
                     cast_task, &job);
    return HST_OK;
}
