/* Element types.
 *
 *   fp32  s eeeeeeee mmmmmmmmmmmmmmmmmmmmmmm   largest 3.4e38, 7 digits
 *   bf16  s eeeeeeee mmmmmmm                   largest 3.4e38, 2 digits
 *   fp16  s eeeee mmmmmmmmmm                   largest 65504,  3 digits
 */
#ifndef HALFSTEP_DTYPE_H
#define HALFSTEP_DTYPE_H

#include "status.h"

HST_BEGIN_DECLS

typedef enum { HST_FP32, HST_FP16, HST_BF16, HST_I32, HST_DTYPE_COUNT } hst_dtype;

/* Bytes per element; 0 for a value outside the enum. */
HST_API size_t hst_dtype_size(hst_dtype dtype);
HST_API const char *hst_dtype_name(hst_dtype dtype);
HST_API bool hst_dtype_is_float(hst_dtype dtype);

/* Ignores case and takes the usual spellings: "fp16", "float16", "half", "F16". */
HST_API hst_status hst_dtype_parse(const char *name, hst_dtype *dtype);

HST_END_DECLS
#endif
