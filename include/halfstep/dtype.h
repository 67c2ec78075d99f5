/* Element types.
 *
 *   fp32  s eeeeeeee mmmmmmmmmmmmmmmmmmmmmmm   largest 3.4e38
 *   bf16  s eeeeeeee mmmmmmm                   largest 3.4e38
 *   fp16  s eeeee mmmmmmmmmm                   largest 65504
 *   e5m2  s eeeee mm                           largest 57344
 *   e4m3  s eeee mmm                           largest 448; has NaN, but no inf
 *
 * Arithmetic takes the first three. Tensors hold those and i32; casts take every type. */
#ifndef HALFSTEP_DTYPE_H
#define HALFSTEP_DTYPE_H

#include "status.h"

HST_BEGIN_DECLS

typedef enum {
    HST_FP32,
    HST_FP16,
    HST_BF16,
    HST_E4M3,
    HST_E5M2,
    HST_FP64,
    HST_U8,
    HST_I32,
    HST_U32,
    HST_I64,
    HST_DTYPE_COUNT
} hst_dtype;

/* Bytes per element; 0 for a value outside the enum. */
HST_API size_t hst_dtype_size(hst_dtype dtype);
HST_API const char *hst_dtype_name(hst_dtype dtype);
HST_API bool hst_dtype_is_float(hst_dtype dtype);
HST_API bool hst_dtype_is_reduced(hst_dtype dtype);      /* a float type narrower than fp32 */
HST_API double hst_dtype_memory_factor(hst_dtype dtype); /* its size over fp32's */

/* Ignores case and takes the usual spellings: "fp16", "float16", "half", "F16". */
HST_API hst_status hst_dtype_parse(const char *name, hst_dtype *dtype);

/* For an integer type the last three are 1, and i64's largest is rounded up to 2^63. */
typedef struct {
    double lowest, largest;
    double smallest_normal, smallest_subnormal;
    double epsilon; /* from 1 to the next value */
} hst_limits;

HST_API hst_limits hst_dtype_limits(hst_dtype dtype);

HST_END_DECLS
#endif
