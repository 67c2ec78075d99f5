#include "backend/cpu/loops.h"

#include "backend/shared/reduce.h"

/* A piece is one segment of one lane's worth of columns, or of a row if there is no inner axis. */
typedef struct {
    const reduce_args *args;
    int64_t segments, strips, pieces, pieces_per_task;
} reduce_job;

static void reduce_piece(const reduce_job *job, int64_t piece) {
    const reduce_args *a = job->args;
    const int64_t column = piece % job->strips * LANES, out_row = piece / job->strips;
    const span along = span_of(out_row % job->segments, a->segment, a->length);
    const int64_t first = (out_row / job->segments * a->length + along.first) * a->inner + column;
    const int64_t count = along.end - along.first, columns = a->inner - column;
    const float start = reduce_start(a->op);

    lane result = lane_of(start);
    if (a->inner == 1) {
        FOR_LANES (i, n, count) {
            lane x = first_lanes(lane_load(a->in, first + i, n), n, start);
            result = reduce_step(a->op, result, x);
        }
        result = reduce_across(a->op, result);
    } else {
        for (int64_t i = 0; i < count; i++)
            result = reduce_step(a->op, result, lane_load(a->in, first + i * a->inner, columns));
    }
    lane_store(a->out, out_row * a->inner + column, columns, result);
}

static void reduce_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const reduce_job *job = argument;
    span pieces = span_of(task, job->pieces_per_task, job->pieces);
    for (int64_t piece = pieces.first; piece < pieces.end; piece++) reduce_piece(job, piece);
}

hst_status ISA(reduce)(hst_device *device, const reduce_args *a) {
    reduce_job job = {
        .args = a,
        .segments = ceil_div(a->length, a->segment),
        .strips = ceil_div(a->inner, LANES),
        .pieces_per_task = rows_per_task(min64(a->length, a->segment) * min64(a->inner, LANES)),
    };
    job.pieces = a->outer * job.segments * job.strips;
    hst_parallel_for(&device->threads, ceil_div(job.pieces, job.pieces_per_task), reduce_task,
                     &job);
    return HST_OK;
}

typedef struct {
    const float *parts;
    int64_t count, stride, width, columns_per_task;
    gradient_sink sink;
} parts_job;

static void sum_parts_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const parts_job *job = argument;
    span columns = span_of(task, job->columns_per_task, job->width);
    FOR_LANES (i, n, columns.end - columns.first) {
        const float *column = job->parts + columns.first + i;
        lane sum = lane_of(0);
        for (int64_t part = 0; part < job->count; part++)
            sum += load_floats(column + part * job->stride, n);
        sink_store(job->sink, columns.first + i, n, sum);
    }
}

void ISA(sum_parts)(hst_device *device, const float *parts, int64_t count, int64_t stride,
                    int64_t width, gradient_sink sink) {
    if (!sink.to.data) return;
    parts_job job = {parts, count, stride, width, round_up(rows_per_task(count), LANES), sink};
    hst_parallel_for(&device->threads, ceil_div(width, job.columns_per_task), sum_parts_task, &job);
}
