/* A product's epilogue where cuBLASLt has none for it, and the way back through any epilogue.
 * A warp takes 128 columns, and several rows at a time so that their loads are in flight at once.
 */
#include "backend/cuda/kernels.cuh"

#include "backend/shared/epilogue.h"

constexpr int WARPS = BLOCK / WARP, ROWS_AT_ONCE = 4, BLOCK_ROWS = WARPS * ROWS_AT_ONCE;

static geometry tiles(int64_t rows, int64_t columns, int64_t most_blocks) {
    const int64_t across = ceil_div(columns, WARP * LANES), rounds = ceil_div(rows, BLOCK_ROWS);
    const int64_t rounds_each = ceil_div(rounds, max64(most_blocks / across, 1));
    return {{(unsigned)across, (unsigned)ceil_div(rounds, rounds_each)}, {WARP, WARPS}};
}

LANE_FN int64_t own_column() { return (blockIdx.x * (int64_t)WARP + threadIdx.x) * LANES; }

#define FOR_ROUNDS(first, rows)                                                                    \
    for (int64_t first = blockIdx.y * BLOCK_ROWS + threadIdx.y * ROWS_AT_ONCE; first < (rows);     \
         first += gridDim.y * BLOCK_ROWS)

template <hst_dtype narrow, hst_dtype wide>
static __global__ void finish_kernel(const gemm_args a, buffer sums) {
    await_inputs();
    const int64_t column = own_column(), n = lane_count<narrow>(a.n - column);
    if (column >= a.n) return;
    epilogue finish = a.finish;
    finish.bias = as<wide>(finish.bias);
    finish.residual = as<wide>(finish.residual);
    finish.preactivation = as<narrow>(finish.preactivation);
    const uint64_t key = stream_key(finish.dropout.stream);
    FOR_ROUNDS (first, a.m) {
        lane x[ROWS_AT_ONCE];
        UNROLL
        for (int i = 0; i < ROWS_AT_ONCE; i++)
            x[i] =
                lane_load(as<narrow>(sums), min64(first + i, a.m - 1) * a.c.row_stride + column, n);
        UNROLL
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            const int64_t index = (first + i) * a.c.row_stride + column;
            if (first + i < a.m)
                lane_store(as<wide>({a.c.data, a.c.dtype}), index, n,
                           epilogue_forward(&finish, key, x[i], index, column, n));
        }
    }
}

hst_status finish_product(hst_device *device, const gemm_args *a, buffer sums) {
    const epilogue &e = a->finish;
    bool are_whole = a->n % LANES == 0 && is_aligned({(void *)e.scaling.columns}) &&
                     (!e.residual.data || e.residual.dtype == a->c.dtype);
    for (buffer b : {sums, buffer{a->c.data, a->c.dtype}, e.bias, e.preactivation, e.residual})
        are_whole &= is_aligned(b, a->c.row_stride);
    return with_dtypes(are_whole, sums.dtype, a->c.dtype, [&](auto narrow, auto wide) {
        return launch(device, finish_kernel<narrow(), wide()>, tiles(a->m, a->n, 65535), *a, sums);
    });
}

/* `stages` fixes which parts of the epilogue there are, to keep tests out from between the loads.
 */
enum { ACTIVATES = 1, DROPS = 2 };

template <hst_dtype narrow, hst_dtype wide, int stages>
static __global__ void derive_kernel(const epilogue_backward_args a, float *parts, int64_t stride) {
    await_inputs();
    __shared__ lane warp_sums[WARPS][WARP];
    const int64_t column = own_column(), n = lane_count<narrow>(a.columns - column);
    epilogue finish = a.finish;
    finish.preactivation = as<narrow>(finish.preactivation);
    finish.activation = stages & ACTIVATES ? HST_GELU : HST_IDENTITY;
    if (!(stages & DROPS)) finish.dropout.probability = 0;
    const uint64_t key = stream_key(finish.dropout.stream);

    lane sum = lane_of(0);
    FOR_ROUNDS (first, column < a.columns ? a.rows : 0) {
        lane x[ROWS_AT_ONCE];
        UNROLL
        for (int i = 0; i < ROWS_AT_ONCE; i++)
            x[i] = lane_load(as<wide>(a.result_gradient),
                             min64(first + i, a.rows - 1) * a.columns + column, n);
        UNROLL
        for (int i = 0; i < ROWS_AT_ONCE; i++)
            x[i] = epilogue_derivative(&finish, key, x[i],
                                       min64(first + i, a.rows - 1) * a.columns + column, n);
        UNROLL
        for (int i = 0; i < ROWS_AT_ONCE; i++) {
            if (first + i >= a.rows) break;
            sum = sum + x[i];
            if (a.sum_gradient.data)
                lane_store(as<narrow>(a.sum_gradient), (first + i) * a.columns + column, n, x[i]);
        }
    }

    warp_sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= a.columns) return;
    for (int warp = 1; warp < WARPS; warp++) sum = sum + warp_sums[warp][threadIdx.x];
    store_floats(parts + blockIdx.y * stride + column, WHOLE, sum);
}

hst_status cuda_epilogue_backward(hst_device *device, const epilogue_backward_args *a) {
    const geometry g =
        tiles(a->rows, a->columns, 24L * gpu_of(device).properties.multiProcessorCount);
    const int64_t stride = round_up(a->columns, LANES);
    const scratch parts(device, g.blocks.y * stride * sizeof(float));
    HST_TRY(parts.status());
    bool are_whole = true;
    for (buffer b : {a->result_gradient, a->sum_gradient, a->finish.preactivation})
        are_whole &= is_aligned(b, a->columns);
    const int stages = (a->finish.activation == HST_GELU ? ACTIVATES : 0) |
                       (a->finish.dropout.probability > 0 ? DROPS : 0);
    HST_TRY(with_dtypes(
        are_whole, a->sum_gradient.dtype, a->result_gradient.dtype, [&](auto narrow, auto wide) {
            const auto kernels = {
                derive_kernel<narrow(), wide(), 0>, derive_kernel<narrow(), wide(), 1>,
                derive_kernel<narrow(), wide(), 2>, derive_kernel<narrow(), wide(), 3>};
            return launch(device, kernels.begin()[stages], g, *a, parts.data<float>(), stride);
        }));
    return sum_parts(device, parts.data<float>(), g.blocks.y, stride, a->columns, {a->bias});
}
