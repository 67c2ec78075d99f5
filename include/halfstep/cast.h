/* Casts between any two dtypes, with statistics on what they lose.
 *
 *   hst_cast_stats stats = {0};
 *   hst_cast(hst_vector(halves, HST_FP16, n), hst_vector(floats, HST_FP32, n),
 *            &(hst_cast_options){.stats = &stats});
 *   printf("%lld overflowed\n", (long long)stats.overflows);
 *
 * A cast rounds once, from the source's value, and then tests the range: past it the result is inf,
 * or NaN in e4m3. NaN, -0 and subnormals are kept. */
#ifndef HALFSTEP_CAST_H
#define HALFSTEP_CAST_H

#include "array.h"

HST_BEGIN_DECLS

typedef enum {
    HST_NEAREST_EVEN,
    HST_TOWARD_ZERO,
    HST_STOCHASTIC, /* to either neighbour, with the chances that keep the mean */
} hst_rounding;

/* Every call adds to these, so start from zeros. Each error is held in fp32, and is taken from the
 * source's value in fp64. */
typedef struct {
    int64_t conversions;
    int64_t bytes_saved; /* negative for a cast to a wider type */
    int64_t overflows;   /* finite values that fell outside the range, saturated or not */
    int64_t flushed;     /* values other than zero that became zero */
    int64_t nans;        /* in the source */
    int64_t measured;    /* finite before and after: the errors are over these */
    double mean_error, largest_error;
    double mean_relative_error, largest_relative_error;
    /* If asked for. Bin e counts the sources with 2^(e - 127) <= |x| < 2^(e - 126). Bin 0 also has
     * all that are smaller but not zero, bin 254 all that are larger, and bin 255 inf and NaN. */
    int64_t exponents[256];
} hst_cast_stats;

/* Zeroed options, and NULL ones, round to nearest-even and nothing more. */
typedef struct {
    hst_rounding rounding;
    /* Values past the range, inf included, become the largest there is. Without this, a value that
     * an integer type cannot hold is an error; with it, NaN becomes the integer 0. */
    bool saturate;
    /* Stochastic rounding is a function of these and of the element's position. Give each step and
     * tensor a stream of its own. */
    uint64_t seed, stream;
    hst_cast_stats *stats; /* optional */
    bool histogram;        /* fill in stats->exponents too */
} hst_cast_options;

/* With statistics, `to.data` may be NULL, to learn what the cast would do. */
HST_API hst_status hst_cast(hst_array to, hst_array from, const hst_cast_options *options);

/* Rounds fp32 values in place to those of a reduced format. */
HST_API hst_status hst_round(hst_array x, hst_dtype format, const hst_cast_options *options);

/* Scalars, with the value's bits at the low end. On an error they give 0 and NaN. */
HST_API uint64_t hst_encode(double value, hst_dtype dtype, const hst_cast_options *options);
HST_API double hst_decode(uint64_t bits, hst_dtype dtype);

/* To fp8 with a scale, such that from = to * scale and the largest magnitude lands on the format's.
 * `scales` is an fp32 vector that this fills: of one element, or of one for each row. A source with
 * an inf or a NaN is refused. */
HST_API hst_status hst_quantize(hst_array to, hst_array scales, hst_array from,
                                const hst_cast_options *options);
HST_API hst_status hst_dequantize(hst_array to, hst_array scales, hst_array from);

HST_API void hst_cast_stats_add(hst_cast_stats *total, const hst_cast_stats *more);

HST_END_DECLS
#endif
