/* Arrays placed where a kernel that strays would be caught. */
#ifndef HST_TESTS_GUARDED_H
#define HST_TESTS_GUARDED_H

#include "reference.h"

#include <sys/mman.h>
#include <unistd.h>

typedef enum { AFTER_A_GUARD, BEFORE_A_GUARD, AT_AN_ODD_ADDRESS, PLACEMENTS } placement;

enum { UNTOUCHED = 0xA5 };

/* Pages full of UNTOUCHED between two that cannot be read, with an array somewhere in them. */
typedef struct {
    hst_array array;
    unsigned char *pages;
    size_t bytes;
} guarded;

static inline void *element_of(hst_array x, int64_t row, int64_t column) {
    return (char *)x.data +
           (row * x.row_stride + column * x.column_stride) * formats[x.dtype].bytes;
}

static inline real value_at(hst_array x, int64_t row, int64_t column) {
    return decode(element_of(x, row, column), x.dtype);
}

static inline guarded place(hst_array layout, placement where) {
    const size_t page = sysconf(_SC_PAGESIZE);
    const int64_t last =
        (layout.rows - 1) * layout.row_stride + (layout.columns - 1) * layout.column_stride;
    const size_t used =
        layout.rows && layout.columns ? (last + 1) * formats[layout.dtype].bytes : 0;
    guarded g = {layout, NULL, (used / page + 1) * page};
    g.pages = (unsigned char *)mmap(NULL, g.bytes + 2 * page, PROT_NONE,
                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) +
              page;
    mprotect(g.pages, g.bytes, PROT_READ | PROT_WRITE);
    memset(g.pages, UNTOUCHED, g.bytes);
    g.array.data =
        g.pages + (where == BEFORE_A_GUARD ? g.bytes - used : where == AT_AN_ODD_ADDRESS);
    return g;
}

/* Also checks that nothing but the array's own elements was written. */
static inline void discard(guarded g) {
    for (int64_t row = 0; row < g.array.rows; row++)
        for (int64_t column = 0; column < g.array.columns; column++)
            memset(element_of(g.array, row, column), UNTOUCHED, formats[g.array.dtype].bytes);
    CHECK(g.pages[0] == UNTOUCHED && memcmp(g.pages, g.pages + 1, g.bytes - 1) == 0,
          "a write outside the array");
    munmap(g.pages - sysconf(_SC_PAGESIZE), g.bytes + 2 * sysconf(_SC_PAGESIZE));
}

typedef enum { ORDINARY /* between 1/4 and 4, either sign */, ANY_BITS } filling;

static inline uint64_t random_bits(hst_dtype dtype, filling how) {
    const int places = formats[dtype].fraction_bits, width = 8 * formats[dtype].bytes;
    const uint64_t dice = next_random(), sign = (dice & 1) << (width - 1);
    uint64_t bits = next_random();
    /* Runs of zeros or ones at the low end make ties, and their neighbours. */
    const uint64_t low = (1ULL << (dice >> 8) % (places ? places + 1 : width)) - 1;
    if (how == ANY_BITS) bits = (dice & 2 ? bits & ~low : bits | low) ^ (dice >> 2 & dice >> 3 & 1);
    if (!places) return bits >> (dice >> 16) % width;

    const int bias = bias_of(dtype), pick = (int)(dice >> 24 & 0xFFFF);
    const int edges[] = {0,         1,         2 * bias,   2 * bias + 1, bias + 8,   bias + 15,
                         bias + 31, bias + 63, bias + 127, bias - 127,   bias - 134, bias - 150};
    int exponent = how == ORDINARY ? bias - 2 + pick % 4
                   : dice & 48     ? bias - 27 + pick % 45
                                   : edges[pick % COUNT_OF(edges)];
    if (exponent < 0 || exponent > 2 * bias + 1) exponent = pick % (2 * bias + 2);
    return sign | (uint64_t)exponent << places | (bits & ((1ULL << places) - 1));
}

static inline guarded place_filled(hst_array layout, placement where, filling how) {
    guarded g = place(layout, where);
    for (int64_t row = 0; row < layout.rows; row++)
        for (int64_t column = 0; column < layout.columns; column++)
            memcpy(element_of(g.array, row, column), &(uint64_t){random_bits(layout.dtype, how)},
                   formats[layout.dtype].bytes);
    return g;
}

/* Row-major. The caller frees them. */
static inline real *values_of(hst_array x) {
    real *values = calloc(x.rows * x.columns + 1, sizeof *values);
    for (int64_t i = 0; i < x.rows * x.columns; i++)
        values[i] = value_at(x, i / x.columns, i % x.columns);
    return values;
}

#endif
