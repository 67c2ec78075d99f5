/* Products with a few rows, at the speed of reading b: it is read once, as it lies, and widened in
 * registers. The rows of a are packed once and stay in the cache. */
#include "backend/cpu/gemm/gemm.h"

#include <string.h>

enum {
    GROUP = 4,            /* rows of a at once */
    LINES = TILE_VECTORS, /* columns of b at once, where k is its contiguous axis */
    SWEEP = 8,            /* rows of b at once, where it is not */
    MOST_COLUMNS = 1024,  /* of a task, whose sums stay in the cache */
    TASK_BYTES = 64 << 10,
};

typedef struct {
    const gemm_args *args;
    bool along, paired;
    word_rows a;
    int64_t task_columns;
} skinny_job;

/* `rows` is a constant, and may be more than there are: spare ones repeat the last. */
LANE_FN const float *row_of_a(const skinny_job *job, int64_t row) {
    return job->a.words + min64(row, job->args->m - 1) * job->a.stride;
}

LANE_FN void dot_lines(hst_dtype dtype, bool paired, int rows, const skinny_job *job,
                       int64_t first_row, operand b, float *sums) {
    const int64_t step = paired ? 2 * LANES : LANES;
    const float *a[GROUP];
    buffer lines[LINES];
    lane dots[GROUP][LINES] = {0};
    UNROLL
    for (int i = 0; i < rows; i++) a[i] = row_of_a(job, first_row + i);
    UNROLL
    for (int j = 0; j < LINES; j++)
        lines[j] = buffer_from(buffer_of(b.start.data, dtype), min64(j, b.count - 1) * b.stride);

    for (int64_t k = 0, word = 0; k < b.k; k += step, word += LANES) {
        UNROLL
        for (int j = 0; j < LINES; j++) {
            /* The lines are short, and the processor would find each one's stream too late. */
            __builtin_prefetch(element_at(lines[j].data, dtype, LINES * b.stride + k));

            const lane weights = words_along(paired, lines[j], k, b.k - k);
            UNROLL
            for (int i = 0; i < rows; i++)
                dots[i][j] =
                    multiply_add(paired, load_floats(a[i] + word, words_in(b.k - k, paired)),
                                 weights, dots[i][j]);
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int j = 0; j < LINES; j++)
            sums[(first_row + i) * MOST_COLUMNS + j] = lane_sum(dots[i][j]);
    }
}

/* Adds a stretch of k, starting at `first_k`, to the sums of one panel's columns. */
LANE_FN void sweep_panel(hst_dtype dtype, int rows, const skinny_job *job, int64_t first_row,
                         operand b, int64_t first_k, float *sums) {
    const buffer weights = {b.start.data, dtype};

    const float *a[GROUP];
    lane totals[GROUP][TILE_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        a[i] = row_of_a(job, first_row + i) + first_k;
        memcpy(totals[i], sums + (first_row + i) * MOST_COLUMNS, sizeof totals[i]);
    }
    for (int64_t k = 0; k < b.k; k++) {
        prefetch_run(weights, (k + SWEEP) * b.k_stride, PANEL);
        UNROLL
        for (int64_t j = 0; j < TILE_VECTORS; j++) {
            if (j * LANES >= b.count) break;
            const lane w = load_weights(weights, k * b.k_stride + j * LANES, b.count - j * LANES);
            UNROLL
            for (int i = 0; i < rows; i++)
                totals[i][j] = lane_fma(word_at(a[i] + k), w, totals[i][j]);
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++)
        memcpy(sums + (first_row + i) * MOST_COLUMNS, totals[i], sizeof totals[i]);
}

LANE_FN void multiply_piece(hst_dtype dtype, bool paired, const skinny_job *job, operand b,
                            int64_t first_k, float *sums) {
    for (int64_t row = 0; row < job->args->m; row += GROUP) {
        const int64_t left = job->args->m - row;
        UNROLL
        for (int rows = 1; rows <= GROUP; rows *= 2) {
            if (rows != (left > 2 ? GROUP : left)) continue;
            if (paired || job->along)
                dot_lines(dtype, paired, rows, job, row, b, sums);
            else
                sweep_panel(dtype, rows, job, row, b, first_k, sums);
        }
    }
}

LANE_FN void multiply_columns(hst_dtype dtype, bool paired, const skinny_job *job, span columns,
                              float *sums) {
    const gemm_args *g = job->args;
    /* Each order reads b as it lies: whole lines at a time, or else a few rows. */
    const int64_t width = job->along ? LINES : PANEL, depth = job->along ? g->k : SWEEP;
    for (int64_t k = 0; k < g->k; k += depth) {
        for (int64_t column = columns.first; column < columns.end; column += width) {
            const operand b =
                operand_at(&g->b, 0, false, (span){column, min64(column + width, columns.end)},
                           (span){k, min64(k + depth, g->k)});
            multiply_piece(dtype, paired, job, b, k, sums + (column - columns.first));
        }
    }
}

static void skinny_task(const void *argument, int64_t task, int worker) {
    (void)worker;
    const skinny_job *job = argument;
    const gemm_args *g = job->args;
    const span columns = span_of(task, job->task_columns, g->n);
    _Alignas(CACHE_LINE) float sums[SKINNY_ROWS][MOST_COLUMNS];
    for (int64_t row = 0; row < round_up(g->m, GROUP); row++)
        memset(sums[row], 0, job->task_columns * sizeof(float));
    WITH_CONSTANT_OPERAND(g->b.dtype, job->paired, multiply_columns, job, columns, sums[0]);

    for (int64_t row = 0; g->factor && row < g->m; row++)
        FOR_LANES (i, n, job->task_columns) *(lane *)&sums[row][i] *= *g->factor;
    const product finished = {g->m, columns.end - columns.first, .c = {sums[0], MOST_COLUMNS}};
    ISA(finish_sums)(g, &finished, columns.first, columns.first);
}

static void pack_task(const void *argument, int64_t task, int worker) {
    (void)task, (void)worker;
    skinny_job *job = (skinny_job *)argument;
    const operand a =
        operand_at(&job->args->a, 0, true, (span){0, job->args->m}, (span){0, job->args->k});
    job->a = ISA(pack_rows)(&a, job->paired, job->a.words);
}

hst_status ISA(skinny_gemm)(hst_device *device, const gemm_args *g) {

    skinny_job job = {g, .along = g->b.row_stride == 1};
    job.paired = job.along && are_paired(g->a.dtype, g->b.dtype);
    block *scratch = device_take(device, packed_rows_size(g->m, g->k) * sizeof(float));
    if (!scratch) return HST_OUT_OF_MEMORY;
    job.a.words = scratch->data;
    hst_parallel_for(&device->threads, 1, pack_task, &job); /* for its floating-point mode */

    /* A sweep wants long rows; otherwise, small tasks share out best. */
    int64_t columns = ceil_div(TASK_BYTES, g->k * element_bytes(g->b.dtype));
    if (!job.along) {
        const int64_t tasks = round_up(ceil_div(g->n, MOST_COLUMNS), device->threads.count);
        columns = max64(columns, ceil_div(g->n, tasks));
    }
    job.task_columns = min64(round_up(columns, PANEL), MOST_COLUMNS);
    hst_parallel_for(&device->threads, ceil_div(g->n, job.task_columns), skinny_task, &job);
    hst_pool_give(scratch);
    return HST_OK;
}
