/* Loads and stores: the only place where a dtype matters.
 *
 * The headers in this folder hold what a kernel does at one lane's worth of elements, so that CPU
 * loops and CUDA kernels differ only in how they walk. Each expects a lane header before it. `n`
 * is how many elements are left; past them a load gives zeros and a store writes nothing. */
#ifndef HST_BACKEND_SHARED_ACCESS_H
#define HST_BACKEND_SHARED_ACCESS_H

#include "backend/backend.h"

LANE_FN lane lane_load(buffer from, int64_t index, int64_t n) {
    if (from.dtype == HST_FP32) return load_floats((const float *)from.data + index, n);
    if (from.dtype == HST_BF16)
        return widen_bf16(load_halves((const uint16_t *)from.data + index, n));
    return widen_fp16(load_halves((const uint16_t *)from.data + index, n));
}

/* From any format narrower than fp32. An 8-bit one has its bits in the low byte. */
LANE_FN lane widen(halves bits, hst_dtype dtype) {
    if (dtype == HST_BF16) return widen_bf16(bits);
    if (dtype == HST_E4M3) return widen_fp16(e4m3_to_small_fp16(bits)) * 256.0F;
    return widen_fp16(dtype == HST_E5M2 ? e5m2_to_fp16(bits) : bits);
}

/* lane_load for the 8-bit formats too. */
LANE_FN lane load_weights(buffer from, int64_t index, int64_t n) {
    if (is_computable(from.dtype)) return lane_load(from, index, n);
    return widen(load_bytes((const uint8_t *)from.data + index, n), from.dtype);
}

LANE_FN void lane_store(buffer to, int64_t index, int64_t n, lane x) {
    if (to.dtype == HST_FP32)
        store_floats((float *)to.data + index, n, x);
    else if (to.dtype == HST_BF16)
        store_halves((uint16_t *)to.data + index, n, narrow_bf16(x));
    else
        store_halves((uint16_t *)to.data + index, n, narrow_fp16(x));
}

LANE_FN void sink_store(gradient_sink sink, int64_t index, int64_t n, lane x) {
    lane_store(sink.to, index, n, sink.accumulate ? x + lane_load(sink.to, index, n) : x);
}

/* What a store to a 16-bit dtype and a load back would give. */
LANE_FN lane lane_round(lane x, hst_dtype dtype) {
    return dtype == HST_BF16 ? widen_bf16(narrow_bf16(x)) : widen_fp16(narrow_fp16(x));
}

/* x in the first n lanes, and `filler` in the rest. */
LANE_FN lane first_lanes(lane x, int64_t n, float filler) {
    if (n >= LANES) return x;
    return lane_select(ulane_less(lane_positions(), ulane_of((uint32_t)max64(n, 0))), x,
                       lane_of(filler));
}

LANE_FN buffer buffer_of(const void *data, hst_dtype dtype) {
    buffer b = {(void *)data, dtype};
    return b;
}

LANE_FN buffer buffer_from(buffer whole, int64_t index) {
    return buffer_of(element_at(whole.data, whole.dtype, index), whole.dtype);
}

LANE_FN buffer matrix_at(matrix x, int64_t row, int64_t column) {
    return buffer_from(buffer_of(x.data, x.dtype), row * x.row_stride + column * x.column_stride);
}

LANE_FN float scalar_load(buffer from, int64_t index) { return lane_load(from, index, 1)[0]; }

#endif
