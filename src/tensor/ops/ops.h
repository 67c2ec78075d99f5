/* What the families of ops share.
 *
 * A primitive op has a derivative written in other ops. A fused op has kernels of its own both
 * ways, and beside them a plain definition in primitive ops, which runs when fusion is off and on
 * whatever the kernels do not take. */
#ifndef HST_OPS_H
#define HST_OPS_H

#include "tensor/tape.h"

static inline hst_tensor *saved(node *self, int index) {
    return hst_handle(hst_saved(self, index));
}

static inline bool is_empty(const tensor *x) { return hst_element_count(x->shape) == 0; }

/* Whether to run the kernels. They take no empty input, keep each gradient in its value's dtype,
 * and always sum in fp32. */
static inline bool is_fused(const op *call) {
    for (int i = 0; i < call->kind->inputs; i++) {
        const tensor *x = call->in[i];
        if (x && (is_empty(x) || (x->node && x->node->gradient.dtype != x->dtype))) return false;
    }
    const modes *m = &call->context->modes;
    return m->fusion && !m->has_fp32_gradients && !m->has_narrow_sums;
}

/* Has the products inside a plain definition run in the op's dtype. */
static inline void multiply_in(const op *call) {
    call->context->modes.policy = &call->context->policies[call->dtype];
}

/* hst_dropout with a mask that has been drawn already. */
hst_tensor *hst_masked(hst_tensor *x, dropout_mask mask);

/* The element of each row of x [..., classes] that labels [...] name. */
hst_tensor *hst_pick(hst_tensor *x, hst_tensor *labels);

/* False, with the error set, unless `weight` is [out, in] for x [..., in]. */
bool hst_check_weight(const op *call, const tensor *x, const tensor *weight);

/* hst_values for a product, which takes a trained parameter's working copy if it has one. */
tensor *hst_operand(const tensor *x, hst_dtype dtype);

/* A contiguous tensor as a matrix, with its last axis as the columns. */
static inline matrix matrix_of(const tensor *x) {
    return (matrix){data_of(x), x->dtype, last_dim(x), 1, 0};
}

static inline matrix transposed(matrix x) {
    return (matrix){x.data, x.dtype, x.column_stride, x.row_stride, x.batch_stride};
}

/* Runs `product` into a contiguous sink, if there is one. */
void hst_product_into(hst_context *context, gemm_args product, gradient_sink sink);

#endif
