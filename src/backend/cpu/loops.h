/* What the CPU loops share. They are compiled once per instruction set, with ISA_NAME defined. */
#ifndef HST_CPU_LOOPS_H
#define HST_CPU_LOOPS_H

#if defined(__AVX512F__)
#include "backend/cpu/lanes/avx512.h"
#elif defined(__AVX2__)
#include "backend/cpu/lanes/avx2.h"
#else
#include "backend/cpu/lanes/portable.h"
#endif

#include "backend/shared/access.h"

/* ISA(gemm) is hst_avx2_gemm, and so on. */
#define ISA_JOIN(isa, name) hst_##isa##_##name
#define ISA_EXPAND(isa, name) ISA_JOIN(isa, name)
#define ISA(name) ISA_EXPAND(ISA_NAME, name)

/* Steps i through [0, count) a lane at a time, with n the elements that are left. */
#define FOR_LANES(i, n, count) for (int64_t i = 0, n; ((n) = (count) - (i)) > 0; (i) += LANES)

/* Calls an inlined `function` with the dtype as its first argument and a constant, so that the
 * tests of it in loads and stores fold away. */
#define WITH_CONSTANT_DTYPE(dtype, function, ...)                                                  \
    ((dtype) == HST_BF16   ? function(HST_BF16, __VA_ARGS__)                                       \
     : (dtype) == HST_FP16 ? function(HST_FP16, __VA_ARGS__)                                       \
                           : function(HST_FP32, __VA_ARGS__))

LANE_FN void prefetch_run(buffer from, int64_t index, int64_t count) {
    const char *start = element_at(from.data, from.dtype, index);
    for (int64_t i = 0; i < count * element_bytes(from.dtype); i += CACHE_LINE)
        __builtin_prefetch(start + i);
}

/* Enough elements to be worth a task. */
enum { TASK_ELEMENTS = 8192 };

typedef struct {
    int64_t first, end;
} span;

LANE_FN span span_of(int64_t task, int64_t size, int64_t total) {
    return (span){task * size, min64((task + 1) * size, total)};
}

LANE_FN int64_t rows_per_task(int64_t width) { return ceil_div(TASK_ELEMENTS, width); }

/* Sums down the columns are made in parts, set by the shape alone so that the result does not
 * depend on the threads. Part p goes to row p of a scratch matrix. */
LANE_FN int64_t rows_per_part(int64_t rows, int64_t width) {
    enum { FEWEST_ROWS = 32, MOST_PARTS = 128 };
    return max64(max64(rows_per_task(width), FEWEST_ROWS), ceil_div(rows, MOST_PARTS));
}

void ISA(sum_parts)(hst_device *device, const float *parts, int64_t count, int64_t stride,
                    int64_t width, gradient_sink sink);

hst_status ISA(check_indices)(const int32_t *indices, int64_t count, int64_t limit);

#define DECLARE_KERNEL(name, arguments)                                                            \
    hst_status ISA(name)(hst_device * device, const arguments *a);
KERNELS(DECLARE_KERNEL)

#endif
