/* Matrix products, summed in fp32: c = alpha * a * b + beta * c.
 *
 *   hst_array weights = hst_matrix(w, HST_BF16, outputs, inputs);
 *   hst_gemm(hst_matrix(y, HST_FP32, rows, outputs), hst_matrix(x, HST_BF16, rows, inputs),
 *            hst_transposed(weights), NULL);
 *
 * a [m, k] and c [m, n] are fp32, fp16 or bf16. b [k, n] is one of those, e4m3 or e5m2. In each,
 * one of the two strides is 1, and c overlaps neither of the others. */
#ifndef HALFSTEP_GEMM_H
#define HALFSTEP_GEMM_H

#include "cast.h"

HST_BEGIN_DECLS

typedef struct {
    float alpha;
    float beta; /* at 0, c is not read */
    int64_t batch;
    int64_t a_step, b_step, c_step; /* elements from one matrix of the batch to the next */
    /* Optional: an fp32 vector of one factor for all of b, or one for each of its columns. Those
     * are hst_quantize's scales, for weights [n, k] that are passed transposed. */
    hst_array b_scales;
} hst_gemm_options;

/* alpha 1, beta 0, a batch of 1: what NULL options mean. */
HST_API hst_gemm_options hst_gemm_defaults(void);

HST_API hst_status hst_gemm(hst_array c, hst_array a, hst_array b, const hst_gemm_options *options);

/* A copy of b, of about the same size, in the order that products with an a of `a_dtype` read it.
 * Any number of threads can use it at once, on b's device or another of the same kind. */
typedef struct hst_packed hst_packed;

HST_API hst_packed *hst_packed_new(hst_array b, hst_dtype a_dtype);
HST_API void hst_packed_free(hst_packed *packed);
HST_API hst_status hst_gemm_packed(hst_array c, hst_array a, const hst_packed *b,
                                   const hst_gemm_options *options);

/* For checking other kernels against: plain loops on the CPU, summed in fp64, on any float types.
 * Each element of a and b is first rounded to `format`; HST_FP64 leaves them as they are. */
HST_API hst_status hst_gemm_reference(hst_array c, hst_array a, hst_array b,
                                      const hst_gemm_options *options, hst_dtype format,
                                      hst_rounding rounding);

HST_END_DECLS
#endif
