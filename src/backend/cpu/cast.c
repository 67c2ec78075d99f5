#include "backend/cpu/streaming.h"

#include "backend/shared/cast.h"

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

LANE_FN void cast_run(cast_rule rule, gathering gathers, bool is_whole, run r,
                      cast_summary *summary, bool histogram) {
    const int64_t from_size = element_bytes(rule.from),
                  to_size = rule.stays_fp32 ? 4 : element_bytes(rule.format);
    if (gathers != STATISTICS && !r.to) __builtin_unreachable();
    cast_tally tally = {0};
    lane misfits = lane_of(0);
    FOR_LANES (i, n, r.count) {
        __builtin_prefetch(r.from + i * from_size + READ_AHEAD);
        const cast_effect effect =
            cast_lane(&rule, r.to ? r.to + i * to_size : NULL, r.from + i * from_size,
                      is_whole ? LANES : n, r.position + i);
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

/* Takes any cast at all. The loops after it take whole lanes only, and each fixes some of the rule,
 * so that the tests of those parts fold away. */
static void cast_anyhow(const cast_rule *rule, run r, cast_summary *summary, bool histogram) {
    cast_run(*rule, STATISTICS, false, r, summary, histogram);
}

typedef void (*cast_loop)(const cast_rule *rule, run r, cast_summary *summary, bool histogram);

#define LOOP(name, gathers, ...)                                                                   \
    static void name(const cast_rule *given, run r, cast_summary *summary, bool histogram) {       \
        (void)given;                                                                               \
        cast_run((cast_rule){__VA_ARGS__}, gathers, true, r, summary, histogram);                  \
    }

/* To nearest, with no options: every pair of float types, and the integers to and from fp32. */
#define TO_EACH_FLOAT(X, from)                                                                     \
    X(from, FP32) X(from, FP16) X(from, BF16) X(from, E4M3) X(from, E5M2) X(from, FP64)
#define BOTH_WAYS(X, integer) X(integer, FP32) X(FP32, integer)
#define PLAIN_PAIRS(X)                                                                             \
    TO_EACH_FLOAT(X, FP32)                                                                         \
    TO_EACH_FLOAT(X, FP16)                                                                         \
    TO_EACH_FLOAT(X, BF16)                                                                         \
    TO_EACH_FLOAT(X, E4M3)                                                                         \
    TO_EACH_FLOAT(X, E5M2)                                                                         \
    TO_EACH_FLOAT(X, FP64) BOTH_WAYS(X, U8) BOTH_WAYS(X, I32) BOTH_WAYS(X, U32) BOTH_WAYS(X, I64)
#define PLAIN_LOOP(from, to)                                                                       \
    LOOP(from##_to_##to, is_integer(HST_##to) ? MISFITS : NOTHING, HST_##from, HST_##to)
#define PLAIN_ENTRY(from, to) [HST_##from][HST_##to] = from##_to_##to,
PLAIN_PAIRS(PLAIN_LOOP)
static const cast_loop plain_loops[HST_DTYPE_COUNT][HST_DTYPE_COUNT] = {PLAIN_PAIRS(PLAIN_ENTRY)};

LANE_FN hst_dtype narrow(hst_dtype dtype) {
    if (!fits_fp32(dtype)) __builtin_unreachable();
    return dtype;
}

/* Between the formats that fp32 holds: with any options, with those and statistics, and with
 * statistics alone from fp32. */
#define GIVEN(format)                                                                              \
    narrow(given->from), HST_##format, given->stays_fp32, given->rounding, given->saturates,       \
        given->scaling, given->scale, given->key
#define NARROW_LOOPS(format)                                                                       \
    LOOP(optioned_##format, NOTHING, GIVEN(format))                                                \
    LOOP(measured_##format, STATISTICS, GIVEN(format))                                             \
    LOOP(plainly_measured_##format, STATISTICS, HST_FP32, HST_##format)
#define NARROW_ENTRY(format)                                                                       \
    [HST_##format] = {optioned_##format, measured_##format, plainly_measured_##format},
#define NARROW_FORMATS(X) X(FP32) X(FP16) X(BF16) X(E4M3) X(E5M2)
NARROW_FORMATS(NARROW_LOOPS)
static const cast_loop narrow_loops[][3] = {NARROW_FORMATS(NARROW_ENTRY)};

/* Small values need no range check, and adding the shifter leaves each rounded in the low bits. So
 * this assumes that they are small, and starts again if they were not: it cannot work in place. */
static void hopeful_FP32_to_I32(const cast_rule *rule, run r, cast_summary *summary,
                                bool histogram) {
    ulane largest = ulane_of(0);
    for (int64_t i = 0; i < r.count; i += LANES) {
        const lane x = load_floats((const float *)r.from + i, LANES);
        largest = ulane_max(largest, lane_bits(magnitude_of(x)));
        store_floats(
            (float *)r.to + i, LANES,
            lane_from_bits(lane_bits(x + INTEGER_SHIFTER) - lane_bits(lane_of(INTEGER_SHIFTER))));
    }
    if (!(lane_sum(lane_from_bits(largest)) < 0x1p22F)) FP32_to_I32(rule, r, summary, histogram);
}

static cast_loop loop_for(const cast_args *a) {
    const bool is_plain =
        a->rounding == HST_NEAREST_EVEN && !a->saturates && !a->scaling && a->format == a->to.dtype;
    if (is_plain && !a->measures && a->from.dtype == HST_FP32 && a->format == HST_I32 &&
        a->to.data != a->from.data)
        return hopeful_FP32_to_I32;
    if (is_plain && !a->measures && plain_loops[a->from.dtype][a->format])
        return plain_loops[a->from.dtype][a->format];
    if (!fits_fp32(a->from.dtype) || !fits_fp32(a->format)) return cast_anyhow;
    return narrow_loops[a->format][!a->measures                            ? 0
                                   : is_plain && a->from.dtype == HST_FP32 ? 2
                                                                           : 1];
}

/* A task is a stretch of the elements in row-major order. With a summary it is one of a fixed
 * number of parts, so that the sums do not depend on the threads. */
typedef struct {
    const cast_args *args;
    int64_t task_elements;
    cast_loop loop;
    bool streams;
} cast_job;

static void cast_contiguous(const cast_job *job, const cast_rule *rule, run r,
                            cast_summary *summary) {
    const cast_args *a = job->args;
    const int64_t whole = r.count / LANES * LANES;
    job->loop(rule, (run){r.to, r.from, whole, r.position}, summary, a->histogram);
    if (whole == r.count) return;
    const run rest = {r.to ? element_at(r.to, a->to.dtype, whole) : NULL,
                      element_at(r.from, rule->from, whole), r.count - whole, r.position + whole};
    cast_anyhow(rule, rest, summary, a->histogram);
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
        cast_contiguous(job, &rule, r, summary);
        if (scatters)
            copy_strided(target, to->column_stride, out.bytes, 1, count, element_bytes(to->dtype));
        else if (job->streams && target)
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
        .loop = loop_for(a),
        .task_elements =
            a->summaries ? round_up(ceil_div(count, a->parts), TILE_ELEMENTS) : LIGHT_TASK_ELEMENTS,
        .streams =
            a->to.data && a->to.data != a->from.data && is_worth_streaming(count, a->to.dtype),
    };
    hst_parallel_for(&device->threads, a->summaries ? a->parts : ceil_div(count, job.task_elements),
                     cast_task, &job);
    return HST_OK;
}
