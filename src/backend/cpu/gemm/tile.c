/* The micro-kernel. */
#include "backend/cpu/gemm/tile.h"

/* With the first three arguments constant, the sums live in registers. `rows` may be one more than
 * the tile has; the spare one repeats the last, and is not stored. */
LANE_FN void micro_kernel(bool paired, int rows, int vectors, const product *t) {
    const float *a[TILE_ROWS];
    lane sums[TILE_ROWS][TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        a[i] = t->a.words + (i < rows - 1 ? i : t->rows - 1) * t->a.stride;
        UNROLL
        for (int j = 0; j < vectors; j++) sums[i][j] = lane_of(0);
    }

    const lane *b = (const lane *)t->b.words;
    for (int64_t k = 0, words = t->words; k < words; k++, b += TILE_VECTORS) {
        UNROLL
        for (int i = 0; i < rows; i++) {
            const lane word = word_at(a[i] + k);
            UNROLL
            for (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add(paired, word, b[j], sums[i][j]);
        }
    }

    const word_rows c = t->c;
    const lane factor = lane_of(t->factor);
    const bool accumulate = t->accumulate, has_spare = t->rows < rows;
    UNROLL
    for (int i = 0; i < rows; i++) {
        if (i == rows - 1 && has_spare) break;
        UNROLL
        for (int64_t j = 0; j < vectors; j++) {
            float *to = c.words + i * c.stride + j * LANES;
            store_floats(to, LANES,
                         accumulate ? lane_fma(sums[i][j], factor, load_floats(to, LANES))
                                    : sums[i][j] * factor);
        }
    }
}

LANE_FN void with_constant_vectors(bool paired, int rows, const product *t) {
    int64_t vectors = ceil_div(t->columns, LANES);
    UNROLL
    for (int candidate = TILE_VECTORS; candidate > 0; candidate--)
        if (vectors == candidate) micro_kernel(paired, rows, candidate, t);
}

LANE_FN void with_constant_rows(bool paired, const product *t) {
    if (t->rows > 4)
        with_constant_vectors(paired, 6, t);
    else if (t->rows > 2)
        with_constant_vectors(paired, 4, t);
    else
        with_constant_vectors(paired, 2, t);
}

void ISA(multiply_tile)(const product *tile) {
    if (HAS_PAIR_DOT && tile->paired)
        with_constant_rows(true, tile);
    else
        with_constant_rows(false, tile);
}

void ISA(multiply)(const product *whole) {
    for (int64_t column = 0; column < whole->columns; column += PANEL) {
        for (int64_t row = 0; row < whole->rows; row += TILE_ROWS) {
            product tile = tile_at(whole, row, column);
            ISA(multiply_tile)(&tile);
        }
    }
}
