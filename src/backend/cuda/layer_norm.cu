/* A block is as wide as a row, with a lane to each thread, and takes a few rows at a time. Each
 * value is read once and stays in a register between the passes. */
#include "backend/cuda/kernels.cuh"

#include "math/layer_norm.h"

bool cuda_takes_layer_norm(int64_t width) { return width <= MOST_THREADS * LANES; }

static unsigned threads_for(int64_t width) { return round_up(ceil_div(width, LANES), WARP); }

constexpr int FORWARD_ROWS = 4, BACKWARD_ROWS = 2;

/* A thread past the row's end reads column 0, to take part in the sums with a weight of nothing. */
struct place {
    int64_t column, n;
    bool is_real;
};

template <hst_dtype dtype> LANE_FN place own_place(int64_t width) {
    const bool is_real = threadIdx.x * LANES < width;
    const int64_t column = is_real ? threadIdx.x * LANES : 0;
    return {column, lane_count<dtype>(width - column), is_real};
}

template <hst_dtype narrow, hst_dtype wide>
static __global__ void __launch_bounds__(MOST_THREADS) forward_kernel(const layer_norm_args a) {
    await_inputs();
    __shared__ float room[2][FORWARD_ROWS][WARP];
    const auto [column, n, is_real] = own_place<narrow>(a.width);
    const int64_t first = blockIdx.x * (int64_t)FORWARD_ROWS;
    lane x[FORWARD_ROWS];
    float means[FORWARD_ROWS], squares[FORWARD_ROWS];
    UNROLL
    for (int i = 0; i < FORWARD_ROWS; i++)
        x[i] = lane_load(as<wide>(a.x), min64(first + i, a.rows - 1) * a.width + column, n);
    const lane weight = load_floats(a.weight + column, n), bias = load_floats(a.bias + column, n);
    UNROLL
    for (int i = 0; i < FORWARD_ROWS; i++) means[i] = is_real ? lane_sum(x[i]) : 0;
    across_block(means, room[0]);
    const float share = 1 / (float)a.width;
    UNROLL
    for (int i = 0; i < FORWARD_ROWS; i++) {
        means[i] *= share;
        const lane offset = first_lanes(x[i] - means[i], n, 0);
        squares[i] = is_real ? lane_sum(offset * offset) : 0;
    }
    across_block(squares, room[1]);
    UNROLL
    for (int i = 0; i < FORWARD_ROWS; i++) {
        if (first + i >= a.rows || !is_real) break;
        const float inverse = inverse_deviation(squares[i] * share, a.epsilon);
        lane_store(as<narrow>(a.y), (first + i) * a.width + column, n,
                   lane_fma(normalized(x[i], means[i], inverse), weight, bias));
        if (threadIdx.x == 0) ((float2 *)a.statistics)[first + i] = {means[i], inverse};
    }
}

static bool all_aligned(int64_t width, std::initializer_list<buffer> buffers) {
    bool aligned = true;
    for (buffer b : buffers) aligned &= is_aligned(b, width);
    return aligned;
}

hst_status cuda_layer_norm(hst_device *device, const layer_norm_args *a) {
    const bool are_whole =
        all_aligned(a->width, {a->x, a->y, {(void *)a->weight}, {(void *)a->bias}});
    const geometry g = {(unsigned)ceil_div(a->rows, FORWARD_ROWS), threads_for(a->width)};
    return with_dtypes(are_whole, a->y.dtype, a->x.dtype, [&](auto narrow, auto wide) {
        return launch(device, forward_kernel<narrow(), wide()>, g, *a);
    });
}

template <hst_dtype narrow, hst_dtype wide>
static __global__ void __launch_bounds__(MOST_THREADS)
    backward_kernel(const layer_norm_backward_args a, float *parts, int64_t stride) {
    await_inputs();
    __shared__ float room[2][2 * BACKWARD_ROWS][WARP];
    const int64_t rows = a.forward.rows, width = a.forward.width;
    const auto [column, n, is_real] = own_place<narrow>(width);
    const lane weight = is_real ? load_floats(a.forward.weight + column, n) : lane_of(0);
    const buffer x_gradient = as<wide>(a.x.to);
    const float share = 1 / (float)width;
    lane weight_sum = lane_of(0), bias_sum = lane_of(0);
    int turn = 0;
    for (int64_t first = blockIdx.x * BACKWARD_ROWS; first < rows;
         first += gridDim.x * BACKWARD_ROWS, turn ^= 1) {
        lane normal[BACKWARD_ROWS], pull[BACKWARD_ROWS], earlier[BACKWARD_ROWS];
        float2 statistics[BACKWARD_ROWS];
        float sums[2 * BACKWARD_ROWS];
        UNROLL
        for (int i = 0; i < BACKWARD_ROWS; i++) {
            const int64_t row = min64(first + i, rows - 1), index = row * width + column;
            earlier[i] = a.x.accumulate ? lane_load(x_gradient, index, n) : lane_of(0);
            statistics[i] = ((const float2 *)a.forward.statistics)[row];
            normal[i] = lane_load(as<wide>(a.forward.x), index, n);
            pull[i] = lane_load(as<narrow>(a.y_gradient), index, n);
        }
        UNROLL
        for (int i = 0; i < BACKWARD_ROWS; i++) {
            normal[i] = normalized(normal[i], statistics[i].x, statistics[i].y);
            if (first + i < rows) {
                weight_sum = lane_fma(pull[i], normal[i], weight_sum);
                bias_sum = bias_sum + pull[i];
            }
            pull[i] = pull[i] * weight;
            sums[2 * i] = lane_sum(pull[i]);
            sums[2 * i + 1] = lane_sum(pull[i] * normal[i]);
        }
        across_block(sums, room[turn]);
        UNROLL
        for (int i = 0; i < BACKWARD_ROWS; i++) {
            if (first + i >= rows || !is_real || !x_gradient.data) break;
            const lane gradient = layer_norm_gradient(pull[i], normal[i], sums[2 * i] * share,
                                                      sums[2 * i + 1] * share, statistics[i].y);
            lane_store(x_gradient, (first + i) * width + column, n, gradient + earlier[i]);
        }
    }
    if (!is_real) return;
    store_floats(parts + 2 * blockIdx.x * stride + column, WHOLE, weight_sum);
    store_floats(parts + (2 * blockIdx.x + 1) * stride + column, WHOLE, bias_sum);
}

hst_status cuda_layer_norm_backward(hst_device *device, const layer_norm_backward_args *a) {
    const layer_norm_args &f = a->forward;
    /* As many blocks as can run at once, so that there are few parts to add up. */
    const unsigned threads = threads_for(f.width);
    const int64_t resident =
        gpu_of(device).properties.multiProcessorCount * min64(MOST_THREADS / threads, 8);
    const int64_t blocks = min64(ceil_div(f.rows, 2 * BACKWARD_ROWS), resident),
                  stride = round_up(f.width, LANES);
    const scratch parts(device, blocks * 2 * stride * sizeof(float));
    HST_TRY(parts.status());
    const bool are_whole = all_aligned(f.width, {f.x, a->y_gradient, a->x.to, {(void *)f.weight}});
    HST_TRY(with_dtypes(are_whole, a->y_gradient.dtype, f.x.dtype, [&](auto narrow, auto wide) {
        return launch(device, backward_kernel<narrow(), wide()>, {(unsigned)blocks, threads}, *a,
                      parts.data<float>(), stride);
    }));
    return sum_parts(device, parts.data<float>(), blocks, stride, f.width, {a->weight, a->bias});
}
