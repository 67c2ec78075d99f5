/* Packing: from a matrix of any float dtype, lying either way, to the micro-kernel's words. */
#include "backend/cpu/gemm/tile.h"

/* A lane of one line's words, from word `word` on, where k is the contiguous axis. */
LANE_FN lane line_words(hst_dtype dtype, bool paired, const operand *x, int64_t line,
                        int64_t word) {
    const int64_t k = paired ? 2 * word : word;
    return words_along(paired, buffer_of(x->start.data, dtype), line * x->stride + k, x->k - k);
}

/* One word from each of a lane of lines, where the lines are the contiguous axis. */
LANE_FN lane words_across(hst_dtype dtype, bool paired, const operand *x, int64_t line,
                          int64_t word) {
    const buffer from = buffer_of(x->start.data, dtype);
    const int64_t n = x->count - line;
    if (!paired) return load_weights(from, word * x->k_stride + line, n);
    const int64_t index = 2 * word * x->k_stride + line;
    ulane even = lane_bits(load_weights(from, index, n)) >> 16U;
    if (2 * word + 1 == x->k) return lane_from_bits(even);
    return lane_from_bits(even | lane_bits(load_weights(from, index + x->k_stride, n)));
}

/* Reads a square of LANES lines by LANES words the way that it lies, and writes it the other way.
 */
LANE_FN void transpose_square(hst_dtype dtype, bool paired, bool along, const operand *x,
                              int64_t line, int64_t word, word_rows to) {
    const int64_t present = along ? x->count - line : words_in(x->k, paired) - word;
    lane square[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        square[i] = i >= present ? lane_of(0)
                    : along      ? line_words(dtype, paired, x, line + i, word)
                                 : words_across(dtype, paired, x, line, word + i);
    }
    lane_transpose(square);
    UNROLL
    for (int i = 0; i < LANES; i++) *(lane *)(to.words + i * to.stride) = square[i];
}

LANE_FN void fill_rows(hst_dtype dtype, bool paired, operand a, word_rows to) {
    const int64_t words = words_in(a.k, paired);
    if (a.k_stride == 1) {
        for (int64_t row = 0; row < a.count; row++)
            for (int64_t word = 0; word < words; word += LANES)
                *(lane *)(to.words + row * to.stride + word) =
                    line_words(dtype, paired, &a, row, word);
        return;
    }
    for (int64_t word = 0; word < words; word += LANES) {
        for (int64_t row = 0; row < a.count; row += LANES) {
            word_rows square = {to.words + row * to.stride + word, to.stride};
            transpose_square(dtype, paired, false, &a, row, word, square);
        }
    }
}

word_rows ISA(pack_rows)(const operand *a, bool paired, float *room) {
    const hst_dtype dtype = a->start.dtype;
    bool are_words = a->k_stride == 1 && holds_words(dtype, paired);
    if (paired) are_words &= (a->k | a->stride) % 2 == 0;
    if (are_words) return (word_rows){a->start.data, words_in(a->stride, paired)};

    word_rows packed = {room, packed_row_stride(words_in(a->k, paired))};
    WITH_CONSTANT_OPERAND(dtype, paired, fill_rows, *a, packed);
    return packed;
}

LANE_FN float *panel_word(word_panels panels, uint64_t column, int64_t word) {
    return panels.words + column / PANEL * panels.stride + word * PANEL + column % PANEL;
}

LANE_FN void fill_panels(hst_dtype dtype, bool paired, operand b, word_panels to) {
    const int64_t words = words_in(b.k, paired);
    if (b.k_stride != 1) {
        for (int64_t word = 0; word < words; word++)
            for (int64_t column = 0; column < b.count; column += LANES)
                *(lane *)panel_word(to, column, word) =
                    words_across(dtype, paired, &b, column, word);
        return;
    }
    for (int64_t column = 0; column < b.count; column += LANES) {
        for (int64_t word = 0; word < words; word += LANES) {
            word_rows square = {panel_word(to, column, word), PANEL};
            transpose_square(dtype, paired, true, &b, column, word, square);
        }
    }
}

word_panels ISA(pack_panels)(const operand *b, bool paired, float *room) {
    word_panels packed = {room, packed_panels_size(1, words_in(b->k, paired))};
    WITH_CONSTANT_OPERAND(b->start.dtype, paired, fill_panels, *b, packed);
    return packed;
}

/* Weights that are words already become panels. Others keep their own dtype, so that they take no
 * more memory or bandwidth, with k as the contiguous axis, which suits a product of few rows. */
hst_status ISA(pack_weights)(hst_device *device, const gemm_args *g, packed_weights *packed) {
    const operand b = {matrix_at(g->b, 0, 0), g->n, g->k, g->b.column_stride, g->b.row_stride};
    const bool paired = are_paired(g->a.dtype, g->b.dtype),
               are_words = holds_words(g->b.dtype, paired);
    const int64_t size = element_bytes(g->b.dtype), line_bytes = round_up(g->k * size, CACHE_LINE);
    packed->memory = hst_heap_allocate(
        &device->host,
        are_words ? packed_panels_size(g->n, words_in(g->k, paired)) * 4 : g->n * line_bytes);
    if (!packed->memory) return HST_OUT_OF_MEMORY;
    packed->b = (matrix){packed->memory, g->b.dtype, 1, line_bytes / size, 0};
    if (are_words) packed->panel_stride = ISA(pack_panels)(&b, paired, packed->memory).stride;
    for (int64_t column = 0; !are_words && column < g->n; column++)
        copy_strided(matrix_at(packed->b, 0, column).data, 1, matrix_at(g->b, 0, column).data,
                     b.k_stride, g->k, size);
    return HST_OK;
}
