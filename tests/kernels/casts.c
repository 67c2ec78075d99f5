/* Casts of every value, the values that are known to go wrong, statistics and scales.
 * With "all" as the first argument, every fp32 value is cast, and not a sample. */
#include "reference.h"

static const hst_dtype narrow[] = {HST_FP16, HST_BF16, HST_E4M3, HST_E5M2};

static void check_widening(hst_dtype dtype) {
    static uint16_t halves[1 << 16];
    static uint8_t bytes[1 << 8];
    static float wide[1 << 16];
    const int size = formats[dtype].bytes, count = 1 << 8 * size;
    for (int i = 0; i < count; i++) halves[i] = i, bytes[i & 255] = i;
    const char *codes = size == 1 ? (char *)bytes : (char *)halves;
    OK(hst_cast(hst_vector(wide, HST_FP32, count), hst_vector(codes, dtype, count), NULL));
    int wrong = 0;
    for (int64_t i = 0; i < count; i++) wrong += !is_same(wide[i], decode(codes + i * size, dtype));
    CHECK(!wrong, "%d %s values widen wrongly", wrong, hst_dtype_name(dtype));
}

/* The fp32 magnitudes are in the order of their bits, so the right code only ever goes up by one,
 * at a threshold that lies between the values of two codes. */
static void check_narrowing(hst_dtype dtype, hst_rounding mode, uint32_t step) {
    enum { BLOCK = 1 << 16 };
    static uint32_t bits[2][BLOCK];
    static uint8_t codes[4 * BLOCK];
    const int size = formats[dtype].bytes;
    const uint32_t sign = 1U << (8 * size - 1);
    uint32_t expected = 0;
    double threshold = 0;
    int64_t wrong = 0;
    for (uint64_t first = 0; first < 1ULL << 31; first += (uint64_t)BLOCK * step) {
        const int count = (int)fmin(BLOCK, ceil((0x1p31 - (double)first) / step));
        for (int i = 0; i < count; i++)
            bits[1][i] = (bits[0][i] = first + (uint64_t)i * step) | 1U << 31;
        OK(hst_cast(hst_vector(codes, dtype, 2L * BLOCK), hst_vector(bits, HST_FP32, 2L * BLOCK),
                    &(hst_cast_options){mode}));
        for (int64_t i = 0; i < count; i++) {
            float x;
            memcpy(&x, &bits[0][i], sizeof x);
            while (threshold == 0 || x > threshold ||
                   (x == threshold && isfinite(x) && (mode || expected % 2))) {
                expected += threshold != 0;
                const real here = magnitude_at(expected, dtype),
                           next = magnitude_at(expected + 1, dtype);
                threshold = here > formats[dtype].largest
                                ? INFINITY
                                : (double)(mode ? next : (here + next) / 2);
            }
            const uint8_t *plus = codes + i * size, *minus = plus + (int64_t)BLOCK * size;
            if (isnan(x))
                wrong += !isnan(decode(plus, dtype)) || !isnan(decode(minus, dtype));
            else if (size == 1)
                wrong += *plus != expected || *minus != (expected | sign);
            else
                wrong += (plus[0] + 256U * plus[1]) != expected ||
                         (minus[0] + 256U * minus[1]) != (expected | sign);
        }
    }
    CHECK(!wrong, "%d fp32 values round wrongly to %s in mode %d", (int)wrong,
          hst_dtype_name(dtype), mode);
}

static void check_known_traps(void) {
    static const struct {
        double value;
        hst_dtype dtype;
        uint64_t bits;
        hst_cast_options options;
    } traps[] = {
        {1 + 0x1p-11 + 0x1p-30, HST_FP16, 0x3C01},
        {1 + 0x1p-8 + 0x1p-30, HST_BF16, 0x3F81},
        {65520 - 0x1p-20, HST_FP16, 0x7BFF},
        {0x1p-134 + 0x1p-170, HST_BF16, 0x0001},
        {0.1F, HST_BF16, 0x3DCC, {HST_TOWARD_ZERO}},
        {464, HST_E4M3, 0x7E},
        {465, HST_E4M3, 0x7F},
        {465, HST_E4M3, 0x7E, {.saturate = true}},
        {61439, HST_E5M2, 0x7B},
        {61440, HST_E5M2, 0x7C},
        {2.5, HST_U8, 2},
    };
    for (int i = 0; i < COUNT_OF(traps); i++)
        CHECK(hst_encode(traps[i].value, traps[i].dtype, &traps[i].options) == traps[i].bits, "%a",
              traps[i].value);
    CHECK(hst_decode(0x3C01, HST_FP16) == 1 + 0x1p-10, "decode");

    const uint32_t nans[] = {0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF};
    for (hst_rounding mode = 0; mode <= HST_STOCHASTIC; mode++) {
        uint16_t out[3];
        OK(hst_cast(hst_vector(out, HST_BF16, 3), hst_vector(nans, HST_FP32, 3),
                    &(hst_cast_options){mode}));
        for (int i = 0; i < 3; i++)
            CHECK(isnan(decode(&out[i], HST_BF16)), "a NaN became %#x", out[i]);
    }
    for (int i = 0; i < 2; i++) {
        const uint64_t value = hst_encode(i ? 1e20 : 1e-30, HST_BF16, NULL);
        double norm = 0;
        OK(hst_norm(hst_vector(&value, HST_BF16, 1), &norm));
        CHECK(fabs(norm / (i ? 1e20 : 1e-30) - 1) < 0x1p-8, "norm %g", norm);
    }
}

static void check_stochastic_rounding_keeps_the_mean(hst_dtype from, hst_dtype to, double value) {
    enum { DRAWS = 1 << 16 };
    static double rounded[DRAWS], again[DRAWS], means[DRAWS];
    const uint64_t bits = hst_encode(value, from, NULL);
    const hst_array repeated = {(void *)&bits, from, 1, DRAWS, 0, 0};
    OK(hst_cast(hst_vector(rounded, to, DRAWS), repeated,
                &(hst_cast_options){HST_STOCHASTIC, .seed = 5, .stream = 1}));
    OK(hst_cast(hst_vector(again, to, DRAWS), repeated,
                &(hst_cast_options){HST_STOCHASTIC, .seed = 5, .stream = 2}));
    OK(hst_cast(hst_vector(means, HST_FP64, DRAWS), hst_vector(rounded, to, DRAWS), NULL));
    const real exact = decode(&bits, from), below = round_to(exact, to, floorl, false),
               above = round_to(exact, to, ceill, false);
    const real chance = (exact - below) / (above - below);
    int ups = 0;
    for (int i = 0; i < DRAWS; i++) ups += means[i] == above;
    CHECK(fabsl(ups - chance * DRAWS) < 5 * sqrtl(DRAWS * chance * (1 - chance)),
          "%g to %s went up %d times", value, hst_dtype_name(to), ups);
    CHECK(memcmp(rounded, again, (size_t)DRAWS * formats[to].bytes) != 0, "two streams drew alike");
}

static void check_statistics(hst_dtype from) {
    const double values[] = {1 + 0x1p-12, -70000, 0x1p-30, NAN, INFINITY, 0, 3, 2049};
    double source[COUNT_OF(values)] = {0};
    const hst_array x = hst_vector(source, from, COUNT_OF(values));
    OK(hst_cast(x, hst_vector(values, HST_FP64, x.columns), NULL));
    hst_cast_stats s = {0};
    for (int i = 0; i < 2; i++)
        OK(hst_cast(hst_vector(NULL, HST_FP16, x.columns), x,
                    &(hst_cast_options){.stats = &s, .histogram = true}));
    CHECK(s.conversions == 16 && s.bytes_saved == 16L * (formats[from].bytes - 2), "counts");
    CHECK(s.overflows == 2 && s.flushed == 2 && s.nans == 2 && s.measured == 10, "losses");
    CHECK(s.largest_error == 1 && fabs(s.mean_error - (1 + 0x1p-12) / 5) < 1e-7, "errors");
    CHECK(s.largest_relative_error == 1 &&
              fabs(s.mean_relative_error - (1 + 1 / 4097.0 + 1 / 2049.0) / 5) < 1e-7,
          "relative errors");
    CHECK(s.exponents[127] == 2 && s.exponents[97] == 2 && s.exponents[143] == 2 &&
              s.exponents[255] == 4 && !s.exponents[0],
          "histogram");
    OK(hst_cast(hst_vector(NULL, HST_FP16, x.columns), x,
                &(hst_cast_options){.saturate = true, .stats = &s}));
    CHECK(s.overflows == 3, "saturation hid an overflow");

    /* The first rounds into the range, and so is no overflow. */
    const double edges[COUNT_OF(values)] = {65510, 3e38, 3e38};
    s = (hst_cast_stats){0};
    OK(hst_cast(x, hst_vector(edges, HST_FP64, x.columns), NULL));
    OK(hst_cast(hst_vector(NULL, HST_FP16, x.columns), x,
                &(hst_cast_options){.saturate = true, .stats = &s}));
    CHECK(s.overflows == 2 && fabs(s.mean_error / 7.5e37 - 1) < 1e-6, "at the edge: %g",
          s.mean_error);
}

static void check_scales(hst_dtype dtype, int64_t count) {
    enum { ROWS = 3, COLUMNS = 9000 };
    static float x[ROWS][COLUMNS], back[ROWS][COLUMNS];
    static uint8_t codes[ROWS][COLUMNS];
    float scales[ROWS];
    for (int i = 0; i < COLUMNS; i++)
        x[0][i] = (float)(i - 50) * 1e5F, x[1][i] = 0, x[2][i] = (float)i * -1e-9F;
    const hst_array from = hst_matrix(x, HST_FP32, ROWS, COLUMNS),
                    to = hst_matrix(codes, dtype, ROWS, COLUMNS);
    OK(hst_quantize(to, hst_vector(scales, HST_FP32, count), from, NULL));
    OK(hst_dequantize(hst_matrix(back, HST_FP32, ROWS, COLUMNS),
                      hst_vector(scales, HST_FP32, count), to));
    CHECK(decode(&codes[0][COLUMNS - 1], dtype) == formats[dtype].largest, "the largest value");
    CHECK(decode(&codes[2][COLUMNS - 1], dtype) == (count > 1 ? formats[dtype].lowest : 0),
          "the small row");
    int wrong = 0;
    for (int row = 0; row < ROWS; row++) {
        const float scale = scales[row % count];
        for (int i = 0; i < COLUMNS; i++)
            wrong +=
                back[row][i] != (float)round_to(x[row][i] / scale, dtype, nearbyintl, true) * scale;
    }
    CHECK(!wrong, "%d values came back wrong", wrong);
    x[2][8500] = NAN;
    FAILS(hst_quantize(to, hst_vector(scales, HST_FP32, count), from, NULL),
          count > 1 ? "row 2 has an inf or a NaN" : "a NaN");
}

static void check_rounding_in_place_and_errors(void) {
    float x[8] = {0.1F, 465, -0.0F, 1e-4F};
    OK(hst_round(hst_vector(x, HST_FP32, 4), HST_E4M3, NULL));
    CHECK(x[0] == 0x1.Ap-4F && isnan(x[1]) && is_same(x[2], -0.0) && x[3] == 0,
          "rounding in place");
    double result;
    FAILS(hst_dot(hst_vector(x, HST_FP32, 3), hst_vector(x, HST_FP32, 4), &result),
          "1 x 3 and 1 x 4");
    FAILS(hst_cast(hst_vector(x, HST_FP16, 4), hst_vector(x, HST_FP32, 4), NULL),
          "overlaps an input");
    FAILS(hst_array_scale(hst_vector(x + 1, HST_FP32, 4), 2, hst_vector(x, HST_FP32, 4)),
          "overlaps an input");
    OK(hst_array_scale((hst_array){x + 2, HST_FP32, 2, 2, 4, 1}, 2,
                       (hst_array){x, HST_FP32, 2, 2, 4, 1}));
    FAILS(hst_cast(hst_vector(NULL, HST_FP16, 4), hst_vector(x, HST_FP32, 4), NULL), "NULL");
    FAILS(hst_total(hst_vector(x, HST_FP32, -1), &result), "negative");
    FAILS(hst_norm(hst_vector(x, HST_U8, 4), &result), "cannot take u8");
    for (hst_dtype dtype = 0; dtype <= HST_FP64; dtype++) {
        const hst_limits limits = hst_dtype_limits(dtype);
        CHECK(limits.largest == formats[dtype].largest &&
                  limits.smallest_subnormal == magnitude_at(1, dtype) &&
                  limits.smallest_normal == ldexpl(1, 1 - bias_of(dtype)),
              "the limits of %s", hst_dtype_name(dtype));
        CHECK(hst_dtype_is_reduced(dtype) == (hst_dtype_memory_factor(dtype) < 1), "%s",
              hst_dtype_name(dtype));
    }
}

/* Long enough to be streamed past the caches, and with "all", to need 64-bit indices. */
static void check_long_arrays(int64_t count) {
    uint16_t *ones = calloc(count + 1, 2), *scaled = calloc(count + 1, 2);
    const hst_array x = hst_vector(ones + 1, HST_BF16, count),
                    y = hst_vector(scaled + 1, HST_BF16, count);
    double result = 0;
    bool is_finite = true;
    OK(hst_cast(x, (hst_array){&(float){1}, HST_FP32, 1, count, 0, 0}, NULL));
    OK(hst_dot(x, x, &result));
    CHECK(result == (double)count, "the dot of ones is %f", result);
    ones[count] = 0x7F00;
    OK(hst_array_scale(y, 2, x));
    OK(hst_total(hst_vector(y.data, HST_BF16, count - 1), &result));
    OK(hst_all_finite(y, &is_finite));
    CHECK(result == 2.0 * (double)(count - 1) && !is_finite, "the last element was missed");
    OK(hst_cast(hst_vector(scaled, HST_E5M2, count), x, NULL));
    CHECK(((uint8_t *)scaled)[count - 2] == 0x3C && ((uint8_t *)scaled)[count - 1] == 0x7C,
          "the last cast");
    free(ones), free(scaled);
}

int main(int argc, char **argv) {
    const bool is_whole = strcmp(argv[1], "all") == 0;
    choose_instruction_set(argv[argc - 1]);
    for (int i = 0; i < COUNT_OF(narrow); i++) {
        const hst_limits limits = hst_dtype_limits(narrow[i]);
        check_widening(narrow[i]);
        check_narrowing(narrow[i], HST_NEAREST_EVEN, is_whole ? 1 : 4093);
        check_narrowing(narrow[i], HST_TOWARD_ZERO, is_whole ? 1 : 4093);
        check_stochastic_rounding_keeps_the_mean(HST_FP32, narrow[i], 1 + 0.3 * limits.epsilon);
        check_stochastic_rounding_keeps_the_mean(HST_FP64, narrow[i],
                                                 -0.01 * limits.smallest_subnormal);
    }
    check_stochastic_rounding_keeps_the_mean(HST_FP64, HST_FP32, 0.1);
    check_stochastic_rounding_keeps_the_mean(HST_FP32, HST_I32, -2.75);
    check_known_traps();
    check_statistics(HST_FP32);
    check_statistics(HST_FP64);
    check_scales(HST_E4M3, 1);
    check_scales(HST_E5M2, 3);
    check_rounding_in_place_and_errors();
    check_long_arrays(is_whole ? (1L << 31) + 8 : (1 << 25) + 8);
    return finish();
}
