/* Comparisons and partial loads for instruction sets without mask registers. */
#ifndef HST_LANES_UNMASKED_H
#define HST_LANES_UNMASKED_H

#include <string.h>

typedef ilane lane_mask;

LANE_FN lane_mask lane_less(lane a, lane b) { return a < b; }
LANE_FN lane_mask lane_equal(lane a, lane b) { return a == b; }
LANE_FN lane_mask ulane_less(ulane a, ulane b) { return a < b; }

LANE_FN ulane ulane_select(lane_mask mask, ulane yes, ulane no) {
    return ((ulane)mask & yes) | (~(ulane)mask & no);
}

LANE_FN lane lane_select(lane_mask mask, lane yes, lane no) {
    return (lane)ulane_select(mask, (ulane)yes, (ulane)no);
}

/* Out of line, so that the whole-lane path stays in registers. */
static __attribute__((noinline, unused)) lane load_part(const void *from, int64_t bytes) {
    lane x = {0};
    memcpy(&x, from, bytes);
    return x;
}

static __attribute__((noinline, unused)) void store_part(void *to, int64_t bytes, lane x) {
    memcpy(to, &x, bytes);
}

typedef union {
    lane whole;
    halves low;
    uint64_t octets;
} overlay;

LANE_FN lane load_floats(const float *from, int64_t n) {
    lane x;
    if (__builtin_expect(n < LANES, 0)) return load_part(from, 4 * n);
    memcpy(&x, from, sizeof x);
    return x;
}

LANE_FN halves load_halves(const uint16_t *from, int64_t n) {
    halves x;
    if (__builtin_expect(n < LANES, 0)) return (overlay){load_part(from, 2 * n)}.low;
    memcpy(&x, from, sizeof x);
    return x;
}

LANE_FN void store_floats(float *to, int64_t n, lane x) {
    if (__builtin_expect(n < LANES, 0))
        store_part(to, 4 * n, x);
    else
        memcpy(to, &x, sizeof x);
}

LANE_FN void store_halves(uint16_t *to, int64_t n, halves x) {
    if (__builtin_expect(n < LANES, 0))
        store_part(to, 2 * n, (overlay){.low = x}.whole);
    else
        memcpy(to, &x, sizeof x);
}

/* A lane's worth of bytes fits one integer. */
LANE_FN uint64_t load_octets(const uint8_t *from, int64_t n) {
    uint64_t octets = 0;
    if (__builtin_expect(n < LANES, 0)) return (overlay){load_part(from, n)}.octets;
    memcpy(&octets, from, LANES);
    return octets;
}

LANE_FN void store_octets(uint8_t *to, int64_t n, uint64_t octets) {
    if (__builtin_expect(n < LANES, 0))
        store_part(to, n, (overlay){.octets = octets}.whole);
    else
        memcpy(to, &octets, LANES);
}

#endif
