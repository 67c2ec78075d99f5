/* Causal attention. A task is one head of one sequence. Its keys and values are packed once, and
 * its queries go by in bands, so only a band's scores exist at a time, and only up to the
 * diagonal. The backward pass makes the weights again from each row's saved log-sum. */
#include "backend/cpu/gemm/tile.h"

#include "math/random.h"

#include <string.h>

/* The gradients of keys and values sum over queries, and take several bands at once. */
enum { BAND = 16, SLAB = 4 * BAND };

/* The parts of a worker's scratch. */
enum {
    KEYS,
    VALUES,
    FLIPPED, /* packed once: the last is v going forward, and k going back */
    ROWS,
    PANELS, /* other operands, as they are packed */
    SCORES,
    PULLS, /* a band of q k^T, and of the weights' gradient */
    WEIGHTS,
    SCORE_GRADIENTS, /* a band going forward, and a slab going back */
    BAND_SUMS,
    K_SUMS,
    V_SUMS,
    ROOMS
};

typedef struct {
    const attention_backward_args *args;
    int64_t score_stride, depth_stride; /* of scratch rows */
    int64_t offsets[ROOMS + 1];
    float *scratch;
} attention_job;

static attention_job lay_out(const attention_backward_args *args) {
    const int64_t length = args->forward.length, depth = args->forward.depth;
    const bool paired = is_paired(args->forward.dtype);
    attention_job job = {args, round_up(length, SLAB) + 2L * LANES, round_up(depth, LANES)};
    const int64_t sizes[ROOMS] = {
        [KEYS] = packed_panels_size(length, words_in(depth, paired)),
        [VALUES] = packed_panels_size(length, words_in(depth, paired)),
        [FLIPPED] = packed_panels_size(depth, words_in(length, paired)),
        [ROWS] = max64(packed_rows_size(BAND, depth), packed_rows_size(length, SLAB)),
        [PANELS] = packed_panels_size(depth, SLAB),
        [SCORES] = BAND * job.score_stride,
        [PULLS] = BAND * job.score_stride,
        [WEIGHTS] = SLAB * job.score_stride,
        [SCORE_GRADIENTS] = SLAB * job.score_stride,
        [BAND_SUMS] = BAND * job.depth_stride,
        [K_SUMS] = length * job.depth_stride,
        [V_SUMS] = length * job.depth_stride,
    };
    for (int i = 0; i < ROOMS; i++)
        job.offsets[i + 1] = job.offsets[i] + round_up(sizes[i], CACHE_LINE);
    return job;
}

typedef struct {
    attention_args a;
    bool paired;
    int64_t index;              /* among batch * heads */
    int64_t offset, out_offset; /* of position 0, in q, k and v and in out */
    int64_t out_stride, score_stride, depth_stride;
    float scale;
    uint64_t key;
    float *room[ROOMS];
} head;

static head head_of(const attention_job *job, int64_t index, int worker) {
    const attention_args *a = &job->args->forward;
    const int64_t first_row = index / a->heads * a->length, column = index % a->heads * a->depth;
    head h = {
        .a = *a,
        .paired = is_paired(a->dtype),
        .index = index,
        .offset = first_row * a->row_stride + column,
        .out_offset = first_row * a->heads * a->depth + column,
        .out_stride = a->heads * a->depth,
        .score_stride = job->score_stride,
        .depth_stride = job->depth_stride,
        .scale = 1 / sqrtf((float)a->depth),
        .key = stream_key(a->dropout.stream),
    };
    for (int i = 0; i < ROOMS; i++)
        h.room[i] = job->scratch + worker * job->offsets[ROOMS] + job->offsets[i];
    return h;
}

/* Positions [rows) of one of the head's tensors, for a product that sums over the depth. */
static operand positions(const head *h, const void *data, int64_t offset, int64_t stride,
                         span rows) {
    buffer start = buffer_from(buffer_of(data, h->a.dtype), offset + rows.first * stride);
    return (operand){start, rows.end - rows.first, h->a.depth, stride, 1};
}

static operand in_qkv(const head *h, const void *data, span rows) {
    return positions(h, data, h->offset, h->a.row_stride, rows);
}

static operand in_out(const head *h, const void *data, span rows) {
    return positions(h, data, h->out_offset, h->out_stride, rows);
}

/* The same matrix, for a product that sums over its other axis. */
static operand flipped(operand x) { return (operand){x.start, x.k, x.count, x.k_stride, x.stride}; }

static word_panels panels_of(operand x, float *room) {
    return ISA(pack_panels)(&x, is_paired(x.start.dtype), room);
}

static void multiply(operand a, float *room, word_panels b, int64_t columns, word_rows c,
                     bool accumulate) {
    const bool paired = is_paired(a.start.dtype);
    product p = {
        a.count, columns,   words_in(a.k, paired), ISA(pack_rows)(&a, paired, room), b, c, 1,
        paired,  accumulate};
    ISA(multiply)(&p);
}

LANE_FN lane dropout_at(const head *h, int64_t query, int64_t key) {
    int64_t position = (h->index * h->a.length + query) * h->a.length + key;
    return dropout_factor(h->key, position, h->a.dropout.probability);
}

/* A head's rows lie far apart, where the processor's own prefetching does not follow. */
static void prefetch_rows(operand x) {
    for (int64_t row = 0; row < x.count; row++) prefetch_run(x.start, row * x.stride, x.k);
}

/* Starts to fetch a band of the next head's inputs, which lie right after this one's. */
static void prefetch_next_head(const head *h, span band) {
    void *const inputs[] = {h->a.q, h->a.k, h->a.v};
    for (int i = 0; i < COUNT_OF(inputs) && (h->index + 1) % h->a.heads; i++)
        prefetch_rows(in_qkv(h, element_at(inputs[i], h->a.dtype, h->a.depth), band));
}

static void store_rows(operand to, word_rows from, const float *factors) {
    for (int64_t row = 0; row < to.count; row++) {
        const float factor = factors ? factors[row] : 1;
        FOR_LANES (i, n, to.k) {
            lane x = *(const lane *)(from.words + row * from.stride + i);
            lane_store(to.start, row * to.stride + i, n, x * factor);
        }
    }
}

static void clear(buffer row, int64_t first, int64_t end) {
    FOR_LANES (i, n, end - first) lane_store(row, first + i, n, lane_of(0));
}

/* ---- Forward */

/* Turns a band's scores into weights that are not yet divided by their sums, zero past the
 * diagonal, and gives the inverses of those sums. */
LANE_FN void weigh_band(hst_dtype dtype, const head *h, span band, float *inverse_sums) {
    const int64_t rows = band.end - band.first, stride = h->score_stride;
    const bool drops = h->a.dropout.probability > 0;
    const float rate = h->scale * LOG2_E;
    float peaks[BAND], sums[BAND] = {0};
    for (int64_t row = 0; row < rows; row++) {
        const float *scores = h->room[SCORES] + row * stride;
        lane peak = lane_of(-INFINITY);
        FOR_LANES (i, n, band.first + row + 1)
            peak = lane_max(peak, first_lanes(*(const lane *)(scores + i), n, -INFINITY));
        peaks[row] = lane_largest(peak);
    }
    for (int64_t row = 0; row < rows; row++) {
        const float *scores = h->room[SCORES] + row * stride;
        const buffer weights = buffer_from(buffer_of(h->room[WEIGHTS], dtype), row * stride);
        const int64_t query = band.first + row;
        lane sum = lane_of(0);
        FOR_LANES (i, n, query + 1) {
            lane weight = lane_exp2((*(const lane *)(scores + i) - peaks[row]) * rate);
            weight = first_lanes(weight, n, 0);
            sum += weight;
            lane_store(weights, i, LANES, drops ? weight * dropout_at(h, query, i) : weight);
        }
        clear(weights, round_up(query + 1, LANES), band.first + BAND);
        sums[row] = lane_sum(sum);
    }
    FOR_LANES (i, n, rows) {
        lane sum = load_floats(sums + i, n);
        store_floats(inverse_sums + i, n, 1.0F / sum);
        store_floats(h->a.log_sums + h->index * h->a.length + band.first + i, n,
                     load_floats(peaks + i, n) * h->scale + lane_log(sum));
    }
}

static void forward_task(const void *argument, int64_t task, int worker) {
    const attention_job *job = argument;
    const attention_args *a = &job->args->forward;
    const head h = head_of(job, task, worker);
    const span all = {0, a->length};
    const word_panels keys = panels_of(in_qkv(&h, a->k, all), h.room[KEYS]);
    const word_panels values = panels_of(flipped(in_qkv(&h, a->v, all)), h.room[FLIPPED]);
    const word_rows scores = {h.room[SCORES], h.score_stride},
                    mixed = {h.room[BAND_SUMS], h.depth_stride};

    for (int64_t first = 0; first < a->length; first += BAND) {
        const span band = {first, min64(first + BAND, a->length)};
        float inverse_sums[BAND];
        prefetch_rows(in_out(&h, a->out, band));
        prefetch_next_head(&h, band);
        multiply(in_qkv(&h, a->q, band), h.room[ROWS], keys, band.end, scores, false);
        if (h.paired)
            weigh_band(HST_BF16, &h, band, inverse_sums);
        else
            weigh_band(HST_FP32, &h, band, inverse_sums);
        /* An odd count of keys takes in one of the zeros, and so the weights need no packing. */
        operand weights = {{h.room[WEIGHTS], word_dtype(a->dtype)},
                           band.end - first,
                           round_up(band.end, 1 + h.paired),
                           h.score_stride,
                           1};
        multiply(weights, NULL, values, a->depth, mixed, false);
        store_rows(in_out(&h, a->out, band), mixed, inverse_sums);
    }
}

/* ---- Backward */

/* Fills the band's rows of the slab's weights and score gradients, zero past the diagonal. */
LANE_FN void derive_band(hst_dtype dtype, const head *h, const void *out_gradient, span band) {
    const int64_t rows = band.end - band.first, stride = h->score_stride;
    const bool drops = h->a.dropout.probability > 0;
    const float scale = h->scale;

    /* The softmax's derivative needs each row's mean pull, which equals out . out_gradient. */
    const operand out = in_out(h, h->a.out, band), gradient = in_out(h, out_gradient, band);
    float mean_pulls[BAND];
    for (int64_t row = 0; row < rows; row++) {
        lane sum = lane_of(0);
        FOR_LANES (i, n, out.k) {
            int64_t index = row * out.stride + i;
            sum += lane_load(out.start, index, n) * lane_load(gradient.start, index, n);
        }
        mean_pulls[row] = lane_sum(sum);
    }

    for (int64_t row = 0; row < rows; row++) {
        const int64_t query = band.first + row, start = query % SLAB * stride;
        const float *scores = h->room[SCORES] + row * stride,
                    *pulls = h->room[PULLS] + row * stride;
        const buffer weights = buffer_from(buffer_of(h->room[WEIGHTS], dtype), start);
        const buffer gradients = buffer_from(buffer_of(h->room[SCORE_GRADIENTS], dtype), start);
        const float log_sum = h->a.log_sums[h->index * h->a.length + query];
        FOR_LANES (i, n, query + 1) {
            lane weight =
                first_lanes(exp_below(*(const lane *)(scores + i) * scale, log_sum), n, 0);
            lane kept = drops ? weight * dropout_at(h, query, i) : weight;
            lane pull = first_lanes(*(const lane *)(pulls + i), n, 0);
            lane_store(weights, i, LANES, kept);
            lane_store(gradients, i, LANES, (kept * pull - weight * mean_pulls[row]) * scale);
        }
        clear(weights, round_up(query + 1, LANES), round_up(query + 1, SLAB));
        clear(gradients, round_up(query + 1, LANES), round_up(query + 1, SLAB));
    }
}

static void backward_task(const void *argument, int64_t task, int worker) {
    const attention_job *job = argument;
    const attention_backward_args *b = job->args;
    const attention_args *a = &b->forward;
    const head h = head_of(job, task, worker);
    const span all = {0, a->length};
    const word_panels keys = panels_of(in_qkv(&h, a->k, all), h.room[KEYS]);
    const word_panels flipped_keys = panels_of(flipped(in_qkv(&h, a->k, all)), h.room[FLIPPED]);
    const word_panels values = panels_of(in_qkv(&h, a->v, all), h.room[VALUES]);
    const word_rows scores = {h.room[SCORES], h.score_stride},
                    pulls = {h.room[PULLS], h.score_stride};
    const word_rows q_sums = {h.room[BAND_SUMS], h.depth_stride},
                    k_sums = {h.room[K_SUMS], h.depth_stride};
    const word_rows v_sums = {h.room[V_SUMS], h.depth_stride};
    const buffer weights = {h.room[WEIGHTS], word_dtype(a->dtype)};
    const buffer score_gradients = {h.room[SCORE_GRADIENTS], weights.dtype};

    /* From the last slab back: it reaches every key, so it can start the sums. */
    for (int64_t index = ceil_div(a->length, SLAB) - 1; index >= 0; index--) {
        const span slab = span_of(index, SLAB, a->length);
        for (int64_t first = slab.first; first < slab.end; first += BAND) {
            const span band = {first, min64(first + BAND, slab.end)};
            prefetch_rows(in_out(&h, b->out_gradient, band));
            prefetch_rows(in_out(&h, a->out, band));
            prefetch_rows(in_qkv(&h, b->q_gradient, band));
            prefetch_rows(in_qkv(&h, b->k_gradient, band));
            prefetch_rows(in_qkv(&h, b->v_gradient, band));
            prefetch_next_head(&h, band);
            multiply(in_qkv(&h, a->q, band), h.room[ROWS], keys, band.end, scores, false);
            multiply(in_out(&h, b->out_gradient, band), h.room[ROWS], values, band.end, pulls,
                     false);
            if (h.paired)
                derive_band(HST_BF16, &h, b->out_gradient, band);
            else
                derive_band(HST_FP32, &h, b->out_gradient, band);
            operand rows = {buffer_from(score_gradients, first % SLAB * h.score_stride),
                            band.end - first, round_up(band.end, 1 + h.paired), h.score_stride, 1};
            multiply(rows, NULL, flipped_keys, a->depth, q_sums, false);
            store_rows(in_qkv(&h, b->q_gradient, band), q_sums, NULL);
        }
        const bool accumulate = slab.end < a->length;
        operand by_key = {weights, slab.end, slab.end - slab.first, 1, h.score_stride};
        multiply(by_key, h.room[ROWS],
                 panels_of(flipped(in_out(&h, b->out_gradient, slab)), h.room[PANELS]), a->depth,
                 v_sums, accumulate);
        by_key.start = score_gradients;
        multiply(by_key, h.room[ROWS], panels_of(flipped(in_qkv(&h, a->q, slab)), h.room[PANELS]),
                 a->depth, k_sums, accumulate);
    }
    store_rows(in_qkv(&h, b->k_gradient, all), k_sums, NULL);
    store_rows(in_qkv(&h, b->v_gradient, all), v_sums, NULL);
}

static hst_status run_heads(hst_device *device, const attention_backward_args *a, task_fn run) {
    const int64_t heads = a->forward.batch * a->forward.heads;
    attention_job job = lay_out(a);
    block *scratch = device_take(device, min64(device->threads.count, heads) * job.offsets[ROOMS] *
                                             sizeof(float));
    if (!scratch) return HST_OUT_OF_MEMORY;
    job.scratch = scratch->data;
    hst_parallel_for(&device->threads, heads, run, &job);
    hst_pool_give(scratch);
    return HST_OK;
}

hst_status ISA(attention)(hst_device *device, const attention_args *a) {
    return run_heads(device, &(attention_backward_args){.forward = *a}, forward_task);
}

hst_status ISA(attention_backward)(hst_device *device, const attention_backward_args *a) {
    return run_heads(device, a, backward_task);
}
