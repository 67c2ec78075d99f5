/* The blocked driver. A task is a rectangle of c. For each block of k it packs its columns of b,
 * which then stay in the L2 cache while strips of a's rows pass over them. The blocks of k depend
 * on k alone, so the sums do not depend on how the rectangles were cut. */
#include "backend/cpu/gemm/gemm.h"

#include "backend/shared/epilogue.h"

enum {
    BLOCK_WORDS = 512,           /* of k, at most */
    PANELS_WORDS = 96 * 1024,    /* of b at once */
    PARTIAL_WORDS = 256 * 1024,  /* of c's unfinished sums, per worker */
    STRIP_ROWS = 16 * TILE_ROWS, /* of a at once */
};

typedef struct {
    const gemm_args *args;
    bool paired;
    bool is_direct; /* the micro-kernel can write to c itself */
    int64_t blocks, block_k, task_rows, task_columns, row_tasks, column_tasks;
    /* Each worker's scratch: b's panels, then a's strip, then the partial sums. */
    int64_t panels_size, strip_size, partial_size;
    float *scratch;
} gemm_job;

static bool has_epilogue(const epilogue *e) {
    return e->bias.data || e->preactivation.data || e->activation != HST_IDENTITY ||
           e->dropout.probability > 0 || e->scaling.is_set;
}

/* Walks through an operand that is to be packed later, so that its cache misses are spread over the
 * multiplications before it and not met all at once. */
typedef struct {
    const char *run;
    int64_t runs, run_bytes, stride, offset;
    int64_t lines_per_tile;
} lookahead;

static lookahead look_ahead(operand x, int64_t tiles) {
    const bool along = x.k_stride == 1;
    const int64_t bytes = element_bytes(x.start.dtype);
    lookahead l = {x.start.data, along ? x.count : x.k, (along ? x.k : x.count) * bytes,
                   (along ? x.stride : x.k_stride) * bytes};
    l.lines_per_tile = ceil_div(l.runs * ceil_div(l.run_bytes, CACHE_LINE), tiles);
    return l;
}

LANE_FN void fetch_some(lookahead *walk) {
    enum { INTO_L2 = 2 };
    lookahead l = *walk;
    for (int64_t i = 0; i < l.lines_per_tile && l.runs > 0; i++) {
        __builtin_prefetch(l.run + l.offset, 0, INTO_L2);
        l.offset += CACHE_LINE;
        if (l.offset >= l.run_bytes) l.run += l.stride, l.offset = 0, l.runs--;
    }
    *walk = l;
}

LANE_FN void finish_tile(hst_dtype c_dtype, const gemm_args *g, const product *tile, int64_t index,
                         int64_t column) {
    const epilogue finish = g->finish;
    const buffer c = {g->c.data, c_dtype};
    const uint64_t key = stream_key(finish.dropout.stream);
    const word_rows sums = tile->c;
    const int64_t rows = tile->rows, columns = tile->columns, stride = g->c.row_stride;
    for (int64_t row = 0; row < rows; row++, index += stride) {
        FOR_LANES (i, n, columns) {
            lane sum = load_floats(sums.words + row * sums.stride + i, LANES);
            lane_store(c, index + i, n,
                       epilogue_forward(&finish, key, sum, index + i, column + i, n));
        }
    }
}

void ISA(finish_sums)(const gemm_args *g, const product *sums, int64_t index, int64_t column) {
    WITH_CONSTANT_DTYPE(g->c.dtype, finish_tile, g, sums, index, column);
}

/* One strip against all the packed panels. `index` is where the strip starts in c. */
static void multiply_strip(const gemm_job *job, const product *strip, bool is_last, int64_t index,
                           int64_t first_column, lookahead ahead[2]) {
    const gemm_args *g = job->args;
    lane spill[TILE_ROWS * TILE_VECTORS];
    for (int64_t row = 0; row < strip->rows; row += TILE_ROWS) {
        for (int64_t column = 0; column < strip->columns; column += PANEL) {
            product tile = tile_at(strip, row, column);
            const int64_t at = index + row * g->c.row_stride + column;
            if (!job->is_direct && !job->partial_size) tile.c = (word_rows){(float *)spill, PANEL};
            for (int64_t i = 0; i < tile.rows && (is_last || job->is_direct); i++) {
                const int64_t line = at + i * g->c.row_stride;
                prefetch_run(buffer_of(g->c.data, g->c.dtype), line, tile.columns);
                if (g->finish.preactivation.data)
                    prefetch_run(g->finish.preactivation, line, tile.columns);
                if (!job->is_direct && g->finish.residual.data)
                    prefetch_run(g->finish.residual, line, tile.columns);
            }
            fetch_some(&ahead[0]);
            fetch_some(&ahead[1]);
            ISA(multiply_tile)(&tile);
            if (is_last && !job->is_direct) ISA(finish_sums)(g, &tile, at, first_column + column);
        }
    }
}

/* One block of k of one rectangle. A task's steps are consecutive, and run on into the next task's,
 * which the same worker will most likely take. */
typedef struct {
    int64_t batch;
    span rows, columns, k;
} gemm_step;

static gemm_step step_at(const gemm_job *job, int64_t index) {
    const gemm_args *g = job->args;
    const int64_t task = index / job->blocks;
    return (gemm_step){
        .batch = task / job->column_tasks / job->row_tasks,
        .rows = span_of(task / job->column_tasks % job->row_tasks, job->task_rows, g->m),
        .columns = span_of(task % job->column_tasks, job->task_columns, g->n),
        .k = span_of(index % job->blocks, job->block_k, g->k),
    };
}

static operand strip_at(const gemm_args *g, const gemm_step *s, int64_t row) {
    return operand_at(&g->a, s->batch, true, (span){row, min64(row + STRIP_ROWS, s->rows.end)},
                      s->k);
}

static word_panels panels_for(const gemm_job *job, const gemm_step *s, float *room) {
    const gemm_args *g = job->args;
    const int64_t ready =
        s->columns.first / PANEL * g->panel_stride + words_in(s->k.first, job->paired) * PANEL;
    if (g->panel_stride) return (word_panels){(float *)g->b.data + ready, g->panel_stride};
    const operand b = operand_at(&g->b, s->batch, false, s->columns, s->k);
    return ISA(pack_panels)(&b, job->paired, room);
}

static void run_step(const gemm_job *job, const gemm_step *s, const gemm_step *next,
                     float *panels) {
    const gemm_args *g = job->args;
    float *strip_room = panels + job->panels_size, *partial = strip_room + job->strip_size;
    const int64_t columns = s->columns.end - s->columns.first, across = ceil_div(columns, PANEL);
    product strip = {
        .columns = columns,
        .words = words_in(s->k.end - s->k.first, job->paired),
        .b = panels_for(job, s, panels),
        .factor = g->factor ? *g->factor : 1,
        .paired = job->paired,
        .accumulate = s->k.first > 0 || (job->is_direct && g->finish.residual.data),
    };
    lookahead ahead[2] = {0};
    for (int64_t row = s->rows.first; row < s->rows.end; row += STRIP_ROWS) {
        const operand a = strip_at(g, s, row);
        const int64_t rows_left = s->rows.end - row;
        if (rows_left > STRIP_ROWS || next)
            ahead[0] = look_ahead(rows_left > STRIP_ROWS ? strip_at(g, s, row + STRIP_ROWS)
                                                         : strip_at(g, next, next->rows.first),
                                  ceil_div(a.count, TILE_ROWS) * across);
        if (next && !g->panel_stride && rows_left <= 3L * STRIP_ROWS && !ahead[1].run)
            ahead[1] = look_ahead(operand_at(&g->b, next->batch, false, next->columns, next->k),
                                  ceil_div(rows_left, TILE_ROWS) * across);

        const int64_t index =
            s->batch * g->c.batch_stride + row * g->c.row_stride + s->columns.first;
        strip.rows = a.count;
        strip.a = ISA(pack_rows)(&a, job->paired, strip_room);
        strip.c = job->is_direct ? (word_rows){(float *)g->c.data + index, g->c.row_stride}
                                 : (word_rows){partial + (row - s->rows.first) * job->task_columns,
                                               job->task_columns};
        multiply_strip(job, &strip, s->k.end == g->k, index, s->columns.first, ahead);
    }
}

static void gemm_task(const void *argument, int64_t task, int worker) {
    const gemm_job *job = argument;
    float *scratch =
        job->scratch + worker * (job->panels_size + job->strip_size + job->partial_size);
    for (int64_t index = task * job->blocks; index < (task + 1) * job->blocks; index++) {
        const gemm_step now = step_at(job, index), next = step_at(job, index + 1);
        run_step(job, &now, next.batch < job->args->batch ? &next : NULL, scratch);
    }
}

/* Cuts c into rectangles. Each repacks its columns of b and rereads its rows of a, so fewer are
 * cheaper, but the workers need equal shares. Tries a few cuts and keeps the quickest. */
static void cut_tasks(gemm_job *job, int workers, int64_t most_rows, int64_t most_columns) {
    enum { PACKING_B_IN_ROWS = 24, READING_A_IN_COLUMNS = 8, PACKING_A_IN_COLUMNS = 32 };
    const gemm_args *g = job->args;
    const bool a_is_packed = g->a.column_stride != 1 || !holds_words(g->a.dtype, job->paired);
    const int64_t a_cost = a_is_packed ? PACKING_A_IN_COLUMNS : READING_A_IN_COLUMNS;
    const int64_t fewest_down = ceil_div(g->m, most_rows);
    const int64_t fewest_across = ceil_div(g->n, most_columns);
    int64_t best = INT64_MAX;
    for (int64_t more_down = 0; more_down < workers; more_down += 1 + more_down / 8) {
        const int64_t rows = round_up(ceil_div(g->m, fewest_down + more_down), 2);
        for (int64_t more = 0; more * (more_down + 1) < workers + 2; more += 1 + more / 8) {
            const int64_t columns = round_up(ceil_div(g->n, fewest_across + more), PANEL);
            const int64_t down = ceil_div(g->m, rows), across = ceil_div(g->n, columns);
            const int64_t time = ceil_div(g->batch * down * across, workers) *
                                 (rows * columns + PACKING_B_IN_ROWS * columns + a_cost * rows);
            if (time >= best) continue;
            best = time;
            job->task_rows = rows, job->task_columns = columns;
            job->row_tasks = down, job->column_tasks = across;
        }
    }
}

hst_status ISA(gemm)(hst_device *device, const gemm_args *g) {
    const void *residual = g->finish.residual.data;
    gemm_job job = {
        .args = g,
        .paired = are_paired(g->a.dtype, g->b.dtype),
        .is_direct = g->c.dtype == HST_FP32 && g->n % LANES == 0 && !has_epilogue(&g->finish) &&
                     (!residual || residual == g->c.data),
    };

    if (g->m <= SKINNY_ROWS && g->batch == 1 && !g->panel_stride)
        return ISA(skinny_gemm)(device, g);

    const int64_t all_words = words_in(g->k, job.paired), blocks = ceil_div(all_words, BLOCK_WORDS);
    const int64_t words = round_up(ceil_div(all_words, blocks), LANES);
    job.block_k = job.paired ? 2 * words : words;
    job.blocks = ceil_div(g->k, job.block_k);

    const bool has_partials = job.blocks > 1 && !job.is_direct;
    const int64_t most_columns = PANELS_WORDS / words / PANEL * PANEL;
    const int64_t most_rows = has_partials ? PARTIAL_WORDS / min64(most_columns, g->n) : g->m;
    /* Waking another worker costs about as much as this many multiply-adds. */
    const double work = (double)(g->batch * g->m * g->n) * (double)g->k / 0x1p18;
    cut_tasks(&job, work < device->threads.count ? (int)work + 1 : device->threads.count, most_rows,
              most_columns);

    const int64_t tasks = g->batch * job.row_tasks * job.column_tasks;
    job.panels_size = packed_panels_size(job.task_columns, words);
    job.strip_size = packed_rows_size(STRIP_ROWS, words);
    job.partial_size = has_partials ? job.task_rows * job.task_columns : 0;
    const int64_t size = job.panels_size + job.strip_size + job.partial_size;
    block *scratch =
        device_take(device, min64(device->threads.count, tasks) * size * sizeof(float));
    if (!scratch) return HST_OUT_OF_MEMORY;
    job.scratch = scratch->data;
    hst_parallel_for(&device->threads, tasks, gemm_task, &job);
    hst_pool_give(scratch);
    return HST_OK;
}
