/* Writing a large result past the caches.
 *
 * An ordinary store first reads its line from memory, which for a result that is only written is up
 * to half of all the traffic. So a loop over a large array writes each stretch to a tile in the L1
 * cache, and this moves the tile out in whole lines. */
#ifndef HST_CPU_STREAMING_H
#define HST_CPU_STREAMING_H

#include "backend/cpu/loops.h"

#include <string.h>

enum { TILE_ELEMENTS = 256 };

typedef struct {
    _Alignas(CACHE_LINE) char bytes[TILE_ELEMENTS * sizeof(double)];
} tile;

/* A smaller result may well be in a cache, and be wanted there next. */
LANE_FN bool is_worth_streaming(int64_t count, hst_dtype dtype) {
    return count * element_bytes(dtype) >= 32 << 20;
}

/* How many elements to take next, so that the stretches after this one start on a line. */
LANE_FN int64_t stretch_at(const void *to, hst_dtype dtype, int64_t left) {
    return min64(left,
                 TILE_ELEMENTS - (int64_t)((uintptr_t)to % CACHE_LINE) / element_bytes(dtype));
}

LANE_FN void stream_out(void *to, const tile *from, int64_t bytes) {
    if (((uintptr_t)to | (uintptr_t)bytes) % CACHE_LINE) {
        memcpy(to, from, bytes);
        return;
    }
    for (int64_t i = 0; i < bytes; i += sizeof(lane))
        stream_lane((char *)to + i, *(const lane *)(from->bytes + i));
}

#endif
