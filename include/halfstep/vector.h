/* Vector operations on arrays of fp32, fp16 and bf16, in any mix. They compute in fp32.
 *
 *   double norm;
 *   hst_norm(hst_vector(gradients, HST_BF16, n), &norm);
 *   hst_axpy(hst_vector(sums, HST_FP32, n), 1 / norm, hst_vector(gradients, HST_BF16, n));
 */
#ifndef HALFSTEP_VECTOR_H
#define HALFSTEP_VECTOR_H

#include "array.h"

HST_BEGIN_DECLS

/* Over all the elements, with short runs summed in fp32 and those in fp64. Of no elements: 0. */
HST_API hst_status hst_dot(hst_array x, hst_array y, double *result);
HST_API hst_status hst_norm(hst_array x, double *result); /* L2; right for any finite values */
HST_API hst_status hst_total(hst_array x, double *result);
HST_API hst_status hst_largest_magnitude(hst_array x, double *result); /* NaN if any is */
HST_API hst_status hst_all_finite(hst_array x, bool *result);

/* These give the same bits on every CPU. */
HST_API hst_status hst_axpy(hst_array y, float alpha, hst_array x); /* y += alpha * x */
HST_API hst_status hst_array_add(hst_array out, hst_array x, hst_array y);
HST_API hst_status hst_array_mul(hst_array out, hst_array x, hst_array y);
HST_API hst_status hst_array_scale(hst_array out, float alpha, hst_array x);

HST_END_DECLS
#endif
