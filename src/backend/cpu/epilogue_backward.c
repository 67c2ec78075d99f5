#include "backend/cpu/loops.h"

#include "backend/shared/epilogue.h"

#include <string.h>

typedef struct {
    const epilogue_backward_args *args;
    int64_t rows_per_part, stride;
    float *parts;
} epilogue_job;

/* `dtype` is the product's, which the preactivation and the sums' gradient share. */
LANE_FN void derive_rows(hst_dtype dtype, const epilogue_backward_args *a, span rows,
                         float *bias_part) {
    epilogue finish = a->finish;
    finish.preactivation.dtype = dtype;
    const buffer from = a->result_gradient, to = {a->sum_gradient.data, dtype};
    const uint64_t key = stream_key(finish.dropout.stream);
    const int64_t columns = a->columns;
    for (int64_t row = rows.first; row < rows.end; row++) {
        FOR_LANES (i, n, columns) {
            int64_t index = row * columns + i;
            lane gradient = epilogue_derivative(&finish, key, lane_load(from, index, n), index, n);
            if (to.data) lane_store(to, index, n, gradient);
            *(lane *)(bias_part + i) += gradient;
        }
    }
}

static void derive_part(const void *argument, int64_t part, int worker) {
    (void)worker;
    const epilogue_job *job = argument;
    const epilogue_backward_args *a = job->args;
    float *bias_part = memset(job->parts + part * job->stride, 0, job->stride * sizeof(float));
    WITH_CONSTANT_DTYPE(a->sum_gradient.dtype, derive_rows, a,
                        span_of(part, job->rows_per_part, a->rows), bias_part);
}

hst_status ISA(epilogue_backward)(hst_device *device, const epilogue_backward_args *a) {
    epilogue_job job = {a, rows_per_part(a->rows, a->columns), round_up(a->columns, LANES), NULL};
    int64_t parts = ceil_div(a->rows, job.rows_per_part);
    block *scratch = device_take(device, parts * job.stride * sizeof(float));
    if (!scratch) return HST_OUT_OF_MEMORY;
    job.parts = scratch->data;
    hst_parallel_for(&device->threads, parts, derive_part, &job);
    ISA(sum_parts)(device, job.parts, parts, job.stride, a->columns, a->bias);
    hst_pool_give(scratch);
    return HST_OK;
}
