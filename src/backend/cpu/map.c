#include "backend/cpu/streaming.h"

#include "backend/shared/map.h"

/* A task is a stretch of elements in row-major order: part of one long row, or many short ones. */
typedef struct {
    const map_args *args;
    int64_t count, task_elements;
    bool is_simple; /* contiguous rows; the first input of any float dtype, and the rest of out's */
    bool streams;
} map_job;

/* So little arithmetic that testing dtypes and strides in the loop would take longer. */
LANE_FN bool is_light(map_op op) {
    return op == MAP_FILL || op == MAP_COPY || op == MAP_AFFINE || op == MAP_AXPY ||
           op == MAP_ADD || op == MAP_MUL;
}

LANE_FN void map_simply(hst_dtype first, hst_dtype rest, map_op op, int inputs, const map_job *job,
                        map_row row, span columns) {
    const float constants[2] = {job->args->constants[0], job->args->constants[1]};
    const buffer out = {row.out.start.data, rest};
    tile staged;
    for (int64_t column = columns.first, count; column < columns.end; column += count) {
        const buffer to = buffer_from(out, column);
        count =
            job->streams ? stretch_at(to.data, rest, columns.end - column) : columns.end - column;
        map_row part = {{buffer_of(job->streams ? staged.bytes : to.data, rest), 1}};
        UNROLL
        for (int i = 0; i < inputs; i++)
            part.in[i] = (strided_row){
                buffer_from(buffer_of(row.in[i].start.data, i ? rest : first), column), 1};
        int64_t i = 0;
        _Pragma("GCC unroll 4") for (; i + LANES <= count; i += LANES)
            map_lane(op, inputs, part, constants, 0, 0, i, LANES);
        if (i < count) map_lane(op, inputs, part, constants, 0, 0, i, count - i);
        if (job->streams) stream_out(to.data, &staged, count * element_bytes(rest));
    }
}

LANE_FN void map_simply_from(hst_dtype first, map_op op, int inputs, const map_job *job,
                             map_row row, span columns) {
    if (row.out.start.dtype == first)
        map_simply(first, first, op, inputs, job, row, columns);
    else
        map_simply(first, HST_FP32, op, inputs, job, row, columns);
}

LANE_FN void map_span(map_op op, int inputs, const map_job *job, span elements) {
    const map_args *a = job->args;
    const int64_t width = a->shape.dims[a->shape.rank - 1];
    const float constants[2] = {a->constants[0], a->constants[1]};
    const uint64_t key = stream_key(a->stream);
    for (int64_t index = elements.first / width; index * width < elements.end; index++) {
        const map_row row = map_row_at(a, inputs, index);
        const span columns = columns_within(elements, index, width);
        if (is_light(op) && job->is_simple) {
            WITH_CONSTANT_DTYPE((inputs ? row.in[0] : row.out).start.dtype, map_simply_from, op,
                                inputs, job, row, columns);
            continue;
        }
        FOR_LANES (i, n, columns.end - columns.first)
            map_lane(op, inputs, row, constants, key, index * width, columns.first + i, n);
    }
}

static void map_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const map_job *job = argument;
    span elements = span_of(task, job->task_elements, job->count);
#define MAP_CASE(name, inputs)                                                                     \
    case MAP_##name: map_span(MAP_##name, inputs, job, elements); break;
    switch (job->args->op) { MAP_OPS(MAP_CASE) }
    if (job->streams) finish_streaming();
}

hst_status ISA(map)(hst_device *device, const map_args *a) {
    const int last = a->shape.rank - 1;
    map_job job = {a, 1, TASK_ELEMENTS, is_light(a->op) && a->out.strides[last] == 1};
    for (int axis = 0; axis <= last; axis++) job.count *= a->shape.dims[axis];
    job.streams = is_worth_streaming(job.count, a->out.dtype);
    for (int i = 0; i < MAP_INPUTS && a->in[i].data; i++) {
        const bool may_differ = i == 0 && a->out.dtype == HST_FP32 && is_computable(a->in[i].dtype);
        job.is_simple &=
            a->in[i].strides[last] == 1 && (a->in[i].dtype == a->out.dtype || may_differ);
        job.streams &= a->in[i].data != a->out.data;
    }
    if (job.is_simple) job.task_elements = LIGHT_TASK_ELEMENTS;
    hst_parallel_for(&device->threads, ceil_div(job.count, job.task_elements), map_task, &job);
    return HST_OK;
}
