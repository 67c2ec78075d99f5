/* Casts on arrays, with and without scales, and their statistics. */
#include "numeric/arrays.h"

#include <inttypes.h>
#include <string.h>

static double mean_of_both(double mean, int64_t count, double other_mean, int64_t other_count) {
    if (other_count == 0) return mean;
    return (mean * (double)count + other_mean * (double)other_count) /
           (double)(count + other_count);
}

void hst_cast_stats_add(hst_cast_stats *total, const hst_cast_stats *more) {
    total->mean_error =
        mean_of_both(total->mean_error, total->measured, more->mean_error, more->measured);
    total->mean_relative_error = mean_of_both(total->mean_relative_error, total->measured,
                                              more->mean_relative_error, more->measured);
    total->largest_error = fmax(total->largest_error, more->largest_error);
    total->largest_relative_error =
        fmax(total->largest_relative_error, more->largest_relative_error);
    total->conversions += more->conversions;
    total->bytes_saved += more->bytes_saved;
    total->overflows += more->overflows;
    total->flushed += more->flushed;
    total->nans += more->nans;
    total->measured += more->measured;
    for (int i = 0; i < CAST_BINS; i++) total->exponents[i] += more->exponents[i];
}

/* Into the first. */
static void add_up(cast_summary *parts, int64_t count) {
    for (const cast_summary *part = parts + 1; part < parts + count; part++) {
        parts->misfits += part->misfits;
        for (int i = 0; i < CAST_SUMS; i++) parts->sums[i] += part->sums[i];
        for (int i = 0; i < CAST_MAXIMA; i++)
            parts->largest[i] = fmax(parts->largest[i], part->largest[i]);
        for (int i = 0; i < CAST_BINS; i++) parts->exponents[i] += part->exponents[i];
    }
}

static hst_status report(const cast_args *a, const cast_summary *s, hst_cast_stats *stats) {
    if (stats) {
        const int64_t count = a->rows * a->columns, measured = count - (int64_t)s->sums[UNMEASURED];
        hst_cast_stats more = {
            .conversions = count,
            .bytes_saved = count * (element_bytes(a->from.dtype) - element_bytes(a->to.dtype)),
            .overflows = (int64_t)s->sums[OVERFLOWS],
            .flushed = (int64_t)s->sums[FLUSHED],
            .nans = (int64_t)s->sums[NANS],
            .measured = measured,
            .mean_error = s->sums[ERROR_SUM] / ERROR_SUM_SCALE / (double)max64(measured, 1),
            .largest_error = s->largest[LARGEST_ERROR],
            .mean_relative_error = s->sums[RELATIVE_ERROR_SUM] / (double)max64(measured, 1),
            .largest_relative_error = s->largest[LARGEST_RELATIVE_ERROR],
        };
        memcpy(more.exponents, s->exponents, sizeof more.exponents);
        hst_cast_stats_add(stats, &more);
    }
    if (!is_integer(a->format) || a->saturates || !a->to.data || s->misfits == 0) return HST_OK;
    return hst_fail(
        HST_INVALID,
        "cast: %.0f of the values are NaN or outside the range of %s, and were saturated",
        s->misfits, hst_dtype_name(a->format));
}

static hst_status cast_and_report(hst_device *device, cast_args *a, hst_cast_stats *stats) {
    enum { PART_ELEMENTS = 32768, MOST_PARTS = 512 };
    a->parts = min64(ceil_div(a->rows * a->columns, PART_ELEMENTS), MOST_PARTS);
    const size_t bytes = a->parts * sizeof(cast_summary);
    block *copies = hst_pool_take(&device->on_host, bytes),
          *parts = copies ? device_take(device, bytes) : NULL;
    hst_status status = HST_OUT_OF_MEMORY;
    if (parts) {
        a->summaries = parts->data;
        status = device->kernels->cast(device, a);
        if (status == HST_OK)
            status = device->kernels->download(device, copies->data, parts->data, bytes);
        if (status == HST_OK) add_up(copies->data, a->parts);
        if (status == HST_OK) status = report(a, copies->data, stats);
    }
    hst_pool_give(parts);
    hst_pool_give(copies);
    return status;
}

/* `a` brings the format and the scaling. */
static hst_status cast(const array_call *call, cast_args a, hst_array to, hst_array from,
                       const hst_cast_options *options) {
    const hst_cast_options o = options ? *options : (hst_cast_options){0};
    if ((unsigned)o.rounding > HST_STOCHASTIC)
        return hst_fail(HST_INVALID, "%s: %d is not a rounding mode", call->name, (int)o.rounding);
    if (count_in(&from) == 0) return HST_OK;
    hst_array both[2] = {to, from};
    if (!a.scale_step) hst_simplify(both, 2, o.rounding != HST_STOCHASTIC);
    a.rows = both->rows, a.columns = both->columns;
    a.to = matrix_in(&both[0]), a.from = matrix_in(&both[1]);
    a.rounding = o.rounding;
    a.saturates |= o.saturate;
    a.stream = (random_stream){o.seed, o.stream};
    a.measures = o.stats != NULL;
    a.histogram = o.stats && o.histogram;
    if (a.measures || is_integer(a.format)) return cast_and_report(call->device, &a, o.stats);
    return call->device->kernels->cast(call->device, &a);
}

static hst_status check_target(const array_call *call, hst_array to, bool (*takes)(hst_dtype),
                               const hst_cast_options *options) {
    const bool is_dry = !to.data && options && options->stats;
    if (is_dry) to.data = &(int64_t){0};
    HST_TRY(hst_check_alike(call, &to, takes));
    return is_dry ? HST_OK : hst_check_output(call, &to, call->first, true);
}

hst_status hst_cast(hst_array to, hst_array from, const hst_cast_options *options) {
    array_call call;
    HST_TRY(hst_begin_call(&call, "cast", &from, NULL));
    HST_TRY(check_target(&call, to, NULL, options));
    return cast(&call, (cast_args){.format = to.dtype}, to, from, options);
}

hst_status hst_round(hst_array x, hst_dtype format, const hst_cast_options *options) {
    array_call call;
    HST_TRY(hst_begin_call(&call, "round", &x, NULL));
    if (x.dtype != HST_FP32 || !fits_fp32(format))
        return hst_fail(HST_INVALID, "round: takes fp32 to a format that fp32 holds, not %s to %s",
                        hst_dtype_name(x.dtype), hst_dtype_name(format));
    HST_TRY(hst_check_output(&call, &x, &x, true));
    return cast(&call, (cast_args){.format = format}, x, x, options);
}

/* Both supported processors are little-endian, so a narrow value is the start of its integer. */
uint64_t hst_encode(double value, hst_dtype dtype, const hst_cast_options *options) {
    uint64_t bits = 0;
    return hst_cast(hst_vector(&bits, dtype, 1), hst_vector(&value, HST_FP64, 1), options) == HST_OK
               ? bits
               : 0;
}

double hst_decode(uint64_t bits, hst_dtype dtype) {
    double value = NAN;
    hst_cast(hst_vector(&value, HST_FP64, 1), hst_vector(&bits, dtype, 1), NULL);
    return value;
}

static bool is_fp8(hst_dtype dtype) { return dtype == HST_E4M3 || dtype == HST_E5M2; }

/* Turns the largest magnitudes of the pieces into `count` scales, in place. */
static hst_status scales_from(float *pieces, int64_t piece_count, int64_t count, hst_dtype format) {
    for (int64_t row = 0, per_row = piece_count / count; row < count; row++) {
        double largest = 0;
        for (int64_t i = 0; i < per_row; i++) largest = larger(largest, pieces[row * per_row + i]);
        if (!isfinite(largest))
            return count == 1 ? hst_fail(HST_INVALID, "quantize: the source has an inf or a NaN")
                              : hst_fail(HST_INVALID,
                                         "quantize: row %" PRId64 " has an inf or a NaN", row);
        pieces[row] = largest > 0 ? (float)fmax(largest / limits_of(format).largest, FLT_MIN) : 1;
    }
    return HST_OK;
}

static hst_status fill_scales(hst_device *device, hst_array scales, hst_array from,
                              hst_dtype format) {
    if (scales.columns == 0) return HST_OK;
    if (count_in(&from) == 0) {
        const map_args ones = {
            MAP_FILL, {1, {scales.columns}}, {scales.data, HST_FP32, {1}}, .constants = {1}};
        return device->kernels->map(device, &ones);
    }
    if (scales.columns == 1) hst_simplify(&from, 1, true);
    block *pieces;
    hst_status status = hst_fold_pieces(device, FOLD_LARGEST, from, from, 1, &pieces);
    if (status == HST_OK)
        status = scales_from(pieces->data, from.rows * ceil_div(from.columns, FOLD_PIECE),
                             scales.columns, format);
    if (status == HST_OK)
        status = device->kernels->upload(device, scales.data, pieces->data,
                                         scales.columns * sizeof(float));
    hst_pool_give(pieces);
    return status;
}

hst_status hst_quantize(hst_array to, hst_array scales, hst_array from,
                        const hst_cast_options *options) {
    array_call call;
    cast_args a = {
        .format = to.dtype, .saturates = true, .scaling = DIVIDE_BY_SCALE, .scales = scales.data};
    HST_TRY(hst_begin_call(&call, "quantize", &from, is_computable));
    HST_TRY(check_target(&call, to, is_fp8, options));
    HST_TRY(hst_check_scales(&call, &scales, from.rows, &a.scale_step));
    HST_TRY(hst_check_output(&call, &scales, &from, false));
    if (to.data) HST_TRY(hst_check_output(&call, &scales, &to, false));
    HST_TRY(fill_scales(call.device, scales, from, to.dtype));
    return cast(&call, a, to, from, options);
}

hst_status hst_dequantize(hst_array to, hst_array scales, hst_array from) {
    array_call call;
    cast_args a = {.format = to.dtype, .scaling = MULTIPLY_BY_SCALE, .scales = scales.data};
    HST_TRY(hst_begin_call(&call, "dequantize", &from, is_fp8));
    HST_TRY(check_target(&call, to, is_computable, NULL));
    HST_TRY(hst_check_scales(&call, &scales, from.rows, &a.scale_step));
    HST_TRY(hst_check_output(&call, &to, &scales, false));
    return cast(&call, a, to, from, NULL);
}
