/* Products in every dtype and layout, against sums in long double. */
#include "guarded.h"

static const int64_t shapes[][3] = {
    {1, 1, 1},   {3, 3, 3},    {1, 70, 33}, {2, 17, 130}, {3, 65, 31},    {5, 129, 47}, {8, 64, 64},
    {9, 15, 17}, {13, 67, 35}, {20, 1, 40}, {98, 18, 1},  {10, 16, 1031}, {2, 1100, 9}, {4, 5, 0},
};

typedef struct {
    hst_dtype a, b, c;
    const int64_t *shape;
    bool a_by_columns, b_by_columns, c_by_columns, is_packed;
    int padding, scales;
    placement where;
    hst_gemm_options options;
} problem;

/* The batch is stacked along the rows. */
static guarded stack(const problem *p, hst_dtype dtype, int64_t batch, int64_t rows,
                     int64_t columns, bool by_columns) {
    hst_array x = {NULL, dtype, batch * rows, columns, columns + p->padding, 1};
    if (by_columns) x.row_stride = 1, x.column_stride = batch * rows + p->padding;
    return place_filled(x, p->where, ORDINARY);
}

static hst_array first_of(guarded all, int64_t rows, int64_t *step) {
    *step = all.array.rows == rows ? 0 : rows * all.array.row_stride;
    all.array.rows = rows;
    return all.array;
}

static void check_result(const problem *p, const char *by, hst_array c, const real *a,
                         const real *b, const real *before) {
    const hst_gemm_options *o = &p->options;
    const int64_t m = p->shape[0], n = p->shape[1], k = p->shape[2];
    int wrong = 0;
    for (int64_t row = 0; row < c.rows; row++) {
        for (int64_t j = 0; j < n; j++) {
            real sum = 0, size = 0;
            for (int64_t l = 0; l < k; l++) {
                const real term =
                    a[row * k + l] * b[((p->is_packed ? 0 : row / m * k) + l) * n + j];
                sum += term, size += fabsl(term);
            }
            const real factor =
                o->alpha * (p->scales ? value_at(o->b_scales, 0, p->scales > 1 ? j : 0) : 1);
            const real kept = o->beta ? o->beta * before[row * n + j] : 0,
                       exact = factor * sum + kept;
            const real summing = (4 + sqrtl(k)) * 0x1p-24 * (fabsl(factor) * size + fabsl(kept));
            const real storing = ldexpl(fabsl(exact), -1 - formats[p->c].fraction_bits) + 0x1p-25;
            wrong += !(fabsl(value_at(c, row, j) - exact) <= summing + storing);
        }
    }
    CHECK(!wrong, "%s: %d wrong in %d x %d x %d, %s x %s to %s, by columns %d%d%d, packed %d", by,
          wrong, (int)m, (int)n, (int)k, hst_dtype_name(p->a), hst_dtype_name(p->b),
          hst_dtype_name(p->c), p->a_by_columns, p->b_by_columns, p->c_by_columns, p->is_packed);
}

static void check(problem p) {
    hst_gemm_options *o = &p.options;
    const int64_t m = p.shape[0], n = p.shape[1], k = p.shape[2];
    const guarded all_a = stack(&p, p.a, o->batch, m, k, p.a_by_columns);
    const guarded all_b = stack(&p, p.b, p.is_packed ? 1 : o->batch, k, n, p.b_by_columns);
    const guarded all_c = stack(&p, p.c, o->batch, m, n, p.c_by_columns);
    const guarded scales =
        place_filled(hst_vector(NULL, HST_FP32, p.scales > 1 ? n : 1), BEFORE_A_GUARD, ORDINARY);
    const hst_array a = first_of(all_a, m, &o->a_step), b = first_of(all_b, k, &o->b_step),
                    c = first_of(all_c, m, &o->c_step);
    if (p.scales) o->b_scales = scales.array;
    if (o->beta == 0) memset(c.data, 0xFF, formats[p.c].bytes); /* a NaN that must not be read */
    real *a_values = values_of(all_a.array), *b_values = values_of(all_b.array),
         *before = values_of(all_c.array);

    hst_packed *packed = p.is_packed ? hst_packed_new(b, p.a) : NULL;
    OK(p.is_packed ? hst_gemm_packed(c, a, packed, o) : hst_gemm(c, a, b, o));
    check_result(&p, "gemm", all_c.array, a_values, b_values, before);
    if (o->beta == 0 && m * n * k < 2000) {
        OK(hst_gemm_reference(c, a, b, o, HST_FP64, HST_NEAREST_EVEN));
        check_result(&p, "reference", all_c.array, a_values, b_values, before);
    }
    hst_packed_free(packed);
    free(a_values), free(b_values), free(before);
    discard(all_a), discard(all_b), discard(all_c), discard(scales);
}

/* Each pair of dtypes, shape and way for b to lie; the other choices are drawn at random. */
static void check_all(void) {
    for (int i = 0; i < 3 * 5 * 4 * COUNT_OF(shapes); i++) {
        const uint64_t dice = next_random();
        const bool is_plain = dice & 1;
        check((problem){
            .a = i % 3,
            .b = i / 3 % 5,
            .b_by_columns = i / 15 % 2,
            .is_packed = i / 30 % 2,
            .shape = shapes[i / 60],
            .c = is_plain ? HST_FP32 : (dice >> 32) % 3,
            .a_by_columns = dice >> 1 & 1,
            .c_by_columns = (dice >> 2 & 7) == 0,
            .padding = dice >> 5 & 1 ? 0 : 3,
            .scales = is_plain ? 0 : (int)((dice >> 40) % 3),
            .where = (dice >> 48) % PLACEMENTS,
            .options = {is_plain ? 1 : -0.75F, (float)(dice >> 6 & 3) / 2, dice >> 8 & 3 ? 1 : 2},
        });
    }
}

static void check_special_values(void) {
    const uint16_t two = 0x4000, three = 0x4040;
    float c = 1 + 0x1p-20F;
    hst_gemm_options add = hst_gemm_defaults();
    add.beta = 1;
    OK(hst_gemm(hst_vector(&c, HST_FP32, 1), hst_vector(&two, HST_BF16, 1),
                hst_vector(&three, HST_BF16, 1), &add));
    CHECK(c == 7 + 0x1p-20F, "beta lost bits: %a", c);

    /* An inf or a NaN reaches its own row and no other, even through the padding of an odd k. */
    enum { ROWS = 10, K = 3 };
    uint16_t a[ROWS][K], ones[K][K];
    float result[ROWS][K];
    for (int i = 0; i < ROWS * K; i++) a[i / K][i % K] = ones[i % K][i / K % K] = 0x3F80;
    a[1][0] = 0x7F80, a[3][0] = 0x7FC0;
    for (int rows = 4; rows <= ROWS; rows += 6) {
        OK(hst_gemm(hst_matrix(result, HST_FP32, rows, K), hst_matrix(a, HST_BF16, rows, K),
                    hst_matrix(ones, HST_BF16, K, K), NULL));
        CHECK(result[0][2] == 3 && isinf(result[1][2]) && result[2][2] == 3 && isnan(result[3][2]),
              "special values");
    }

    /* Every 8-bit code, as a weight by itself. */
    enum { CODES = 256 };
    static uint8_t codes[CODES][2];
    static float widened[CODES];
    for (int i = 0; i < CODES; i++) codes[i][0] = i;
    for (hst_dtype dtype = HST_E4M3; dtype <= HST_E5M2; dtype++) {
        OK(hst_gemm(hst_vector(widened, HST_FP32, CODES), hst_vector(ones, HST_BF16, 2),
                    hst_transposed(hst_matrix(codes, dtype, CODES, 2)), NULL));
        for (int i = 0; i < CODES; i++)
            CHECK(is_same(widened[i], decode(codes[i], dtype) + 0), "weight %#x", i);
    }

    const float tenth = 0.1F, one = 1;
    OK(hst_gemm_reference(hst_vector(&c, HST_FP32, 1), hst_vector(&tenth, HST_FP32, 1),
                          hst_vector(&one, HST_FP32, 1), NULL, HST_BF16, HST_TOWARD_ZERO));
    CHECK(c == 0x1.98p-4F, "truncation gave %a", c);
}

static void check_errors(void) {
    float x[64] = {0};
    const hst_array a = hst_matrix(x, HST_FP32, 2, 3), b = hst_matrix(x + 8, HST_FP32, 3, 4),
                    c = hst_matrix(x + 32, HST_FP32, 2, 4);
    FAILS(hst_gemm(c, b, a, NULL), "a 3 x 4 times b 2 x 3 does not give c 2 x 4");
    FAILS(hst_gemm(hst_matrix(x + 4, HST_FP32, 2, 4), a, b, NULL), "overlaps an input");
    FAILS(hst_gemm(c, hst_matrix(x, HST_E4M3, 2, 3), b, NULL), "cannot take e4m3");
    FAILS(hst_gemm(c, (hst_array){x, HST_FP32, 2, 3, 6, 2}, b, NULL), "one must be 1");
    FAILS(hst_gemm(c, a, b, &(hst_gemm_options){1, 0, 2, .c_step = 4}),
          "makes the results overlap");
    FAILS(hst_gemm(c, a, b, &(hst_gemm_options){1, 0, 1, .b_scales = hst_vector(x, HST_FP32, 3)}),
          "vector of 1 or 4");
    FAILS(hst_gemm(c, a, b,
                   &(hst_gemm_options){1, 0, 1, .b_scales = hst_vector(c.data, HST_FP32, 4)}),
          "overlaps");
    FAILS(hst_gemm((hst_array){x + 24, HST_FP32, 2, 4, 16, 1}, a, b,
                   &(hst_gemm_options){1, 0, 5, .c_step = 4}),
          "makes the results overlap");
    OK(hst_gemm((hst_array){x + 36, HST_FP32, 2, 4, 8, 1},
                (hst_array){x + 32, HST_FP32, 2, 3, 8, 1}, b,
                &(hst_gemm_options){1, 0, 2, 16, 0, 16}));
    hst_packed *packed = hst_packed_new(b, HST_BF16);
    FAILS(hst_gemm_packed(c, a, packed, NULL), "packed for bf16");
    hst_packed_free(packed);
}

int main(int argc, char **argv) {
    choose_instruction_set(argv[argc - 1]);
    check_all();
    check_special_values();
    check_errors();
    return finish();
}
