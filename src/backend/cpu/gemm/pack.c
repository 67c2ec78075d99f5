/* Packing: from a matrix of any float dtype, lying either way, to the micro-kernel's words. */
#include "backend/cpu/gemm/tile.h"

/* A lane of one line's words, from word `word` on, where k is the contiguous axis. */
LANE_FN lane words_along(hst_dtype dtype, const operand *x, int64_t line, int64_t word) {
    const buffer from = buffer_from(buffer_of(x->start.data, dtype), line * x->stride);
#if HAS_PAIR_DOT
    if (is_paired(dtype)) return load_pairs((uint16_t *)from.data + 2 * word, x->k - 2 * word);
#endif
    return lane_load(from, word, x->k - word);
}

/* One word from each of a lane of lines, where the lines are the contiguous axis. */
LANE_FN lane words_across(hst_dtype dtype, const operand *x, int64_t line, int64_t word) {
    const buffer from = buffer_of(x->start.data, dtype);
    const int64_t n = x->count - line;
    if (!is_paired(dtype)) return lane_load(from, word * x->k_stride + line, n);
    const int64_t index = 2 * word * x->k_stride + line;
    ulane even = lane_bits(lane_load(from, index, n)) >> 16U;
    if (2 * word + 1 == x->k) return lane_from_bits(even);
    return lane_from_bits(even | lane_bits(lane_load(from, index + x->k_stride, n)));
}

/* Reads a square of LANES lines by LANES words the way that it lies, and writes it the other way.
 */
LANE_FN void transpose_square(hst_dtype dtype, bool along, const operand *x, int64_t line,
                              int64_t word, word_rows to) {
    const int64_t present = along ? x->count - line : words_in(x->k, is_paired(dtype)) - word;
    lane square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        square[i] = i >= present ? lane_of(0)
                    : along      ? words_along(dtype, x, line + i, word)
                                 : words_across(dtype, x, line, word + i);
    }
    lane_transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++) *(lane *)(to.words + i * to.stride) = square[i];
}

LANE_FN void fill_rows(hst_dtype dtype, operand a, word_rows to) {
    const int64_t words = words_in(a.k, is_paired(dtype));
    if (a.k_stride == 1) {
        for (int64_t row = 0; row < a.count; row++)
            for (int64_t word = 0; word < words; word += LANES)
                *(lane *)(to.words + row * to.stride + word) = words_along(dtype, &a, row, word);
        return;
    }
    for (int64_t word = 0; word < words; word += LANES) {
        for (int64_t row = 0; row < a.count; row += LANES) {
            word_rows square = {to.words + row * to.stride + word, to.stride};
            transpose_square(dtype, false, &a, row, word, square);
        }
    }
}

word_rows ISA(pack_rows)(const operand *a, float *room) {
    const hst_dtype dtype = a->start.dtype;
    const bool paired = is_paired(dtype);
    bool are_words = a->k_stride == 1 && dtype == word_dtype(dtype);
    if (paired) are_words &= (a->k | a->stride | (int64_t)a->start.data / 2) % 2 == 0;
    if (are_words) return (word_rows){a->start.data, words_in(a->stride, paired)};

    word_rows packed = {room, packed_row_stride(words_in(a->k, paired))};
    WITH_CONSTANT_DTYPE(dtype, fill_rows, *a, packed);
    return packed;
}

LANE_FN float *panel_word(word_panels panels, uint64_t column, int64_t word) {
    return panels.words + column / PANEL * panels.stride + word * PANEL + column % PANEL;
}

LANE_FN void fill_panels(hst_dtype dtype, operand b, word_panels to) {
    const int64_t words = words_in(b.k, is_paired(dtype));
    if (b.k_stride != 1) {
        for (int64_t word = 0; word < words; word++)
            for (int64_t column = 0; column < b.count; column += LANES)
                *(lane *)panel_word(to, column, word) = words_across(dtype, &b, column, word);
        return;
    }
    for (int64_t column = 0; column < b.count; column += LANES) {
        for (int64_t word = 0; word < words; word += LANES) {
            word_rows square = {panel_word(to, column, word), PANEL};
            transpose_square(dtype, true, &b, column, word, square);
        }
    }
}

word_panels ISA(pack_panels)(const operand *b, float *room) {
    word_panels packed = {room, packed_panels_size(1, words_in(b->k, is_paired(b->start.dtype)))};
    WITH_CONSTANT_DTYPE(b->start.dtype, fill_panels, *b, packed);
    return packed;
}
