#include "backend/cuda/kernels.cuh"

#include "backend/shared/reduce.h"

#include <algorithm>

/* A piece goes to a thread, or to a warp where it runs along a row. */
template <int team> static __global__ void reduce_kernel(const reduce_args a, int64_t pieces) {
    await_inputs();
    FOR_ITEMS (item, pieces * team) {
        const reduce_piece piece = reduce_piece_at(&a, item / team);
        lane result = reduce_share(&a, piece, item % team, team);
        if (team == WARP) {
            const auto combine = [&](float x, float y) {
                return reduce_step(a.op, lane_of(x), lane_of(y))[0];
            };
            result = lane_of(across_warp(result[0], combine));
        }
        if (item % team == 0) lane_store(a.out, piece.out, piece.columns, result);
    }
}

hst_status cuda_reduce(hst_device *device, const reduce_args *a) {
    const int64_t pieces = reduce_pieces(a);
    if (a->inner == 1)
        return launch(device, reduce_kernel<WARP>, spread(pieces * WARP), *a, pieces);
    return launch(device, reduce_kernel<1>, spread(pieces), *a, pieces);
}

struct two_sinks {
    gradient_sink sinks[2];
};

/* A block takes two lanes of columns, one 32-byte sector, so that even a narrow matrix makes many.
 */
static __global__ void sum_parts_kernel(const float *parts, int64_t count, int64_t stride,
                                        int64_t width, const __grid_constant__ two_sinks to) {
    await_inputs();
    __shared__ float room[2 * LANES][WARP];
    const int64_t first = blockIdx.x * 2L * LANES;
    float sums[2 * LANES] = {};
    for (int64_t part = threadIdx.x; part < count; part += BLOCK) {
        const float *row = parts + (part * gridDim.y + blockIdx.y) * stride + first;
        const lane low = load_floats(row, WHOLE),
                   high = first + LANES < stride ? load_floats(row + LANES, WHOLE) : lane_of(0);
        UNROLL
        for (int i = 0; i < LANES; i++) sums[i] += low[i], sums[LANES + i] += high[i];
    }
    across_block(sums, room);
    const gradient_sink sink = to.sinks[blockIdx.y];
    UNROLL
    for (int i = 0; i < 2 * LANES; i++)
        if (threadIdx.x == i && first + i < width && sink.to.data)
            sink_store(sink, first + i, 1, lane_of(sums[i]));
}

hst_status sum_parts(hst_device *device, const float *parts, int64_t count, int64_t stride,
                     int64_t width, std::initializer_list<gradient_sink> sinks) {
    two_sinks to = {};
    std::copy(sinks.begin(), sinks.end(), to.sinks);
    if (!to.sinks[0].to.data && !to.sinks[1].to.data) return HST_OK;
    const geometry g = {{(unsigned)ceil_div(width, 2 * LANES), (unsigned)sinks.size()}, BLOCK};
    if (to.sinks[0].to.data != to.sinks[1].to.data)
        return launch(device, sum_parts_kernel, g, parts, count, stride, width, to);
    /* One tensor is both: take them in turn. */
    HST_TRY(launch(device, sum_parts_kernel, g, parts, count, stride, width,
                   two_sinks{{to.sinks[0], {}}}));
    return launch(device, sum_parts_kernel, g, parts, count, stride, width,
                  two_sinks{{{}, to.sinks[1]}});
}
