/* The optimizer's step: four launches, however many parameters there are. */
#include "backend/cuda/kernels.cuh"

#include "backend/shared/step.h"

/* In fp64, whose range holds any fp32 value's square. */
template <hst_dtype dtype> LANE_FN double own_squares(buffer x, int64_t count, float limit = 0) {
    double sum = 0;
#pragma unroll 8
    for (int64_t i = threadIdx.x % WARP * LANES; i < count; i += WARP * LANES) {
        lane values = lane_load(as<dtype>(x), i, lane_count<dtype>(count - i));
        if (limit > 0) values = clip_finite(values, limit);
        UNROLL
        for (double value : values.values) sum = fma(value, value, sum);
    }
    return sum;
}

/* A warp to each chunk. */
static __global__ void scan_kernel(const __grid_constant__ step_args a) {
    await_inputs();
    FOR_ITEMS (item, a.chunk_count * WARP) {
        const int64_t chunk = item / WARP;
        const step_parameter &p = a.parameters[a.chunk_owners[chunk]];
        const int64_t first = (chunk - p.first_chunk) * STEP_CHUNK,
                      count = min64(p.count - first, STEP_CHUNK);
        const buffer x = buffer_from(p.gradient, first);
        double sum = 0;
        if (p.gradient.data && count == STEP_CHUNK && is_aligned(x) && a.rules.max_grad_value == 0)
            sum = x.dtype == HST_FP32   ? own_squares<HST_FP32>(x, STEP_CHUNK)
                  : x.dtype == HST_BF16 ? own_squares<HST_BF16>(x, STEP_CHUNK)
                                        : own_squares<HST_FP16>(x, STEP_CHUNK);
        else if (p.gradient.data)
            sum = own_squares<ANY_DTYPE>(x, count, stored_value_limit(&a));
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
    if (threadIdx.x == 0) decide_step(a.state, a.scaler, &a.rules, squares);
    __syncthreads();
    for (int64_t i = threadIdx.x; i < a.parameter_count; i += blockDim.x) advance_parameter(&a, i);
}

hst_status cuda_step_decide(hst_device *device, const step_args *a) {
    return launch(device, decide_kernel, {1, 2 * BLOCK}, *a);
}

static_assert(MOMENT_BLOCK == WARP * LANES, "a warp takes one block of moments");

LANE_FN uint32_t largest_in_warp(ulane codes) {
    return __reduce_max_sync(~0U, max(max(codes[0], codes[1]), max(codes[2], codes[3])));
}

/* Threads past the end still come, with nothing left, since their warp needs them. */
LANE_FN void update_own_lane(const update_job &job, int64_t i, int64_t n, int64_t sample) {
    ulane noise = update_noise(&job, i);
    const update_result r = update_lanes(&job, i, n, &noise);
    if (n > 0 && (uint64_t)(i - sample) < SAMPLE_ELEMENTS) {
        int64_t counts[HEALTH_COUNTS];
        count_health(&job, &r, n, counts);
        for (int j = 0; j < HEALTH_COUNTS; j++)
            if (counts[j])
                atomicAdd((unsigned long long *)&job.p.progress->health[j],
                          (unsigned long long)counts[j]);
    }
    if (job.moments != HST_MOMENTS_8BIT) return;
    const uint32_t bases =
        bases_under(largest_in_warp(r.codes[MEAN]), largest_in_warp(r.codes[SQUARE]));
    store_byte_moments(&job.p, i, n, r.mean, r.codes, bases);
    __syncwarp(); /* all have read the old bases */
    if (threadIdx.x % WARP == 0) job.p.bases[i / MOMENT_BLOCK] = bases;
}

/* The usual case has its storage and dtypes as constants, so that all its loads are in flight at
 * once. */
template <hst_weight_storage storage, hst_dtype narrow, hst_dtype gradient>
LANE_FN bool update_usual_chunk(update_job job, int64_t first, int64_t sample) {
    if (job.p.storage != storage || job.p.gradient.dtype != gradient ||
        (narrow != ANY_DTYPE && job.p.narrow.dtype != narrow))
        return false;
    job.p.storage = storage, job.p.gradient = as<gradient>(job.p.gradient),
    job.p.narrow = as<narrow>(job.p.narrow);
    __builtin_assume(job.p.moments[MEAN] && job.p.moments[SQUARE]);
#pragma unroll 1
    for (int64_t i = first + threadIdx.x * LANES; i < first + STEP_CHUNK; i += BLOCK * LANES)
        update_own_lane(job, i, WHOLE, sample);
    return true;
}

/* A block to each chunk. */
template <hst_moment_storage moments>
static __global__ void __launch_bounds__(BLOCK, 4)
    apply_kernel(const __grid_constant__ step_args a) {
    await_inputs();
    update_job job = update_job_for(&a, &a.parameters[a.chunk_owners[blockIdx.x]]);
    const step_parameter &p = job.p;
    job.moments = moments;
    if (a.state->report.outcome != HST_STEP_APPLIED || !p.gradient.data) return;
    const int64_t first = (blockIdx.x - p.first_chunk) * STEP_CHUNK,
                  end = min64(first + STEP_CHUNK, p.count);
    const int64_t sample = sample_start(&job, first, end - first);
    if (end - first == STEP_CHUNK && !job.is_sgd && is_aligned({p.exact}) &&
        is_aligned(p.gradient) && is_aligned(p.narrow) &&
        (update_usual_chunk<HST_WEIGHTS_FP32, ANY_DTYPE, HST_FP32>(job, first, sample) ||
         update_usual_chunk<HST_WEIGHTS_MASTER, HST_BF16, HST_BF16>(job, first, sample) ||
         update_usual_chunk<HST_WEIGHTS_MASTER, HST_FP16, HST_FP16>(job, first, sample) ||
         update_usual_chunk<HST_WEIGHTS_SPLIT, HST_BF16, HST_BF16>(job, first, sample) ||
         update_usual_chunk<HST_WEIGHTS_STOCHASTIC, HST_BF16, HST_BF16>(job, first, sample)))
        return;
    for (int64_t i = first + threadIdx.x * LANES; i < round_up(end, MOMENT_BLOCK);
         i += BLOCK * LANES)
        update_own_lane(job, i, min64(end - i, LANES), sample);
}

hst_status cuda_step_apply(hst_device *device, const step_args *a) {
    const auto kernels = {apply_kernel<HST_MOMENTS_FP32>, apply_kernel<HST_MOMENTS_BF16>,
                          apply_kernel<HST_MOMENTS_8BIT>};
    return launch(device, kernels.begin()[a->moments], {(unsigned)a->chunk_count, BLOCK}, *a);
}

static __global__ void master_kernel(const __grid_constant__ master_args a) {
    await_inputs();
    FOR_ITEMS (item, ceil_div(a.parameter.count, LANES))
        move_master(&a, item * LANES, min64(a.parameter.count - item * LANES, LANES));
}

hst_status cuda_master(hst_device *device, const master_args *a) {
    return launch(device, master_kernel, spread(ceil_div(a->parameter.count, LANES)), *a);
}
