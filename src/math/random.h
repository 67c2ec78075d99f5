/* Random lanes. Element i of a tensor gets a hash of (key, i), the same on every backend. */
#ifndef HST_MATH_RANDOM_H
#define HST_MATH_RANDOM_H

#include "math/elementary.h"

/* Rounds of xor-shift and multiply, with MurmurHash3's constants, and half of the key entering at
 * each of two depths so that one key's sequence is no shift of another's. */
LANE_FN ulane random_bits(uint64_t key, int64_t first) {
    ulane low = lane_positions() + (uint32_t)first;
    uint32_t high = (uint32_t)(key >> 32) + (uint32_t)((uint64_t)first >> 32) * 0x9E3779B9U;
    lane_mask wrapped = ulane_less(low, ulane_of((uint32_t)first));
    ulane x = (low + (uint32_t)key) * 0x9E3779B9U;
    x = x ^ (x >> 16U) ^ ulane_select(wrapped, ulane_of(high + 0x9E3779B9U), ulane_of(high));
    x = x * 0x85EBCA6BU;
    x = (x ^ (x >> 13U)) * 0xC2B2AE35U;
    return x ^ (x >> 16U);
}

/* In the open interval (0, 1). */
LANE_FN lane uniform_from(ulane bits) { return (lane_from_int(bits >> 9U) + 0.5F) * 0x1p-23F; }
LANE_FN lane random_uniform(uint64_t key, int64_t first) {
    return uniform_from(random_bits(key, first));
}

/* Box and Muller. The sine over half a turn has the same distribution as over a whole one. */
LANE_FN lane random_normal(uint64_t key, int64_t first) {
    lane radius = lane_sqrt(-2.0F * lane_log(random_uniform(key, first)));
    lane angle = (random_uniform(~key, first) - 0.5F) * 3.14159265F, a2 = angle * angle;
    lane series = 1.0F - a2 * (1.0F / 72) * (1.0F - a2 * (1.0F / 110));
    series = 1.0F - a2 * (1.0F / 20) * (1.0F - a2 * (1.0F / 42) * series);
    return radius * angle * (1.0F - a2 * (1.0F / 6) * series);
}

/* 0 with the given probability, and otherwise the factor that keeps the mean. */
LANE_FN lane dropout_factor(uint64_t key, int64_t first, float probability) {
    ulane threshold = ulane_of((uint32_t)(probability * 0x1p32F));
    return lane_select(ulane_less(random_bits(key, first), threshold), lane_of(0),
                       lane_of(1.0F / (1.0F - probability)));
}

#endif
