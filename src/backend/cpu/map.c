#include "backend/cpu/loops.h"

#include "backend/shared/map.h"

/* A task is a stretch of elements in row-major order: part of one long row, or many short ones. */
LANE_FN void map_span(map_op op, int inputs, const map_args *a, span elements) {
    const int64_t width = a->shape.dims[a->shape.rank - 1];
    const float constants[2] = {a->constants[0], a->constants[1]};
    const uint64_t key = stream_key(a->stream);
    for (int64_t index = elements.first / width; index * width < elements.end; index++) {
        const map_row row = map_row_at(a, inputs, index);
        const int64_t origin = index * width, first = max64(elements.first - origin, 0);
        const int64_t count = min64(elements.end - origin, width) - first;
        FOR_LANES (i, n, count) map_lane(op, inputs, row, constants, key, origin, first + i, n);
    }
}

typedef struct {
    const map_args *args;
    int64_t count;
} map_job;

static void map_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const map_job *job = argument;
    span elements = span_of(task, TASK_ELEMENTS, job->count);
#define MAP_CASE(name, inputs)                                                                     \
    case MAP_##name: map_span(MAP_##name, inputs, job->args, elements); break;
    switch (job->args->op) { MAP_OPS(MAP_CASE) }
}

hst_status ISA(map)(hst_device *device, const map_args *a) {
    map_job job = {a, 1};
    for (int axis = 0; axis < a->shape.rank; axis++) job.count *= a->shape.dims[axis];
    hst_parallel_for(&device->threads, ceil_div(job.count, TASK_ELEMENTS), map_task, &job);
    return HST_OK;
}
