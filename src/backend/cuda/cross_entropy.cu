/* A block takes a row. It reads the row three times, so a row that fits is first copied to shared
 * memory, and the device's memory is then read once and written once. */
#include "backend/cuda/kernels.cuh"

#include "math/elementary.h"

#include <cuda_pipeline.h>

/* Calls f(column, n) for this thread's lanes, with n a constant for all but the row's last. */
template <typename F> LANE_FN void for_own_lanes(int classes, F f) {
    int column = threadIdx.x * LANES;
#pragma unroll 4
    for (; column + LANES <= classes; column += blockDim.x * LANES) f(column, WHOLE);
    if (column < classes) f(column, (int64_t)(classes - column));
}

template <hst_dtype dtype, bool is_staged>
static __global__ void __launch_bounds__(MOST_THREADS, 2)
    score_kernel(const cross_entropy_args a, bad_index *fault) {
    await_inputs();
    extern __shared__ uint4 staged[];
    __shared__ float room[2][1][WARP];
    const buffer row = buffer_from(as<dtype>(a.logits), blockIdx.x * a.row_stride);
    const buffer logits = {is_staged ? staged : row.data, dtype};
    const int classes = (int)a.classes;
    if (is_staged) {
        for (int i = threadIdx.x; i * sizeof(uint4) < classes * element_bytes(dtype);
             i += blockDim.x)
            __pipeline_memcpy_async(&staged[i], (const uint4 *)row.data + i, sizeof(uint4));
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncthreads();
    }
    const int label = a.labels[blockIdx.x];
    const bool is_valid = check_index(fault, label, classes);
    const float chosen = is_valid ? scalar_load(logits, label) : NAN;

    float peak[1] = {-INFINITY}, sum[1] = {0};
    for_own_lanes(classes, [&](int i, int64_t n) {
        peak[0] = fmaxf(peak[0], lane_largest(first_lanes(lane_load(logits, i, n), n, -INFINITY)));
    });
    across_block(peak, room[0], [](float x, float y) { return fmaxf(x, y); });
    for_own_lanes(classes, [&](int i, int64_t n) {
        sum[0] += lane_sum(first_lanes(exp_below(lane_load(logits, i, n), peak[0]), n, 0));
    });
    across_block(sum, room[1]);
    if (threadIdx.x == 0) a.losses[blockIdx.x] = logf(sum[0]) + (peak[0] - chosen);
    if (a.factor == 0) return;

    const float share = is_valid ? a.factor / sum[0] : NAN;
    for_own_lanes(classes, [&](int i, int64_t n) {
        lane_store(row, i, n, exp_below(lane_load(logits, i, n), peak[0]) * share);
    });
    /* By the thread that wrote that lane, so that this write is the later one. */
    if (is_valid && label / LANES % blockDim.x == threadIdx.x)
        lane_store(row, label, 1, exp_below(lane_of(chosen), peak[0]) * share - a.factor);
}

template <hst_dtype dtype>
static hst_status score(hst_device *device, const cross_entropy_args *a) {
    const gpu &card = gpu_of(device);
    const size_t bytes = a->row_stride * element_bytes(dtype),
                 most = card.properties.sharedMemPerBlockOptin - 1024;
    geometry g = {(unsigned)a->rows,
                  (unsigned)min64(round_up(ceil_div(a->classes, 16 * LANES), WARP), 2 * BLOCK)};
    if (bytes > most) return launch(device, score_kernel<dtype, false>, g, *a, &card.shared->fault);
    g.shared_bytes = bytes;
    CUDA_TRY(cudaFuncSetAttribute(score_kernel<dtype, true>,
                                  cudaFuncAttributeMaxDynamicSharedMemorySize, (int)most));
    return launch(device, score_kernel<dtype, true>, g, *a, &card.shared->fault);
}

hst_status cuda_cross_entropy(hst_device *device, const cross_entropy_args *a) {
    if (a->classes > 1 << 30) return hst_fail(HST_UNSUPPORTED, "cross_entropy: over 2^30 classes");
    return (a->logits.dtype == HST_BF16   ? score<HST_BF16>
            : a->logits.dtype == HST_FP16 ? score<HST_FP16>
                                          : score<HST_FP32>)(device, a);
}
