/* The pieces of a product, shared by GEMM and attention.
 *
 * The micro-kernel works on 32-bit words. A word is one fp32 value or, where the CPU has a dot
 * instruction for them, two bf16 values that are neighbours along k. Every other case is widened
 * to fp32 while it is packed.
 *
 *   a: rows of words, as they often already lie    b: panels of PANEL columns
 *
 *        k ->                                          panel 0     panel 1
 *      [ w w w w w w ]                             k [ w w w w ] [ w w w w ]
 *      [ w w w w w w ]                             | [ w w w w ] [ w w w w ]
 */
#ifndef HST_CPU_GEMM_TILE_H
#define HST_CPU_GEMM_TILE_H

#include "backend/cpu/loops.h"

enum { TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES };

LANE_FN bool is_paired(hst_dtype dtype) { return HAS_PAIR_DOT && dtype == HST_BF16; }

/* bf16 holds every 8-bit value. */
LANE_FN bool are_paired(hst_dtype a, hst_dtype b) {
    return is_paired(a) && (b == HST_BF16 || !is_computable(b));
}
LANE_FN hst_dtype word_dtype(hst_dtype dtype) { return is_paired(dtype) ? HST_BF16 : HST_FP32; }
LANE_FN bool holds_words(hst_dtype dtype, bool paired) {
    return dtype == (paired ? HST_BF16 : HST_FP32);
}
LANE_FN int64_t words_in(int64_t k, bool paired) { return paired ? ceil_div(k, 2) : k; }

/* `count` rows of a, or columns of b, each `k` long. One of the two strides is 1. */
typedef struct {
    buffer start;
    int64_t count, k, stride, k_stride;
} operand;

typedef struct {
    float *words;
    int64_t stride;
} word_rows;

typedef struct {
    float *words;
    int64_t stride; /* from one panel to the next */
} word_panels;

/* Packing writes whole lanes both ways, with zeros past the edges. These are the words it needs. */
LANE_FN int64_t packed_row_stride(int64_t words) {
    /* An odd number of lanes keeps the rows in different sets of the cache. */
    return (ceil_div(words, LANES) | 1) * LANES;
}
LANE_FN int64_t packed_rows_size(int64_t rows, int64_t words) {
    return round_up(rows, LANES) * packed_row_stride(words);
}
LANE_FN int64_t packed_panels_size(int64_t columns, int64_t words) {
    return round_up(columns, PANEL) * round_up(words, LANES);
}

/* The rows as words: where they lie if that will do, and otherwise packed into `room`. */
word_rows ISA(pack_rows)(const operand *a, bool paired, float *room);
word_panels ISA(pack_panels)(const operand *b, bool paired, float *room);

/* c = factor a b, or c += that. Rows of c are written in whole lanes. */
typedef struct {
    int64_t rows, columns, words;
    word_rows a;
    word_panels b;
    word_rows c;
    float factor;
    bool paired, accumulate;
} product;

/* One word in every lane. It need not be aligned. */
LANE_FN lane word_at(const float *address) {
    uint32_t word;
    __builtin_memcpy(&word, (const char *)address, sizeof word);
    return lane_from_bits(ulane_of(word));
}

LANE_FN lane multiply_add(bool paired, lane a, lane b, lane sum) {
#if HAS_PAIR_DOT
    if (paired) return pair_dot(a, b, sum);
#endif
    (void)paired;
    return lane_fma(a, b, sum);
}

/* The words of the next `n` elements along k, which is the contiguous axis. */
LANE_FN lane words_along(bool paired, buffer from, int64_t index, int64_t n) {
#if HAS_PAIR_DOT
    if (paired && from.dtype == HST_BF16) return load_pairs((uint16_t *)from.data + index, n);
    if (paired && from.dtype == HST_E4M3) return load_e4m3_pairs((uint8_t *)from.data + index, n);
    if (paired)
        return pairs_from(load_weights(from, index, n),
                          n > LANES ? load_weights(from, index + LANES, n - LANES) : lane_of(0));
#endif
    (void)paired;
    return load_weights(from, index, n);
}

/* Calls an inlined `function` with the dtype and the pairing as constants, its first arguments. */
#if HAS_PAIR_DOT
#define WITH_CONSTANT_PAIRING(dtype, paired, function, ...)                                        \
    ((paired) ? function(dtype, true, __VA_ARGS__) : function(dtype, false, __VA_ARGS__))
#else
#define WITH_CONSTANT_PAIRING(dtype, paired, function, ...)                                        \
    ((void)(paired), function(dtype, false, __VA_ARGS__))
#endif
#define WITH_CONSTANT_OPERAND(dtype, paired, function, ...)                                        \
    ((dtype) == HST_FP32   ? function(HST_FP32, false, __VA_ARGS__)                                \
     : (dtype) == HST_FP16 ? function(HST_FP16, false, __VA_ARGS__)                                \
     : (dtype) == HST_BF16 ? WITH_CONSTANT_PAIRING(HST_BF16, paired, function, __VA_ARGS__)        \
     : (dtype) == HST_E4M3 ? WITH_CONSTANT_PAIRING(HST_E4M3, paired, function, __VA_ARGS__)        \
                           : WITH_CONSTANT_PAIRING(HST_E5M2, paired, function, __VA_ARGS__))

/* At most TILE_ROWS by PANEL. */
void ISA(multiply_tile)(const product *tile);
void ISA(multiply)(const product *whole);

/* The tile of `whole` that starts at a row and a column, the latter a multiple of PANEL. */
LANE_FN product tile_at(const product *whole, int64_t row, int64_t column) {
    product tile = *whole;
    tile.rows = min64(whole->rows - row, TILE_ROWS);
    tile.columns = min64(whole->columns - column, PANEL);
    tile.a.words += row * whole->a.stride;
    tile.b.words += column / PANEL * whole->b.stride;
    tile.c.words += row * whole->c.stride + column;
    return tile;
}

#endif
