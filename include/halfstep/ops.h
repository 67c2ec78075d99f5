/* Differentiable operations. A negative axis counts from the last.
 *
 * Under autocast the policy gives each op its dtype: see docs/numerics.md. Otherwise an op follows
 * its widest input, where a tensor of rank 0 does not count. To a policy, dense is "linear" and
 * causal_attention is "attention". */
#ifndef HALFSTEP_OPS_H
#define HALFSTEP_OPS_H

#include "tensor.h"

HST_BEGIN_DECLS

/* Views share their input's memory. Reshape copies if it must; one of its dims may be -1. A cast or
 * a dropout that has nothing to do is a view too. */
HST_API hst_tensor *hst_reshape(hst_tensor *x, hst_shape shape);
HST_API hst_tensor *hst_transpose(hst_tensor *x, int first_axis, int second_axis);
HST_API hst_tensor *hst_slice(hst_tensor *x, int axis, int64_t start, int64_t length);

/* Between float types, rounding to nearest-even. */
HST_API hst_tensor *hst_to(hst_tensor *x, hst_dtype dtype);

/* Elementwise, with NumPy's broadcasting. */
HST_API hst_tensor *hst_add(hst_tensor *a, hst_tensor *b);
HST_API hst_tensor *hst_sub(hst_tensor *a, hst_tensor *b);
HST_API hst_tensor *hst_mul(hst_tensor *a, hst_tensor *b);
HST_API hst_tensor *hst_div(hst_tensor *a, hst_tensor *b);
HST_API hst_tensor *hst_less(hst_tensor *a, hst_tensor *b); /* 1 or 0 */
HST_API hst_tensor *hst_where(hst_tensor *condition, hst_tensor *a, hst_tensor *b);
HST_API hst_tensor *hst_affine(hst_tensor *x, float factor, float offset);
HST_API hst_tensor *hst_exp(hst_tensor *x);
HST_API hst_tensor *hst_log(hst_tensor *x);
HST_API hst_tensor *hst_sqrt(hst_tensor *x);
HST_API hst_tensor *hst_sigmoid(hst_tensor *x);
HST_API hst_tensor *hst_gelu(hst_tensor *x); /* GPT-2's tanh form */
HST_API hst_tensor *hst_dropout(hst_tensor *x, float probability);

/* Along one axis, which stays with length 1. */
HST_API hst_tensor *hst_sum(hst_tensor *x, int axis);
HST_API hst_tensor *hst_mean(hst_tensor *x, int axis);
HST_API hst_tensor *hst_max(hst_tensor *x, int axis);

HST_API hst_tensor *hst_softmax(hst_tensor *x, int axis);
HST_API hst_tensor *hst_log_softmax(hst_tensor *x, int axis);

/* [..., m, k] times [..., k, n], with the same leading dims on both sides. */
HST_API hst_tensor *hst_matmul(hst_tensor *a, hst_tensor *b);

/* Rows of table [rows, width] at i32 indices [...], as [..., width]. */
HST_API hst_tensor *hst_embedding(hst_tensor *table, hst_tensor *indices);

/* x [..., in] times the transpose of weight [out, in], plus bias [out] (optional). */
HST_API hst_tensor *hst_linear(hst_tensor *x, hst_tensor *weight, hst_tensor *bias);

typedef enum { HST_IDENTITY, HST_GELU } hst_activation;

typedef struct {
    hst_activation activation;
    float dropout;
    hst_tensor *residual; /* optional, with the shape of the result */
} hst_dense_options;

/* residual + dropout(activation(linear(x, weight, bias))), in one pass. Zeroed options do nothing.
 */
HST_API hst_tensor *hst_dense(hst_tensor *x, hst_tensor *weight, hst_tensor *bias,
                              hst_dense_options options);

/* Over the last axis. The _to form rounds the result straight to `dtype`, which spares a pass when
 * a product comes next. */
HST_API hst_tensor *hst_layer_norm(hst_tensor *x, hst_tensor *weight, hst_tensor *bias,
                                   float epsilon);
HST_API hst_tensor *hst_layer_norm_to(hst_tensor *x, hst_tensor *weight, hst_tensor *bias,
                                      float epsilon, hst_dtype dtype);

/* Causal self-attention. qkv [batch, length, 3 * width] holds each position's query, key and value
 * side by side; the result is [batch, length, width]. Dropout acts on the attention weights. */
HST_API hst_tensor *hst_causal_attention(hst_tensor *qkv, int heads, float dropout);

/* The mean loss of logits [..., classes] against i32 labels [...]. */
HST_API hst_tensor *hst_cross_entropy(hst_tensor *logits, hst_tensor *labels);

/* cross_entropy(linear(x, weight), labels), holding only a bounded chunk of the logits at a time.
 */
HST_API hst_tensor *hst_linear_cross_entropy(hst_tensor *x, hst_tensor *weight, hst_tensor *labels);

HST_END_DECLS
#endif
