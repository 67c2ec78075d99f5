#include "backend/cpu/loops.h"

#include "math/layer_norm.h"

#include <string.h>

/* Each pass over a row ends in a horizontal sum that the next must wait for. Taking a pass over a
 * group of rows before the next pass gives the processor other work for that time. */
enum { GROUP = 4 };

LANE_FN void normalize_rows(hst_dtype x_dtype, const layer_norm_args *a, span rows) {
    const buffer x = {a->x.data, x_dtype}, y = a->y;
    const float *weight = a->weight, *bias = a->bias;
    const int64_t width = a->width;
    float(*statistics)[2] = (float(*)[2])a->statistics;
    for (int64_t first = rows.first; first < rows.end; first += GROUP) {
        const int64_t end = min64(first + GROUP, rows.end);
        for (int64_t row = first; row < end; row++) {
            lane sum = lane_of(0);
            FOR_LANES (i, n, width) sum += lane_load(x, row * width + i, n);
            statistics[row][0] = lane_sum(sum) / (float)width;
        }
        for (int64_t row = first; row < end; row++) {
            lane squares = lane_of(0), mean = lane_of(statistics[row][0]);
            FOR_LANES (i, n, width) {
                lane offset = first_lanes(lane_load(x, row * width + i, n) - mean, n, 0);
                squares += offset * offset;
            }
            statistics[row][1] = inverse_deviation(lane_sum(squares) / (float)width, a->epsilon);
        }
        for (int64_t row = first; row < end; row++) {
            const float mean = statistics[row][0], inverse = statistics[row][1];
            FOR_LANES (i, n, width) {
                lane normal = normalized(lane_load(x, row * width + i, n), mean, inverse);
                lane result =
                    lane_fma(normal, load_floats(weight + i, n), load_floats(bias + i, n));
                lane_store(y, row * width + i, n, result);
            }
        }
    }
}

static void forward_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const layer_norm_args *a = argument;
    WITH_CONSTANT_DTYPE(a->x.dtype, normalize_rows, a,
                        span_of(task, rows_per_task(a->width), a->rows));
}

hst_status ISA(layer_norm)(hst_device *device, const layer_norm_args *a) {
    hst_parallel_for(&device->threads, ceil_div(a->rows, rows_per_task(a->width)), forward_task, a);
    return HST_OK;
}

/* A part is two rows of `stride`: the weight's gradient and the bias's. */
typedef struct {
    const layer_norm_backward_args *args;
    int64_t rows_per_part, stride;
    float *parts;
} backward_job;

LANE_FN void derive_rows(hst_dtype x_dtype, const layer_norm_backward_args *a, span rows,
                         float *weight_part, float *bias_part) {
    const buffer x = {a->forward.x.data, x_dtype}, y_gradient = a->y_gradient;
    const gradient_sink sink = {{a->x.to.data, x_dtype}, a->x.accumulate};
    const float *weight = a->forward.weight;
    const int64_t width = a->forward.width;
    const float(*statistics)[2] = (const float(*)[2])a->forward.statistics;
    for (int64_t first = rows.first; first < rows.end; first += GROUP) {
        const int64_t end = min64(first + GROUP, rows.end);
        float mean_pull[GROUP], mean_aligned[GROUP];
        for (int64_t row = first; row < end; row++) {
            const float mean = statistics[row][0], inverse = statistics[row][1];
            lane pulls = lane_of(0), aligned = lane_of(0);
            FOR_LANES (i, n, width) {
                lane normal = normalized(lane_load(x, row * width + i, n), mean, inverse);
                lane gradient = lane_load(y_gradient, row * width + i, n);
                lane pull = gradient * load_floats(weight + i, n);
                pulls += pull;
                aligned += pull * normal;
                *(lane *)(weight_part + i) += gradient * normal;
                *(lane *)(bias_part + i) += gradient;
            }
            mean_pull[row - first] = lane_sum(pulls) / (float)width;
            mean_aligned[row - first] = lane_sum(aligned) / (float)width;
        }
        for (int64_t row = first; row < end && sink.to.data; row++) {
            const float mean = statistics[row][0], inverse = statistics[row][1];
            FOR_LANES (i, n, width) {
                lane normal = normalized(lane_load(x, row * width + i, n), mean, inverse);
                lane pull = lane_load(y_gradient, row * width + i, n) * load_floats(weight + i, n);
                sink_store(sink, row * width + i, n,
                           layer_norm_gradient(pull, normal, mean_pull[row - first],
                                               mean_aligned[row - first], inverse));
            }
        }
    }
}

static void backward_task(const void *argument, int64_t part, int worker) {
    (void)worker;
    const backward_job *job = argument;
    const layer_norm_args *forward = &job->args->forward;
    float *sums = memset(job->parts + part * 2 * job->stride, 0, 2 * job->stride * sizeof(float));
    WITH_CONSTANT_DTYPE(forward->x.dtype, derive_rows, job->args,
                        span_of(part, job->rows_per_part, forward->rows), sums, sums + job->stride);
}

hst_status ISA(layer_norm_backward)(hst_device *device, const layer_norm_backward_args *a) {
    const int64_t rows = a->forward.rows, width = a->forward.width;
    backward_job job = {a, rows_per_part(rows, width), round_up(width, LANES), NULL};
    int64_t parts = ceil_div(rows, job.rows_per_part);
    block *scratch = device_take(device, parts * 2 * job.stride * sizeof(float));
    if (!scratch) return HST_OUT_OF_MEMORY;
    job.parts = scratch->data;
    hst_parallel_for(&device->threads, parts, backward_task, &job);
    ISA(sum_parts)(device, job.parts, parts, 2 * job.stride, width, a->weight);
    ISA(sum_parts)(device, job.parts + job.stride, parts, 2 * job.stride, width, a->bias);
    hst_pool_give(scratch);
    return HST_OK;
}
