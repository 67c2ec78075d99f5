/* What the CPU loops share. They are compiled once per instruction set, with ISA_NAME defined. */
#ifndef HST_CPU_LOOPS_H
#define HST_CPU_LOOPS_H

#if defined(ISA_portable)
#include "backend/cpu/lanes/portable.h"
#elif defined(__AVX512F__)
#include "backend/cpu/lanes/avx512.h"
#elif defined(__AVX2__)
#include "backend/cpu/lanes/avx2.h"
#else
#include "backend/cpu/lanes/neon.h"
#endif

#ifndef HAS_PAIR_DOT
#define HAS_PAIR_DOT 0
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

LANE_FN void copy_strided(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                          int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++, to += to_stride * size, from += from_stride * size) {
        UNROLL
        for (int64_t candidate = 1; candidate <= 8; candidate *= 2)
            if (size == candidate) __builtin_memcpy(to, from, candidate);
    }
}

/* How far ahead of a plain pass over memory to prefetch, in bytes. */
enum { READ_AHEAD = 2048 };

LANE_FN void prefetch_run(buffer from, int64_t index, int64_t count) {
    const char *start = element_at(from.data, from.dtype, index);
    for (int64_t i = 0; i < count * element_bytes(from.dtype); i += CACHE_LINE)
        __builtin_prefetch(start + i);
}

/* Enough elements to be worth a task, and the same for a loop that does little but move them. */
enum { TASK_ELEMENTS = 8192, LIGHT_TASK_ELEMENTS = 32768 };

typedef struct {
    int64_t first, end;
} span;

LANE_FN span span_of(int64_t task, int64_t size, int64_t total) {
    return (span){task * size, min64((task + 1) * size, total)};
}

/* The columns of one row that lie in a stretch of the elements in row-major order. */
LANE_FN span columns_within(span elements, int64_t row, int64_t width) {
    return (span){max64(elements.first - row * width, 0), min64(elements.end - row * width, width)};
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

float ISA(fold_run)(fold_op op, buffer x, buffer y, float factor, int64_t count);

hst_status ISA(pack_weights)(hst_device *device, const gemm_args *g, packed_weights *packed);

hst_status ISA(check_indices)(const int32_t *indices, int64_t count, int64_t limit);

#define DECLARE_KERNEL(name, arguments)                                                            \
    hst_status ISA(name)(hst_device * device, const arguments *a);
KERNELS(DECLARE_KERNEL)

#endif
