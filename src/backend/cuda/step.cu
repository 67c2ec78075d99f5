/* The optimizer's step: four launches, however many parameters there are. */
#include "backend/cuda/kernels.cuh"

#include "backend/shared/step.h"

/* In fp64, whose range holds any fp32 value's square. */
template <hst_dtype dtype> LANE_FN double own_squares(buffer x, int64_t count) {
    double sum = 0;
#pragma unroll 8
    for (int64_t i = threadIdx.x % WARP * LANES; i < count; i += WARP * LANES) {
        const lane values = lane_load(as<dtype>(x), i, lane_count<dtype>(count - i));
        UNROLL
        for (double value : values.values) sum = fma(value, value, sum);
    }
    return sum;
}

/* A warp to each chunk. */
static __global__ void scan_kernel(const step_args a) {
    await_inputs();
    FOR_ITEMS (item, a.chunk_count * WARP) {
        const int64_t chunk = item / WARP;
        const step_parameter &p = a.parameters[a.chunk_owners[chunk]];
        const int64_t first = (chunk - p.first_chunk) * STEP_CHUNK,
                      count = min64(p.count - first, STEP_CHUNK);
        const buffer x = buffer_from(p.gradient, first);
        double sum = 0;
        if (p.gradient.data && count == STEP_CHUNK && is_aligned(x))
            sum = x.dtype == HST_FP32   ? own_squares<HST_FP32>(x, STEP_CHUNK)
                  : x.dtype == HST_BF16 ? own_squares<HST_BF16>(x, STEP_CHUNK)
                                        : own_squares<HST_FP16>(x, STEP_CHUNK);
        else if (p.gradient.data)
            sum = own_squares<ANY_DTYPE>(x, count);
        sum = across_warp(sum);
        if (item % WARP == 0) a.chunk_squares[chunk] = sum;
    }
}

LANE_FN double block_total(const double *values, int64_t count) {
    __shared__ double room[1][WARP];
    double sum[1] = {0};
#pragma unroll 8
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) sum[0] += values[i];
    across_block(sum, room);
    return sum[0];
}

/* A block to each parameter. */
static __global__ void total_kernel(const step_args a) {
    await_inputs();
    const step_parameter &p = a.parameters[blockIdx.x];
    const double sum = block_total(a.chunk_squares + p.first_chunk, ceil_div(p.count, STEP_CHUNK));
    if (threadIdx.x == 0) a.squares[blockIdx.x] = sum;
}

hst_status cuda_step_scan(hst_device *device, const step_args *a) {
    HST_TRY(launch(device, scan_kernel, spread(a->chunk_count * WARP), *a));
    return launch(device, total_kernel, {(unsigned)a->parameter_count, BLOCK}, *a);
}

static __global__ void __launch_bounds__(2 * BLOCK)
    decide_kernel(const __grid_constant__ step_args a) {
    await_inputs();
    const double squares = block_total(a.squares, a.parameter_count);
    if (threadIdx.x == 0) decide_step(a.state, squares, &a.policy, &a.options);
    __syncthreads();
    for (int64_t i = threadIdx.x; i < a.parameter_count; i += blockDim.x) advance_parameter(&a, i);
}

hst_status cuda_step_decide(hst_device *device, const step_args *a) {
    return launch(device, decide_kernel, {1, 2 * BLOCK}, *a);
}

/* A block to each chunk. */
static __global__ void apply_kernel(const step_args a) {
    await_inputs();
    const step_parameter p = a.parameters[a.chunk_owners[blockIdx.x]];
    if (a.state->report.outcome != HST_STEP_APPLIED || !p.gradient.data) return;
    const adamw_factors factors = p.progress->factors;
    const float gradient_factor = a.state->gradient_factor;
    const bool aligned = is_aligned({p.master}) && is_aligned(p.gradient) && is_aligned(p.working);
    const int64_t first = (blockIdx.x - p.first_chunk) * STEP_CHUNK,
                  end = min64(first + STEP_CHUNK, p.count);
    for (int64_t i = first + threadIdx.x * LANES; i < end; i += BLOCK * LANES) {
        if (aligned && end - i >= LANES)
            update_lanes(&p, &factors, gradient_factor, i, WHOLE);
        else
            update_lanes(&p, &factors, gradient_factor, i, min64(end - i, LANES));
    }
}

hst_status cuda_step_apply(hst_device *device, const step_args *a) {
    return launch(device, apply_kernel, {(unsigned)a->chunk_count, BLOCK}, *a);
}
