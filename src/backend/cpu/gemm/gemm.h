/* What the two drivers of a product share. */
#ifndef HST_CPU_GEMM_GEMM_H
#define HST_CPU_GEMM_GEMM_H

#include "backend/cpu/gemm/tile.h"

/* Up to this many rows, the time goes into reading b, and packing it would only add to that. */
enum { SKINNY_ROWS = 8 };

/* Some rows of a, or columns of b, over a stretch of k. */
LANE_FN operand operand_at(const matrix *x, int64_t batch, bool is_left, span lines, span k) {
    const int64_t stride = is_left ? x->row_stride : x->column_stride;
    const int64_t k_stride = is_left ? x->column_stride : x->row_stride;
    const int64_t first = batch * x->batch_stride + lines.first * stride + k.first * k_stride;
    return (operand){buffer_from(buffer_of(x->data, x->dtype), first), lines.end - lines.first,
                     k.end - k.first, stride, k_stride};
}

/* Takes finished sums through the epilogue to c, where they start at `index` and in `column`. */
void ISA(finish_sums)(const gemm_args *g, const product *sums, int64_t index, int64_t column);

hst_status ISA(skinny_gemm)(hst_device *device, const gemm_args *g);

#endif
