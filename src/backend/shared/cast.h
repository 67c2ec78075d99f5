/* A cast of one lane, and its statistics. */
#ifndef HST_BACKEND_SHARED_CAST_H
#define HST_BACKEND_SHARED_CAST_H

#include "backend/shared/access.h"
#include "math/exact.h"
#include "math/random.h"

/* Statistics over a few thousand elements, before they move to a cast_summary's doubles. */
typedef struct {
    lane sums[CAST_SUMS], largest[CAST_MAXIMA];
} cast_tally;

LANE_FN lane one_where(lane_mask mask) { return lane_select(mask, lane_of(1), lane_of(0)); }

/* What a cast did. Lanes past the end hold an exact cast of zero. */
typedef struct {
    lane source, result, error; /* as magnitudes */
    lane clamped;               /* 1 where the range changed the value */
} cast_effect;

LANE_FN void tally_lane(cast_tally *t, cast_effect e) {
    const lane zero = lane_of(0);
    const lane unmeasured = lane_select(
        is_finite(e.source), lane_select(is_finite(e.result), zero, lane_of(1)), lane_of(1));
    const lane error = lane_select(lane_equal(unmeasured, zero), e.error, zero);
    const lane relative = lane_select(lane_less(zero, error), error / e.source, zero);
    const lane amounts[CAST_SUMS] = {
        lane_select(is_finite(e.source), lane_max(unmeasured, e.clamped), zero),
        lane_select(lane_less(zero, e.source), one_where(lane_equal(e.result, zero)), zero),
        lane_select(lane_equal(e.source, e.source), zero, lane_of(1)),
        unmeasured,
        error * ERROR_SUM_SCALE,
        relative,
    };
    UNROLL
    for (int i = 0; i < CAST_SUMS; i++) t->sums[i] = t->sums[i] + amounts[i];
    t->largest[LARGEST_ERROR] = lane_max(t->largest[LARGEST_ERROR], error);
    t->largest[LARGEST_RELATIVE_ERROR] = lane_max(t->largest[LARGEST_RELATIVE_ERROR], relative);
}

/* One call's settings, as a value that callers can fill with constants. */
typedef struct {
    hst_dtype from, format;
    bool stays_fp32;
    hst_rounding rounding;
    bool saturates;
    cast_scaling scaling;
    float scale;
    uint64_t key;
} cast_rule;

LANE_FN cast_rule cast_rule_for(const cast_args *a, int64_t row) {
    const cast_rule rule = {a->from.dtype,
                            a->format,
                            a->to.dtype != a->format,
                            a->rounding,
                            a->saturates,
                            a->scaling,
                            a->scaling ? a->scales[row * a->scale_step] : 1,
                            stream_key(a->stream)};
    return rule;
}

/* Copies with a constant size where it can, which is a few vector moves and not a call. */
LANE_FN void copy_elements(void *to, const void *from, int64_t n, size_t size) {
    if (n >= LANES)
        memcpy(to, from, LANES * size);
    else
        memcpy(to, from, n * size);
}

#define LOAD_AS(type, value)                                                                       \
    {                                                                                              \
        type raw[LANES] = {0};                                                                     \
        copy_elements(raw, from, n, sizeof(type));                                                 \
        EACH_ELEMENT (i) exact[i] = (value);                                                       \
    }

LANE_FN void load_exact(const cast_rule *r, const void *from, int64_t n, const float *uniform,
                        double *exact) {
    const hst_rounding mode = r->format == HST_FP64 ? r->rounding : ROUND_TO_ODD;
    if (r->from == HST_FP64) LOAD_AS(double, raw[i])
    if (r->from == HST_U8) LOAD_AS(uint8_t, raw[i])
    if (r->from == HST_I32) LOAD_AS(int32_t, raw[i])
    if (r->from == HST_U32) LOAD_AS(uint32_t, raw[i])
    if (r->from == HST_I64) LOAD_AS(int64_t, i64_to_fp64(raw[i], mode, uniform[i]))
}

#define STORE_AS(type, value)                                                                      \
    {                                                                                              \
        type raw[LANES];                                                                           \
        EACH_ELEMENT (i) raw[i] = (type)(value);                                                   \
        copy_elements(to, raw, n, sizeof(type));                                                   \
    }

LANE_FN void store_exact(hst_dtype dtype, void *to, int64_t n, const double *exact) {
    if (dtype == HST_FP64) STORE_AS(double, exact[i])
    if (dtype == HST_U8) STORE_AS(uint8_t, (int32_t)exact[i])
    if (dtype == HST_I32) STORE_AS(int32_t, exact[i])
    if (dtype == HST_U32) STORE_AS(uint32_t, exact[i])
    if (dtype == HST_I64) STORE_AS(int64_t, exact[i] < 0x1p63 ? (int64_t)exact[i] : INT64_MAX)
}

/* To fp32 or a narrower format. Returns the rounded values. */
LANE_FN lane store_rounded(const cast_rule *r, void *to, int64_t n, lane x, ulane noise) {
    lane rounded = x;
    if (r->format != HST_FP32) {
        const ulane code = round_to_format(x, r->format, r->rounding, noise);
        const bool is_byte = element_bytes(r->format) == 1;
        halves bits = low_halves(code);
        if (!is_byte && r->rounding == HST_NEAREST_EVEN)
            bits = r->format == HST_BF16 ? narrow_bf16(x) : narrow_fp16(x);
        if (to && !r->stays_fp32 && is_byte) store_bytes((uint8_t *)to, n, code);
        if (to && !r->stays_fp32 && !is_byte) store_halves((uint16_t *)to, n, bits);
        rounded = widen(bits, r->format);
    }
    if (to && (r->format == HST_FP32 || r->stays_fp32)) store_floats((float *)to, n, rounded);
    return rounded;
}

/* 1 where the rounded value would be outside the format's range. */
LANE_FN lane leaves_range(const cast_rule *r, lane x, ulane noise) {
    return 1.0F - one_where(is_finite(magnitude_of(store_rounded(r, NULL, LANES, x, noise))));
}

/* Between the formats that fp32 holds exactly. */
LANE_FN cast_effect cast_narrow(const cast_rule *r, void *to, const void *from, int64_t n,
                                ulane noise) {
    const float largest = (float)limits_of(r->format).largest;
    lane x = load_weights(buffer_of(from, r->from), 0, n);
    if (r->scaling == MULTIPLY_BY_SCALE) x = x * r->scale;
    const lane scaled = r->scaling == DIVIDE_BY_SCALE ? x / r->scale : x;
    lane y =
        store_rounded(r, to, n, r->saturates ? clamp(scaled, -largest, largest) : scaled, noise);
    if (r->scaling == DIVIDE_BY_SCALE) y = y * r->scale;
    /* With a scale, the clamp only takes up the rounding of the division. */
    const bool counts_clamps = r->saturates && !r->scaling;
    const cast_effect e = {magnitude_of(x), magnitude_of(y), magnitude_of(y - x),
                           counts_clamps ? leaves_range(r, x, noise) : lane_of(0)};
    return e;
}

/* As an fp32 that is zero, finite or NaN exactly when x is. */
SCALAR_FN float magnitude_in_fp32(double x) {
    const double size = fabs(x);
    return (float)(size > 0 && size < 0x1p-149         ? 0x1p-149
                   : size > FLT_MAX && size < INFINITY ? FLT_MAX
                                                       : size);
}

/* From or to fp64 or an integer type. */
LANE_FN cast_effect cast_wide(const cast_rule *r, void *to, const void *from, int64_t n,
                              ulane noise) {
    const hst_limits limits = limits_of(r->format);
    float uniform[LANES], narrow[LANES], clamped[LANES];
    store_floats(uniform, LANES, uniform_from(noise));
    double source[LANES] = {0}, result[LANES];
    if (fits_fp32(r->from)) {
        store_floats(narrow, LANES, load_weights(buffer_of(from, r->from), 0, n));
        EACH_ELEMENT (i) source[i] = narrow[i];
    } else {
        load_exact(r, from, n, uniform, source);
    }
    /* Loop by loop, since the compiler makes a tangle of masks from them as one. */
    double wanted[LANES];
    EACH_ELEMENT (i)
        wanted[i] =
            is_integer(r->format) ? round_to_whole(source[i], r->rounding, uniform[i]) : source[i];
    EACH_ELEMENT (i) result[i] = is_integer(r->format) && wanted[i] != wanted[i] ? 0 : wanted[i];
    if (r->saturates || is_integer(r->format))
        EACH_ELEMENT (i) result[i] = clamp_to(result[i], limits);
    EACH_ELEMENT (i) clamped[i] = result[i] != wanted[i] ? 1.0F : 0.0F;
    /* 2^63 stands for i64's largest value, but is itself too large. */
    if (r->format == HST_I64 && r->from != HST_I64)
        EACH_ELEMENT (i) clamped[i] = wanted[i] == limits.largest ? 1.0F : clamped[i];
    if (fits_fp32(r->format)) {
        const hst_rounding mode = r->format == HST_FP32 ? r->rounding : ROUND_TO_ODD;
        EACH_ELEMENT (i) narrow[i] = fp64_to_fp32(wanted[i], mode, uniform[i]);
        store_floats(clamped, LANES, leaves_range(r, lane_from(narrow), noise));
        EACH_ELEMENT (i) narrow[i] = fp64_to_fp32(result[i], mode, uniform[i]);
        store_floats(narrow, LANES, store_rounded(r, to, n, lane_from(narrow), noise));
        EACH_ELEMENT (i) result[i] = narrow[i];
    } else if (to && r->from == HST_I64 && r->format == HST_I64) {
        if (to != from) copy_elements(to, from, n, sizeof(int64_t));
    } else if (to) {
        store_exact(r->format, to, n, result);
    }

    float sizes[3][LANES];
    EACH_ELEMENT (i) {
        sizes[0][i] = magnitude_in_fp32(source[i]);
        sizes[1][i] = magnitude_in_fp32(result[i]);
        sizes[2][i] = magnitude_in_fp32(result[i] - source[i]);
    }
    const cast_effect e = {lane_from(sizes[0]), lane_from(sizes[1]), lane_from(sizes[2]),
                           lane_from(clamped)};
    return e;
}

/* `position` is the first element's index in row-major order. What the caller does not use of the
 * effect is never computed, since all of this is inlined. */
LANE_FN cast_effect cast_lane(const cast_rule *r, void *to, const void *from, int64_t n,
                              int64_t position) {
    const ulane noise = r->rounding == HST_STOCHASTIC ? random_bits(r->key, position) : ulane_of(0);
    if (fits_fp32(r->from) && fits_fp32(r->format)) return cast_narrow(r, to, from, n, noise);
    return cast_wide(r, to, from, n, noise);
}

/* The histogram's bin for each source, or CAST_BINS for a zero, which is not counted. */
LANE_FN ulane exponent_bins(cast_effect e) {
    return ulane_select(lane_equal(e.source, lane_of(0)), ulane_of(CAST_BINS),
                        (lane_bits(e.source) >> 23U) & 0xFFU);
}

#endif
