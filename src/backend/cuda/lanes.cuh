/* The lane header for CUDA. A lane is four values in one thread, so that it loads 16 bytes at once.
 */
#ifndef HST_CUDA_LANES_CUH
#define HST_CUDA_LANES_CUH

#include "base/base.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define LANE_FN static __device__ __forceinline__
#define UNROLL _Pragma("unroll")

#define EACH_ELEMENT(i)                                                                            \
    UNROLL                                                                                         \
    for (int i = 0; i < LANES; i++)

constexpr int LANES = 4;

/* As the count of elements left, vouches that the lane is whole and aligned: one instruction. */
constexpr int64_t WHOLE = INT64_MAX;

template <typename T> struct quad {
    T values[LANES];
    __device__ __forceinline__ T &operator[](int i) { return values[i]; }
    __device__ __forceinline__ T operator[](int i) const { return values[i]; }
};

using lane = quad<float>;
using ulane = quad<uint32_t>;
using lane_mask = quad<bool>;
/* Four 16-bit values. The operators work on both in each word at once, so must not carry between
 * them. */
struct alignas(8) halves {
    uint32_t x, y;
};

LANE_FN halves operator+(halves a, halves b) { return {a.x + b.x, a.y + b.y}; }
LANE_FN halves operator|(halves a, halves b) { return {a.x | b.x, a.y | b.y}; }
LANE_FN halves operator+(halves a, uint32_t b) { return a + halves{b * 0x10001, b * 0x10001}; }
LANE_FN halves operator&(halves a, uint32_t b) { return {a.x & b * 0x10001, a.y & b * 0x10001}; }
LANE_FN halves operator<<(halves a, int places) { return {a.x << places, a.y << places}; }

template <typename F> LANE_FN auto each(F f) {
    return quad<decltype(f(0))>{{f(0), f(1), f(2), f(3)}};
}

#define LANE_OPERATOR(T, op)                                                                       \
    LANE_FN quad<T> operator op(quad<T> a, quad<T> b) {                                            \
        return each([&](int i) { return a[i] op b[i]; });                                          \
    }                                                                                              \
    LANE_FN quad<T> operator op(quad<T> a, T b) {                                                  \
        return each([&](int i) { return a[i] op b; });                                             \
    }                                                                                              \
    LANE_FN quad<T> operator op(T a, quad<T> b) {                                                  \
        return each([&](int i) { return a op b[i]; });                                             \
    }

LANE_OPERATOR(float, +)
LANE_OPERATOR(float, -)
LANE_OPERATOR(float, *)
LANE_OPERATOR(float, /)
LANE_OPERATOR(uint32_t, +)
LANE_OPERATOR(uint32_t, -)
LANE_OPERATOR(uint32_t, *)
LANE_OPERATOR(uint32_t, |)
LANE_OPERATOR(uint32_t, &)
LANE_OPERATOR(uint32_t, ^)
LANE_OPERATOR(uint32_t, <<)
LANE_OPERATOR(uint32_t, >>)

#define LANEWISE(expression)                                                                       \
    {                                                                                              \
        return each([&](int i) { return (expression); });                                          \
    }

// clang-format off
LANE_FN lane operator-(lane x) LANEWISE(-x[i])
LANE_FN lane lane_of(float x) LANEWISE(x)
LANE_FN ulane ulane_of(uint32_t x) LANEWISE(x)
LANE_FN ulane lane_positions() LANEWISE((uint32_t)i)
LANE_FN ulane lane_bits(lane x) LANEWISE(__float_as_uint(x[i]))
LANE_FN lane lane_from_bits(ulane x) LANEWISE(__uint_as_float(x[i]))
LANE_FN lane lane_from_int(ulane x) LANEWISE((float)(int32_t)x[i])
LANE_FN ulane lane_to_int(lane x) LANEWISE((uint32_t)(int32_t)x[i])
LANE_FN lane lane_from(const float *values) LANEWISE(values[i])
LANE_FN ulane ulane_max(ulane a, ulane b) LANEWISE(max(a[i], b[i]))
LANE_FN lane lane_fma(lane a, lane b, lane c) LANEWISE(fmaf(a[i], b[i], c[i]))
LANE_FN lane lane_sqrt(lane x) LANEWISE(sqrtf(x[i]))
LANE_FN lane lane_min(lane a, lane b) LANEWISE(a[i] < b[i] ? a[i] : b[i])
LANE_FN lane lane_max(lane a, lane b) LANEWISE(a[i] > b[i] ? a[i] : b[i])
LANE_FN lane_mask lane_less(lane a, lane b) LANEWISE(a[i] < b[i])
LANE_FN lane_mask lane_equal(lane a, lane b) LANEWISE(a[i] == b[i])
LANE_FN lane_mask ulane_less(ulane a, ulane b) LANEWISE(a[i] < b[i])
LANE_FN lane lane_select(lane_mask m, lane yes, lane no) LANEWISE(m[i] ? yes[i] : no[i])
LANE_FN ulane ulane_select(lane_mask m, ulane yes, ulane no) LANEWISE(m[i] ? yes[i] : no[i])
    // clang-format on

    LANE_FN float lane_sum(lane x) {
    return (x[0] + x[2]) + (x[1] + x[3]);
}
LANE_FN float lane_largest(lane x) { return fmaxf(fmaxf(x[0], x[2]), fmaxf(x[1], x[3])); }

/* These two are single instructions, good to two units of the last place. */
LANE_FN lane lane_exp2(lane x) {
    UNROLL
    for (float &value : x.values) asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return x;
}

LANE_FN lane lane_reciprocal(lane x) {
    UNROLL
    for (float &value : x.values) asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return x;
}

LANE_FN lane load_floats(const float *from, int64_t n) {
    if (n != WHOLE) return each([&](int i) { return i < n ? from[i] : 0.0F; });
    const float4 x = *(const float4 *)from;
    return {{x.x, x.y, x.z, x.w}};
}

LANE_FN halves low_halves(ulane x) { return {x[0] | x[1] << 16, x[2] | x[3] << 16}; }

LANE_FN ulane whole_words(halves x) { return {{x.x & 0xFFFF, x.x >> 16, x.y & 0xFFFF, x.y >> 16}}; }

LANE_FN halves load_halves(const uint16_t *from, int64_t n) {
    if (n == WHOLE) return *(const halves *)from;
    return low_halves(each([&](int i) { return i < n ? (uint32_t)from[i] : 0U; }));
}

LANE_FN halves load_bytes(const uint8_t *from, int64_t n) {
    if (n != WHOLE) return low_halves(each([&](int i) { return i < n ? (uint32_t)from[i] : 0U; }));
    const uchar4 x = *(const uchar4 *)from;
    return low_halves({{x.x, x.y, x.z, x.w}});
}

LANE_FN void store_bytes(uint8_t *to, int64_t n, ulane x) {
    if (n == WHOLE) {
        *(uchar4 *)to = make_uchar4(x[0], x[1], x[2], x[3]);
        return;
    }
    UNROLL
    for (int i = 0; i < LANES; i++)
        if (i < n) to[i] = x[i];
}

LANE_FN void store_floats(float *to, int64_t n, lane x) {
    if (n == WHOLE) {
        *(float4 *)to = {x[0], x[1], x[2], x[3]};
        return;
    }
    UNROLL
    for (int i = 0; i < LANES; i++)
        if (i < n) to[i] = x[i];
}

LANE_FN void store_halves(uint16_t *to, int64_t n, halves x) {
    if (n == WHOLE) {
        *(halves *)to = x;
        return;
    }
    UNROLL
    for (int i = 0; i < LANES; i++)
        if (i < n) to[i] = (uint16_t)((i < 2 ? x.x : x.y) >> i % 2 * 16);
}

template <typename To, typename From> LANE_FN To bit_cast(From from) {
    To to;
    memcpy((void *)&to, &from, sizeof to);
    return to;
}

LANE_FN lane widen_bf16(halves x) {
    return lane_from_bits({{x.x << 16, x.x & 0xFFFF0000U, x.y << 16, x.y & 0xFFFF0000U}});
}

LANE_FN lane widen_fp16(halves x) {
    const float2 low = __half22float2(bit_cast<__half2>(x.x)),
                 high = __half22float2(bit_cast<__half2>(x.y));
    return {{low.x, low.y, high.x, high.y}};
}

LANE_FN halves narrow_bf16(lane x) {
    return {bit_cast<uint32_t>(__floats2bfloat162_rn(x[0], x[1])),
            bit_cast<uint32_t>(__floats2bfloat162_rn(x[2], x[3]))};
}

LANE_FN halves narrow_fp16(lane x) {
    return {bit_cast<uint32_t>(__floats2half2_rn(x[0], x[1])),
            bit_cast<uint32_t>(__floats2half2_rn(x[2], x[3]))};
}

#include "math/round.h"

#endif
