/* Casts on the values that are easy to get wrong, at every position of an array. */
#include "harness.h"

enum { LENGTH = 37, ANY_NAN = 0xFFFF };

static const struct {
    uint32_t from;
    hst_dtype dtype;
    uint16_t to;
} cases[] = {
    {0x45001000, HST_FP16, 0x6800},  /* 2049 is a tie, to 2048 */
    {0x45003000, HST_FP16, 0x6802},  /* 2051 is a tie, to 2052 */
    {0x33000000, HST_FP16, 0x0000},  /* 2^-25 */
    {0x33000001, HST_FP16, 0x0001},  /* 2^-25 + 2^-48 */
    {0x33C00000, HST_FP16, 0x0002},  /* 3 * 2^-25 */
    {0x477FEFFF, HST_FP16, 0x7BFF},  /* just under 65520 */
    {0x477FF000, HST_FP16, 0x7C00},  /* 65520 */
    {0x80000000, HST_FP16, 0x8000},  /* -0 */
    {0x7F800001, HST_FP16, ANY_NAN}, /* a NaN whose payload is all in the dropped bits */
    {0x7F800001, HST_BF16, ANY_NAN}, /* the same */
    {0x7FFFFFFF, HST_BF16, ANY_NAN}, /* a NaN that rounding would carry into the sign */
    {0xFFFFFFFF, HST_BF16, ANY_NAN}, /* a NaN that rounding would wrap to 0 */
    {0x00080000, HST_BF16, 0x0008},  /* 2^-130 */
    {0x007FFFFF, HST_BF16, 0x0080},  /* the largest subnormal */
    {0x3DCCCCCD, HST_BF16, 0x3DCD},  /* 0.1 */
    {0x7F7FFFFF, HST_BF16, 0x7F80},  /* the largest fp32 */
    {0x80000000, HST_BF16, 0x8000},  /* -0 */
};

static void check_cases(void) {
    for (int i = 0; i < COUNT_OF(cases); i++) {
        for (int position = 0; position < LENGTH; position++) {
            uint32_t from[LENGTH] = {0};
            uint16_t to[LENGTH];
            from[position] = cases[i].from;
            OK(hst_read(hst_from(context, HST_FP32, HST_SHAPE(LENGTH), from), cases[i].dtype, to,
                        LENGTH));
            if (cases[i].to == ANY_NAN)
                assert_true((to[position] & 0x7FFF) >
                            (cases[i].dtype == HST_FP16 ? 0x7C00 : 0x7F80));
            else
                assert_int_equal(to[position], cases[i].to);
        }
    }
}

TEST(hard_values_round_correctly) { check_cases(); }

TEST(the_callers_flush_to_zero_mode_changes_nothing) {
#if defined(__x86_64__)
    enum { FLUSH_BITS = 0x8040 };
    const unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | FLUSH_BITS);
    check_cases();
    uint32_t half_of_smallest_normal;
    OK(hst_read(hst_affine(hst_scalar(context, 0x1p-126F), 0.5F, 0), HST_FP32,
                &half_of_smallest_normal, 1));
    const unsigned after = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode);
    assert_int_equal(half_of_smallest_normal, 0x00400000);
    assert_int_equal(after & FLUSH_BITS, FLUSH_BITS);
#else
    skip();
#endif
}

TEST(integers_are_copied_exactly) {
    const int32_t from[4] = {INT32_MAX, 0x7F800001, -1, 1};
    int32_t to[4];
    OK(hst_read(hst_transpose(hst_from(context, HST_I32, HST_SHAPE(2, 2), from), 0, 1), HST_I32, to,
                4));
    assert_memory_equal(to, ((int32_t[]){INT32_MAX, -1, 0x7F800001, 1}), sizeof to);
}

TEST(dtypes_parse_from_the_usual_spellings) {
    hst_dtype dtype;
    OK(hst_dtype_parse("Half", &dtype));
    assert_int_equal(dtype, HST_FP16);
    OK(hst_dtype_parse("BFLOAT16", &dtype));
    assert_string_equal(hst_dtype_name(dtype), "bf16");
    FAILS(hst_dtype_parse("fp17", &dtype), "unknown dtype \"fp17\"");
}

int main(int argc, char **argv) {
    choose_target(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(hard_values_round_correctly),
        CASE(the_callers_flush_to_zero_mode_changes_nothing),
        CASE(integers_are_copied_exactly),
        CASE(dtypes_parse_from_the_usual_spellings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
