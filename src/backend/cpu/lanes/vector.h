/* What all CPU lane headers share. Each defines LANES, includes this, and adds what its
 * instruction set does better than plain C. */
#ifndef HST_LANES_VECTOR_H
#define HST_LANES_VECTOR_H

#include "base/base.h"

#define LANE_FN SCALAR_FN
/* Left rolled up, such a loop is one that the compiler turns into vector instructions. */
#define EACH_ELEMENT(i)                                                                            \
    _Pragma("GCC unroll 1") for (int i = 0; (i) < LANES; (i)++) // NOLINT(*-macro-parentheses)
#define UNROLL _Pragma("GCC unroll 16")

typedef float lane __attribute__((vector_size(4 * LANES)));
typedef uint32_t ulane __attribute__((vector_size(4 * LANES)));
typedef int32_t ilane __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

LANE_FN lane lane_of(float x) { return x - (lane){0}; } /* subtracting keeps -0 */
LANE_FN ulane ulane_of(uint32_t x) { return x + (ulane){0}; }
LANE_FN ulane lane_bits(lane x) { return (ulane)x; }
LANE_FN lane lane_from_bits(ulane x) { return (lane)x; }
LANE_FN lane lane_from_int(ulane x) { return __builtin_convertvector((ilane)x, lane); }
LANE_FN ulane lane_to_int(lane x) { return (ulane) __builtin_convertvector(x, ilane); }
LANE_FN lane lane_reciprocal(lane x) { return 1.0F / x; }

LANE_FN lane lane_from(const float values[LANES]) {
    lane x;
    __builtin_memcpy(&x, values, sizeof x);
    return x;
}

LANE_FN ulane lane_positions(void) {
    ulane positions;
    for (int i = 0; i < LANES; i++) positions[i] = i;
    return positions;
}

#endif
