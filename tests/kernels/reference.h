/* The formats again, from their definitions and in long double, sharing nothing with the library.
 * The programs in this folder use no test framework, so that they cross-compile with libc alone. */
#ifndef HST_TESTS_REFERENCE_H
#define HST_TESTS_REFERENCE_H

#include <halfstep/halfstep.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

typedef long double real;

static const struct {
    int bytes, exponent_bits, fraction_bits; /* no exponent bits: an integer */
    real lowest, largest;
} formats[HST_DTYPE_COUNT] = {
    [HST_FP32] = {4, 8, 23, -0x1.FFFFFEp127L, 0x1.FFFFFEp127L},
    [HST_FP16] = {2, 5, 10, -65504, 65504},
    [HST_BF16] = {2, 8, 7, -0x1.FEp127L, 0x1.FEp127L},
    [HST_E4M3] = {1, 4, 3, -448, 448},
    [HST_E5M2] = {1, 5, 2, -57344, 57344},
    [HST_FP64] = {8, 11, 52, -0x1.FFFFFFFFFFFFFp1023L, 0x1.FFFFFFFFFFFFFp1023L},
    [HST_U8] = {1, 0, 0, 0, 255},
    [HST_I32] = {4, 0, 0, -0x1p31L, 0x1p31L - 1},
    [HST_U32] = {4, 0, 0, 0, 0x1p32L - 1},
    [HST_I64] = {8, 0, 0, -0x1p63L, 0x1p63L - 1},
};

static inline int bias_of(hst_dtype dtype) { return (1 << (formats[dtype].exponent_bits - 1)) - 1; }

/* As if the format had no inf or NaN. */
static inline real magnitude_at(uint64_t code, hst_dtype dtype) {
    const int places = formats[dtype].fraction_bits, exponent = (int)(code >> places);
    const uint64_t fraction = code & ((1ULL << places) - 1);
    return ldexpl(fraction + (exponent ? 1ULL << places : 0),
                  (exponent ? exponent : 1) - bias_of(dtype) - places);
}

static inline real decode(const void *address, hst_dtype dtype) {
    uint64_t bits = 0;
    memcpy(&bits, address, formats[dtype].bytes);
    if (dtype == HST_I32 || dtype == HST_I64)
        return dtype == HST_I32 ? (real)(int32_t)bits : (real)(int64_t)bits;
    if (!formats[dtype].exponent_bits) return bits;
    const uint64_t sign = 1ULL << (8 * formats[dtype].bytes - 1), code = bits & (sign - 1);
    real size = magnitude_at(code, dtype);
    if (size > formats[dtype].largest)
        size = code & ((1ULL << formats[dtype].fraction_bits) - 1) ? NAN : INFINITY;
    return bits & sign ? -size : size;
}

/* `to_whole` is nearbyintl, truncl, floorl or ceill. */
static inline real round_to(real x, hst_dtype dtype, real (*to_whole)(real), bool saturate) {
    const bool is_integer = !formats[dtype].exponent_bits;
    if (isnan(x)) return is_integer ? 0 : NAN;
    int step = 0;
    if (!is_integer && isfinite(x) && x != 0)
        step = (ilogbl(x) > 1 - bias_of(dtype) ? ilogbl(x) : 1 - bias_of(dtype)) -
               formats[dtype].fraction_bits;
    const real rounded = ldexpl(to_whole(ldexpl(x, -step)), step) + (is_integer ? 0.0L : -0.0L);
    if (rounded >= formats[dtype].lowest && rounded <= formats[dtype].largest) return rounded;
    if (saturate || is_integer) return rounded < 0 ? formats[dtype].lowest : formats[dtype].largest;
    return dtype == HST_E4M3 ? NAN : copysignl(INFINITY, x);
}

static inline bool is_same(real a, real b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static inline uint64_t next_random(void) {
    static uint64_t state = 88172645463325252ULL;
    state ^= state << 13, state ^= state >> 7;
    return state ^= state << 17;
}

static int passed, failed;

#define CHECK(holds, ...)                                                                          \
    ((holds) ? (void)passed++                                                                      \
             : (void)(failed++ < 20 && printf("line %d: ", __LINE__) && printf(__VA_ARGS__) &&     \
                      puts("")))
#define OK(status) CHECK((status) == HST_OK, "%s", hst_error_message())
#define FAILS(status, cause)                                                                       \
    CHECK((status) != HST_OK && strstr(hst_error_message(), cause), "not \"%s\": %s", cause,       \
          hst_error_message())

/* Exits with ctest's code for a skip if the CPU lacks the instruction set. */
static inline void choose_instruction_set(const char *name) {
    setenv("HALFSTEP_ISA", name, 1);
    hst_device *probe = hst_device_new(NULL);
    if (!probe) exit(77);
    hst_device_free(probe);
}

static inline int finish(void) {
    printf("%d passed, %d failed\n", passed, failed);
    return failed != 0;
}

#endif
