/* Casts, their statistics, and folds. */
#include "backend/cuda/kernels.cuh"

#include "backend/shared/cast.h"
#include "backend/shared/fold.h"

/* The common case: contiguous, aligned, to nearest, and between the formats that fp32 holds. */
template <hst_dtype from, hst_dtype to>
static __global__ void plain_kernel(void *target, const void *source, int64_t count) {
    await_inputs();
    constexpr int AT_ONCE = 4;
    const cast_rule rule = {from, to};
    const int64_t first = ((int64_t)blockIdx.x * BLOCK * AT_ONCE + threadIdx.x) * LANES;
    lane x[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; i++)
        x[i] = load_weights(buffer_of(source, from),
                            min64(first + i * BLOCK * LANES, count - LANES), WHOLE);
    UNROLL
    for (int i = 0; i < AT_ONCE; i++)
        if (first + i * BLOCK * LANES < count)
            store_rounded(&rule, element_at(target, to, first + i * BLOCK * LANES), WHOLE, x[i],
                          ulane_of(0));
}

template <int pair = 0> static hst_status cast_plainly(hst_device *device, const cast_args *a) {
    constexpr int FORMATS = HST_E5M2 + 1;
    constexpr hst_dtype from = hst_dtype(pair / FORMATS), to = hst_dtype(pair % FORMATS);
    if constexpr (pair + 1 < FORMATS * FORMATS)
        if (a->from.dtype != from || a->to.dtype != to) return cast_plainly<pair + 1>(device, a);
    return launch(device, plain_kernel<from, to>, spread(ceil_div(a->columns, 4 * LANES)),
                  a->to.data, (const void *)a->from.data, a->columns);
}

LANE_FN void add_tally(cast_summary *summary, cast_tally *tally, float misfits) {
    const auto larger = [](float x, float y) { return fmaxf(x, y); };
    const bool leads = threadIdx.x % WARP == 0;
    const double all_misfits = across_warp((double)misfits);
    if (leads) atomicAdd(&summary->misfits, all_misfits);
    UNROLL
    for (int i = 0; i < CAST_SUMS; i++) {
        const double sum = across_warp((double)lane_sum(tally->sums[i]));
        if (leads) atomicAdd(&summary->sums[i], sum);
    }
    UNROLL
    for (int i = 0; i < CAST_MAXIMA; i++) {
        /* Doubles that are not negative are in the order of their bits. */
        const double largest = across_warp(lane_largest(tally->largest[i]), larger);
        if (leads) atomicMax((long long *)&summary->largest[i], __double_as_longlong(largest));
    }
}

template <bool summarizes>
static __global__ void cast_kernel(const __grid_constant__ cast_args a, bool aligned) {
    await_inputs();
    __shared__ cast_summary summary;
    for (int i = threadIdx.x; summarizes && i < sizeof summary / 8; i += BLOCK)
        ((int64_t *)&summary)[i] = 0;
    __syncthreads();

    cast_tally tally = {};
    float misfits = 0;
    const int64_t lanes_per_row = ceil_div(a.columns, LANES);
    FOR_ITEMS (item, a.rows * lanes_per_row) {
        const int64_t row = a.rows > 1 ? item / lanes_per_row : 0,
                      column = (item - row * lanes_per_row) * LANES;
        const int64_t left = min64(a.columns - column, LANES);
        const cast_rule rule = cast_rule_for(&a, row);
        /* Strided elements go one at a time. */
        const int64_t step = a.from.column_stride == 1 && a.to.column_stride == 1 ? LANES : 1;
        for (int64_t at = column; at < column + left; at += step) {
            const cast_effect effect =
                cast_lane(&rule, a.to.data ? matrix_at(a.to, row, at).data : nullptr,
                          matrix_at(a.from, row, at).data, lane_count(aligned, min64(step, left)),
                          row * a.columns + at);
            if (!summarizes) continue;
            tally_lane(&tally, effect);
            misfits += lane_sum(effect.clamped);
            const ulane bins = exponent_bins(effect);
            UNROLL
            for (int i = 0; i < LANES; i++)
                if (a.histogram) atomicAdd((unsigned long long *)&summary.exponents[bins[i]], 1ULL);
        }
    }
    if (!summarizes) return;
    add_tally(&summary, &tally, misfits);
    __syncthreads();
    for (int i = threadIdx.x; i < sizeof summary / 8; i += BLOCK)
        ((int64_t *)&a.summaries[blockIdx.x])[i] = ((int64_t *)&summary)[i];
}

static bool rows_are_aligned(const matrix &x, int64_t rows) {
    return is_aligned({x.data, x.dtype}, rows > 1 ? x.row_stride : 0);
}

hst_status cuda_cast(hst_device *device, const cast_args *a) {
    const bool aligned = rows_are_aligned(a->from, a->rows) && rows_are_aligned(a->to, a->rows);
    if (a->summaries)
        return launch(device, cast_kernel<true>, {(unsigned)a->parts, BLOCK}, *a, aligned);
    const bool is_flat = a->rows == 1 && a->columns % LANES == 0 && a->from.column_stride == 1 &&
                         a->to.column_stride == 1;
    const bool is_plain =
        a->rounding == HST_NEAREST_EVEN && !a->saturates && !a->scaling && a->format == a->to.dtype;
    if (aligned && is_flat && is_plain && fits_fp32(a->from.dtype) && fits_fp32(a->format))
        return cast_plainly(device, a);
    return launch(device, cast_kernel<false>, spread(a->rows * ceil_div(a->columns, LANES)), *a,
                  aligned);
}

/* A block to each piece. */
template <hst_dtype dtype, fold_op op> static __global__ void fold_kernel(const fold_args a) {
    await_inputs();
    __shared__ float room[1][WARP];
    const int64_t per_row = ceil_div(a.columns, FOLD_PIECE), row = blockIdx.x / per_row,
                  first = blockIdx.x % per_row * FOLD_PIECE;
    const buffer x = as<dtype>(matrix_at(a.x, row, first)),
                 y = as<dtype>(matrix_at(a.y, row, first));
    const int count = (int)min64(a.columns - first, FOLD_PIECE);
    lane sum = lane_of(0);
#pragma unroll 4
    for (int i = threadIdx.x * LANES; i < count; i += BLOCK * LANES)
        sum = fold_lane(op, sum, x, y, a.factor, i, lane_count<dtype>(count - i));
    float result[1] = {fold_across(op, sum)};
    across_block(result, room,
                 [](float p, float q) { return fold_combine(op, lane_of(p), lane_of(q))[0]; });
    if (threadIdx.x == 0) a.results[blockIdx.x] = result[0];
}

hst_status cuda_fold(hst_device *device, const fold_args *a) {
    const int64_t pieces = a->rows * ceil_div(a->columns, FOLD_PIECE);
    if (pieces > INT32_MAX)
        return hst_fail(HST_UNSUPPORTED, "an array on a GPU has at most 2^31 rows");
    const bool are_whole = a->columns % LANES == 0 && a->x.dtype == a->y.dtype &&
                           rows_are_aligned(a->x, a->rows) && rows_are_aligned(a->y, a->rows);
    return with_dtypes(are_whole, a->x.dtype, a->x.dtype, [&](auto dtype, auto) {
        const auto kernels = {fold_kernel<dtype(), FOLD_DOT>, fold_kernel<dtype(), FOLD_SQUARES>,
                              fold_kernel<dtype(), FOLD_SUM>, fold_kernel<dtype(), FOLD_LARGEST>};
        return launch(device, kernels.begin()[a->op], {(unsigned)pieces, BLOCK}, *a);
    });
}
