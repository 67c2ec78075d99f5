/* What the C tests share. Each program takes the target to run on as its argument. */
#ifndef HST_TESTS_HARNESS_H
#define HST_TESTS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <halfstep/lm.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

static hst_device_options target;
static hst_device *device;
static hst_context *context;

static inline void expect_ok(hst_status status, int line) {
    if (status != HST_OK) fail_msg("line %d: %s", line, hst_error_message());
}

static inline void expect_error(hst_status status, const char *cause, int line) {
    if (status == HST_OK) fail_msg("line %d: no error, where one should say: %s", line, cause);
    if (!strstr(hst_error_message(), cause)) fail_msg("line %d: %s", line, hst_error_message());
}

static inline void expect_near(double actual, double expected, double limit, int line) {
    if (!(fabs(actual - expected) <= limit * fabs(expected)))
        fail_msg("line %d: %.9g is not %.9g", line, actual, expected);
}

#define OK(status) expect_ok(status, __LINE__)
#define FAILS(status, cause) expect_error(status, cause, __LINE__)
#define NEAR(actual, expected, limit) expect_near(actual, expected, limit, __LINE__)
#define EXACTLY(actual, expected) NEAR(actual, expected, 0)

static inline float value_of(hst_tensor *x) {
    float value = NAN;
    OK(hst_read(x, HST_FP32, &value, 1));
    return value;
}

static inline hst_tensor *scalar_parameter(const char *name, hst_dtype dtype, float value) {
    return hst_parameter(name, hst_full(context, dtype, HST_SHAPE(1, 1), value));
}

static inline int open_context(void **state) {
    (void)state;
    device = hst_device_new(&target);
    context = hst_context_new(device, 1);
    return context == NULL;
}

/* Fails the test if it has left any buffer behind. */
static inline int close_context(void **state) {
    (void)state;
    hst_device_info info;
    hst_context_free(context);
    const bool is_clean = hst_device_query(device, &info) == HST_OK && info.used_bytes == 0;
    hst_device_free(device);
    return !is_clean;
}

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define CASE_ENDING(name, teardown) cmocka_unit_test_setup_teardown(name, open_context, teardown)
#define CASE(name) CASE_ENDING(name, close_context)

/* Exits with ctest's code for a skip if the machine lacks the target. */
static inline void choose_target(int argc, char **argv) {
    enum { SKIPPED = 77 };
    target = hst_device_defaults();
    if (argc > 1 && strcmp(argv[1], "cuda") == 0)
        target.name = "cuda";
    else if (argc > 1)
        setenv("HALFSTEP_ISA", argv[1], 1);
    hst_device *probe = hst_device_new(&target);
    if (!probe) {
        puts(hst_error_message());
        exit(hst_error_status() == HST_UNSUPPORTED ? SKIPPED : 1);
    }
    hst_device_free(probe);
}

#endif
