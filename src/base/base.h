/* Small helpers that every layer uses, CUDA kernels included. */
#ifndef HST_BASE_H
#define HST_BASE_H

#include <halfstep/dtype.h>

#ifdef __CUDACC__
#define SCALAR_FN static __host__ __device__ __forceinline__
#else
#define SCALAR_FN static inline __attribute__((always_inline, unused))
#endif

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { MESSAGE_BYTES = 512, CACHE_LINE = 64 };

SCALAR_FN int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
SCALAR_FN int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
SCALAR_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SCALAR_FN int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

SCALAR_FN int64_t element_bytes(hst_dtype dtype) {
    return dtype == HST_FP16 || dtype == HST_BF16 ? 2 : 4;
}

SCALAR_FN void *element_at(const void *data, hst_dtype dtype, int64_t index) {
    return (char *)data + index * element_bytes(dtype);
}

#endif
