#include "backend/cpu/loops.h"

#include "backend/shared/reduce.h"

static int64_t pieces_per_task(const reduce_args *a) {
    return rows_per_task(min64(a->length, a->segment) * min64(a->inner, LANES));
}

static void reduce_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const reduce_args a = *(const reduce_args *)argument;
    span pieces = span_of(task, pieces_per_task(&a), reduce_pieces(&a));
    for (int64_t index = pieces.first; index < pieces.end; index++) {
        const reduce_piece piece = reduce_piece_at(&a, index);
        lane_store(a.out, piece.out, piece.columns, reduce_share(&a, piece, 0, 1));
    }
}

hst_status ISA(reduce)(hst_device *device, const reduce_args *a) {
    hst_parallel_for(&device->threads, ceil_div(reduce_pieces(a), pieces_per_task(a)), reduce_task,
                     a);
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
