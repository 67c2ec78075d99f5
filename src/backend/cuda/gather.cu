#include "backend/cuda/kernels.cuh"

static __global__ void gather_kernel(const gather_args a, int64_t lanes_per_row, bool aligned,
                                     bad_index *fault) {
    await_inputs();
    FOR_ITEMS (item, a.count * lanes_per_row) {
        const int64_t row = item / lanes_per_row, column = (item - row * lanes_per_row) * LANES;
        const int64_t n = lane_count(aligned, a.width - column);
        const int32_t index = a.indices[row];
        lane_store(a.rows, row * a.width + column, n,
                   check_index(fault, index, a.limit)
                       ? lane_load(a.table, table_offset(&a, row) + column, n)
                       : lane_of(NAN));
    }
}

static bool are_aligned(const gather_args *a) {
    return is_aligned(a->table, a->width) && is_aligned(a->rows);
}

hst_status cuda_gather(hst_device *device, const gather_args *a) {
    const int64_t lanes_per_row = ceil_div(a->width, LANES);
    return launch(device, gather_kernel, spread(a->count * lanes_per_row), *a, lanes_per_row,
                  are_aligned(a), &gpu_of(device).shared->fault);
}

/* The forward pass has reported a bad index. Here it spoils the gradient, so that no step is taken.
 */
LANE_FN bool check_or_spoil(const gather_args &a, int32_t index) {
    if (index >= 0 && index < a.limit) return true;
    if (a.limit > 0) atomicAdd((float *)a.table.data, NAN);
    return false;
}

static __global__ void scatter_kernel(const gather_args a, int64_t lanes_per_row, bool aligned) {
    await_inputs();
    FOR_ITEMS (item, a.count * lanes_per_row) {
        const int64_t row = item / lanes_per_row, column = (item - row * lanes_per_row) * LANES;
        const int64_t n = lane_count(aligned, a.width - column);
        if (!check_or_spoil(a, a.indices[row])) continue;
        const lane x = lane_load(a.rows, row * a.width + column, n);
        float *to = (float *)a.table.data + table_offset(&a, row) + column;
#if __CUDA_ARCH__ >= 900
        if (n == WHOLE) {
            atomicAdd((float4 *)to, float4{x[0], x[1], x[2], x[3]});
            continue;
        }
#endif
        UNROLL
        for (int i = 0; i < LANES; i++)
            if (i < n) atomicAdd(to + i, x[i]);
    }
}

/* Atomic sums come in any order. Here each warp owns some of the table's rows, goes through all the
 * indices, and adds its own in order. */
static __global__ void ordered_scatter_kernel(const gather_args a, bool aligned) {
    await_inputs();
    const int64_t column = (blockIdx.x * (int64_t)WARP + threadIdx.x) * LANES;
    const int64_t n = lane_count(aligned, a.width - column);
    for (int64_t first = 0; first < a.count; first += WARP) {
        const int64_t own = first + threadIdx.x;
        const int32_t index = own < a.count ? a.indices[own] : 0;
        /* The spoiling is done by the thread that owns that element, so that no sum overwrites it.
         */
        const bool is_valid = index >= 0 && index < a.limit;
        if (__any_sync(~0U, !is_valid) && column == 0 && blockIdx.y == 0) check_or_spoil(a, -1);
        const bool is_ours =
            own < a.count && is_valid && (uint64_t)(own * a.step + index) % gridDim.y == blockIdx.y;
        for (unsigned ours = __ballot_sync(~0U, is_ours); ours && column < a.width;
             ours &= ours - 1) {
            const int64_t row = first + __ffs((int)ours) - 1;
            sink_store({a.table, true}, table_offset(&a, row) + column, n,
                       lane_load(a.rows, row * a.width + column, n));
        }
    }
}

hst_status cuda_scatter(hst_device *device, const gather_args *a) {
    const unsigned owners = 512;
    const int64_t lanes_per_row = ceil_div(a->width, LANES);
    if (device->is_deterministic)
        return launch(device, ordered_scatter_kernel,
                      {{(unsigned)ceil_div(lanes_per_row, WARP), owners}, WARP}, *a,
                      are_aligned(a));
    return launch(device, scatter_kernel, spread(a->count * lanes_per_row), *a, lanes_per_row,
                  are_aligned(a));
}
