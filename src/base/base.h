/* Small helpers that every layer uses, CUDA kernels included. */
#ifndef HST_BASE_H
#define HST_BASE_H

#include <float.h>
#include <halfstep/dtype.h>

#ifdef __CUDACC__
#define SCALAR_FN static __host__ __device__ __forceinline__
#elif defined(__OPTIMIZE__)
#define SCALAR_FN static inline __attribute__((always_inline, unused))
#else /* with nothing folded away, inlining every case would overflow the stack */
#define SCALAR_FN static inline __attribute__((unused))
#endif

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

enum { MESSAGE_BYTES = 512, CACHE_LINE = 64 };

SCALAR_FN int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
SCALAR_FN int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
SCALAR_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SCALAR_FN int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* These follow the order of hst_dtype. */
SCALAR_FN bool is_computable(hst_dtype dtype) { return (unsigned)dtype <= HST_BF16; }
SCALAR_FN bool fits_fp32(hst_dtype dtype) { return (unsigned)dtype <= HST_E5M2; }
SCALAR_FN bool is_integer(hst_dtype dtype) { return dtype >= HST_U8; }

SCALAR_FN int64_t element_bytes(hst_dtype dtype) {
    if (dtype == HST_FP16 || dtype == HST_BF16) return 2;
    if (dtype == HST_FP32 || dtype == HST_I32 || dtype == HST_U32) return 4;
    return dtype == HST_FP64 || dtype == HST_I64 ? 8 : 1;
}

SCALAR_FN hst_limits limits_from(double lowest, double largest, double smallest_normal,
                                 double epsilon) {
    const hst_limits limits = {lowest, largest, smallest_normal, smallest_normal * epsilon,
                               epsilon};
    return limits;
}

SCALAR_FN hst_limits limits_of(hst_dtype dtype) {
    switch (dtype) {
    case HST_FP32: return limits_from(-FLT_MAX, FLT_MAX, FLT_MIN, FLT_EPSILON);
    case HST_FP16: return limits_from(-65504, 65504, 0x1p-14, 0x1p-10);
    case HST_BF16: return limits_from(-0x1.FEp127, 0x1.FEp127, FLT_MIN, 0x1p-7);
    case HST_E4M3: return limits_from(-448, 448, 0x1p-6, 0x1p-3);
    case HST_E5M2: return limits_from(-57344, 57344, 0x1p-14, 0x1p-2);
    case HST_FP64: return limits_from(-DBL_MAX, DBL_MAX, DBL_MIN, DBL_EPSILON);
    case HST_U8: return limits_from(0, UINT8_MAX, 1, 1);
    case HST_I32: return limits_from(INT32_MIN, INT32_MAX, 1, 1);
    case HST_U32: return limits_from(0, UINT32_MAX, 1, 1);
    case HST_I64: return limits_from(-0x1p63, 0x1p63, 1, 1);
    default: return limits_from(0, 0, 0, 0);
    }
}

SCALAR_FN void *element_at(const void *data, hst_dtype dtype, int64_t index) {
    return (char *)data + index * element_bytes(dtype);
}

#endif
