/* Every cast and vector operation, from one table: around the vector width, strided, in place,
 * unaligned, against unreadable pages and on special values. */
#include "guarded.h"

typedef struct {
    hst_array out, x, y;
    hst_cast_options options;
    double number; /* a fold's result */
} call;

#define ALPHA 0.3F

static hst_status run_cast(call *c) { return hst_cast(c->out, c->x, &c->options); }
static hst_status run_add(call *c) { return hst_array_add(c->out, c->x, c->y); }
static hst_status run_mul(call *c) { return hst_array_mul(c->out, c->x, c->y); }
static hst_status run_scale(call *c) { return hst_array_scale(c->out, ALPHA, c->x); }
static hst_status run_axpy(call *c) { return hst_axpy(c->y, ALPHA, c->x); }
static hst_status run_dot(call *c) { return hst_dot(c->x, c->y, &c->number); }
static hst_status run_total(call *c) { return hst_total(c->x, &c->number); }
static hst_status run_largest(call *c) { return hst_largest_magnitude(c->x, &c->number); }

static hst_status run_norm(call *c) {
    const hst_status status = hst_norm(c->x, &c->number);
    c->number *= c->number;
    return status;
}

static hst_status run_finite(call *c) {
    bool all = false;
    const hst_status status = hst_all_finite(c->x, &all);
    c->number = !all;
    return status;
}

static real in_fp32(real x) { return round_to(x, HST_FP32, nearbyintl, false); }

// clang-format off
static real same(real x, real y) { return (void)y, x; }
static real sum(real x, real y) { return in_fp32(x + y); }
static real product(real x, real y) { return in_fp32(x * y); }
static real scaled(real x, real y) { return (void)y, in_fp32(ALPHA * x); }
static real scaled_sum(real x, real y) { return in_fp32(in_fp32(ALPHA * x) + y); }
static real square(real x, real y) { return (void)y, x * x; }
static real size(real x, real y) { return (void)y, fabsl(x); }
static real non_finite(real x, real y) { return (void)y, !isfinite(x); }
// clang-format on

typedef enum { INTO_OUT, INTO_Y, SUMMED, LARGEST } result_kind;

typedef struct {
    const char *name;
    hst_status (*run)(call *);
    real (*expected)(real x, real y); /* each element, before it is rounded or folded */
    result_kind result;
    filling values;
    hst_cast_options options;
} kernel;

static const kernel kernels[] = {
    {"cast", run_cast, same, INTO_OUT, ANY_BITS},
    {"cast ordinary values", run_cast, same, INTO_OUT, ORDINARY},
    {"cast toward zero", run_cast, same, INTO_OUT, ANY_BITS, {HST_TOWARD_ZERO}},
    {"cast stochastically", run_cast, same, INTO_OUT, ANY_BITS, {HST_STOCHASTIC}},
    {"cast saturating", run_cast, same, INTO_OUT, ANY_BITS, {.saturate = true}},
    {"add", run_add, sum, INTO_OUT, ANY_BITS},
    {"mul", run_mul, product, INTO_OUT, ANY_BITS},
    {"scale", run_scale, scaled, INTO_OUT, ANY_BITS},
    {"axpy", run_axpy, scaled_sum, INTO_Y, ANY_BITS},
    {"dot", run_dot, product, SUMMED, ORDINARY},
    {"total", run_total, same, SUMMED, ORDINARY},
    {"norm", run_norm, square, SUMMED, ORDINARY},
    {"norm of anything", run_norm, square, SUMMED, ANY_BITS},
    {"largest_magnitude", run_largest, size, LARGEST, ANY_BITS},
    {"all_finite", run_finite, non_finite, LARGEST, ANY_BITS},
};

/* Rows, columns, and the two strides of the output and of the inputs. */
static const int64_t layouts[][6] = {
    {1, 0, 0, 1, 0, 1},       {1, 1, 1, 1, 1, 1},    {1, 3, 3, 1, 3, 1},    {1, 4, 4, 1, 4, 1},
    {1, 7, 7, 1, 7, 1},       {1, 8, 8, 1, 8, 1},    {1, 9, 9, 1, 9, 1},    {1, 15, 15, 1, 15, 1},
    {1, 16, 16, 1, 16, 1},    {1, 17, 17, 1, 17, 1}, {1, 31, 31, 1, 31, 1}, {1, 33, 33, 1, 33, 1},
    {1, 129, 129, 1, 129, 1}, {3, 21, 21, 1, 21, 1}, {3, 21, 24, 1, 30, 1}, {5, 9, 1, 7, 9, 1},
    {5, 9, 1, 5, 1, 5},       {1, 300, 0, 2, 0, 3},  {19, 1, 2, 1, 1, 1},
};

static bool is_right(const kernel *k, real actual, real exact, hst_dtype dtype) {
    const hst_cast_options *o = &k->options;
    if (o->rounding != HST_STOCHASTIC)
        return is_same(actual,
                       round_to(exact, dtype, o->rounding ? truncl : nearbyintl, o->saturate));
    return is_same(actual, round_to(exact, dtype, floorl, false)) ||
           is_same(actual, round_to(exact, dtype, ceill, false));
}

static void check_elements(const kernel *k, const call *c, hst_status status, const real *x,
                           const real *y) {
    const hst_array out = k->result == INTO_Y ? c->y : c->out;
    bool surely_fits = true, may_fit = true;
    int64_t wrong = -1;
    for (int64_t i = 0; i < out.rows * out.columns; i++) {
        const real exact = k->expected(x[i], y[i]),
                   actual = value_at(out, i / out.columns, i % out.columns);
        if (!is_right(k, actual, exact, out.dtype)) wrong = i;
        surely_fits &= exact >= formats[out.dtype].lowest && exact <= formats[out.dtype].largest;
        may_fit &= fabsl(actual - exact) < 1;
    }
    CHECK(wrong < 0, "%s, %s to %s: %La gave %La", k->name, hst_dtype_name(c->x.dtype),
          hst_dtype_name(out.dtype), x[wrong],
          value_at(out, wrong / out.columns, wrong % out.columns));
    const bool can_fail = !formats[out.dtype].exponent_bits && !k->options.saturate;
    CHECK(status == HST_OK ? !can_fail || may_fit : can_fail && !surely_fits,
          "%s, %s to %s: status %d", k->name, hst_dtype_name(c->x.dtype), hst_dtype_name(out.dtype),
          status);
}

static void check_fold(const kernel *k, const call *c, const real *x, const real *y) {
    const int64_t count = c->x.rows * c->x.columns;
    real expected = 0, scale = 0;
    for (int64_t i = 0; i < count; i++) {
        const real term = k->expected(x[i], y[i]);
        expected = k->result == SUMMED              ? expected + term
                   : isnan(term) || term > expected ? term
                                                    : expected;
        if (k->result == SUMMED) scale += fabsl(term);
    }
    CHECK(is_same(c->number, expected) ||
              fabsl(c->number - expected) <= (2 + sqrtl(count)) * 0x1p-24 * scale,
          "%s of %d %s: %a, not %La", k->name, (int)count, hst_dtype_name(c->x.dtype), c->number,
          expected);
}

static void check(const kernel *k, hst_dtype from, hst_dtype to, const int64_t *l, placement where,
                  bool in_place) {
    const guarded x =
        place_filled((hst_array){NULL, from, l[0], l[1], l[4], l[5]}, where, k->values);
    const guarded y = place_filled((hst_array){NULL, to, l[0], l[1], l[4], l[5]}, where, k->values);
    const guarded out = place((hst_array){NULL, to, l[0], l[1], l[2], l[3]}, where);
    real *x_values = values_of(x.array), *y_values = values_of(y.array);
    call c = {in_place ? x.array : out.array, x.array, y.array, k->options};
    c.out.dtype = to;
    const hst_status status = k->run(&c);
    if (k->result >= SUMMED) {
        OK(status);
        check_fold(k, &c, x_values, y_values);
    } else {
        check_elements(k, &c, status, x_values, y_values);
    }
    free(x_values), free(y_values);
    discard(x), discard(y), discard(out);
}

int main(int argc, char **argv) {
    choose_instruction_set(argv[argc - 1]);
    int turn = 0;
    for (const kernel *k = kernels; k < kernels + COUNT_OF(kernels); k++) {
        const hst_dtype end = k->run == run_cast ? HST_DTYPE_COUNT : HST_BF16 + 1;
        for (hst_dtype from = 0; from < end; from++) {
            for (hst_dtype to = 0; to < end; to++) {
                for (int i = 0; i < COUNT_OF(layouts); i++) {
                    check(k, from, to, layouts[i], BEFORE_A_GUARD, false);
                    check(k, from, to, layouts[i], turn++ % 3 ? AT_AN_ODD_ADDRESS : AFTER_A_GUARD,
                          formats[from].bytes == formats[to].bytes && k->result == INTO_OUT);
                }
            }
            /* Long enough for several tasks. */
            check(k, from, HST_BF16, (int64_t[]){2, 20001, 20005, 1, 20001, 1}, BEFORE_A_GUARD,
                  false);
        }
    }
    return finish();
}
