/* Counter-based random numbers: a draw is a pure function of a key and a position, so it depends
 * neither on threads nor on the order of calls, and can be made again. */
#ifndef HST_BASE_RANDOM_H
#define HST_BASE_RANDOM_H

#include "base/base.h"

/* SplitMix64's output at `position`, in the sequence that `key` seeds. */
SCALAR_FN uint64_t random_at(uint64_t key, uint64_t position) {
    uint64_t x = key + (position + 1) * 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

#endif
