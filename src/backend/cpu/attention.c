/* Causal attention. A task is one head of one sequence. Its keys and values are packed once, and
 * its queries go by in bands, so only a band's scores exist at a time, and only up to the
 * diagonal. The backward pass makes the weights again from each row's saved log-sum. */
#include "backend/cpu/gemm/tile.h"

#include "math/random.h"

#include <string.h>

/* The gradients of keys and values sum over queries, and take several bands at once. */
enum { BAND = 16, SLAB = 4 * BAND };

typedef struct {
    const attention_backward_args *args;
    int64_t scratch_size;
    float *scratch;
} attention_job;

typedef struct {
    attention_args a;
    bool paired;
    int64_t index;              /* among batch * heads */
    int64_t offset, out_offset; /* of position 0, in q, k and v and in out */
    int64_t out_stride;
    int64_t score_stride, depth_stride; /* of scratch rows */
    float scale;
    uint64_t key;
    float *scratch; /* NULL while only measuring */
    int64_t scratch_used;
} head;

static head head_of(const attention_args *a, int64_t index, float *scratch) {
    const int64_t first_row = index / a->heads * a->length, column = index % a->heads * a->depth;
    return (head){
        .a = *a,
        .paired = is_paired(a->dtype),
        .index = index,
        .offset = first_row * a->row_stride + column,
        .out_offset = first_row * a->heads * a->depth + column,
        .out_stride = a->heads * a->depth,
        .score_stride = round_up(a->length, SLAB) + 2L * LANES,
        .depth_stride = round_up(a->depth, LANES),
        .scale = 1 / sqrtf((float)a->depth),
        .key = stream_key(a->dropout.stream),
        .scratch = scratch,
    };
}

static float *carve(head *h, int64_t words) {
    float *start = h->scratch ? h->scratch + h->scratch_used : NULL;
    h->scratch_used += round_up(words, CACHE_LINE);
    return start;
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

static word_panels panels_of(operand x, float *room) { return ISA(pack_panels)(&x, room); }

static void multiply(operand a, float *room, word_panels b, int64_t columns, word_rows c,
                     bool accumulate) {
    const bool paired = is_paired(a.start.dtype);
    product p = {a.count, columns,   words_in(a.k, paired), ISA(pack_rows)(&a, room), b, c, 1,
                 paired,  accumulate};
    ISA(multiply)(&p);
}

LANE_FN lane dropout_at(const head *h, int64_t query, int64_t key) {
    int64_t position = (h->index * h->a.length + query) * h->a.length + key;
    return dropout_factor(h->key, position, h->a.dropout.probability);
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

typedef struct {
    float *keys, *values, *queries, *scores, *weights, *mixed;
} forward_scratch;

static forward_scratch carve_forward(head *h) {
    const int64_t length = h->a.length, depth = h->a.depth;
    forward_scratch s;
    s.keys = carve(h, packed_panels_size(length, words_in(depth, h->paired)));
    s.values = carve(h, packed_panels_size(depth, words_in(length, h->paired)));
    s.queries = carve(h, packed_rows_size(BAND, depth));
    s.scores = carve(h, BAND * h->score_stride);
    s.weights = carve(h, BAND * h->score_stride);
    s.mixed = carve(h, BAND * h->depth_stride);
    return s;
}

/* Turns a band's scores into weights that are not yet divided by their sums, zero past the
 * diagonal, and gives the inverses of those sums. */
LANE_FN void weigh_band(hst_dtype dtype, const head *h, const forward_scratch *s, span band,
                        float *inverse_sums) {
    const int64_t rows = band.end - band.first, stride = h->score_stride;
    const bool drops = h->a.dropout.probability > 0;
    const float rate = h->scale * LOG2_E;
    float peaks[BAND], sums[BAND] = {0};
    for (int64_t row = 0; row < rows; row++) {
        const float *scores = s->scores + row * stride;
        lane peak = lane_of(-INFINITY);
        FOR_LANES (i, n, band.first + row + 1)
            peak = lane_max(peak, first_lanes(*(const lane *)(scores + i), n, -INFINITY));
        peaks[row] = lane_largest(peak);
    }
    for (int64_t row = 0; row < rows; row++) {
        const float *scores = s->scores + row * stride;
        const buffer weights = buffer_from(buffer_of(s->weights, dtype), row * stride);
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
    head h = head_of(a, task, job->scratch + worker * job->scratch_size);
    const forward_scratch s = carve_forward(&h);
    const span all = {0, a->length};
    const word_panels keys = panels_of(in_qkv(&h, a->k, all), s.keys);
    const word_panels values = panels_of(flipped(in_qkv(&h, a->v, all)), s.values);
    const word_rows scores = {s.scores, h.score_stride}, mixed = {s.mixed, h.depth_stride};

    for (int64_t first = 0; first < a->length; first += BAND) {
        const span band = {first, min64(first + BAND, a->length)};
        float inverse_sums[BAND];
        multiply(in_qkv(&h, a->q, band), s.queries, keys, band.end, scores, false);
        if (h.paired)
            weigh_band(HST_BF16, &h, &s, band, inverse_sums);
        else
            weigh_band(HST_FP32, &h, &s, band, inverse_sums);
        /* An odd count of keys takes in one of the zeros, and so the weights need no packing. */
        operand weights = {{s.weights, word_dtype(a->dtype)},
                           band.end - first,
                           round_up(band.end, 1 + h.paired),
                           h.score_stride,
                           1};
        multiply(weights, NULL, values, a->depth, mixed, false);
        store_rows(in_out(&h, a->out, band), mixed, inverse_sums);
    }
}

/* ---- Backward */

typedef struct {
    float *keys, *flipped_keys, *values, *rows, *panels;
    float *scores, *pulls;            /* a band: q k^T, and the weights' gradient */
    float *weights, *score_gradients; /* a slab */
    float *q_sums, *k_sums, *v_sums;
} backward_scratch;

static backward_scratch carve_backward(head *h) {
    const int64_t length = h->a.length, depth = h->a.depth;
    backward_scratch s;
    s.keys = carve(h, packed_panels_size(length, words_in(depth, h->paired)));
    s.values = carve(h, packed_panels_size(length, words_in(depth, h->paired)));
    s.flipped_keys = carve(h, packed_panels_size(depth, words_in(length, h->paired)));
    s.rows = carve(h, max64(packed_rows_size(BAND, depth), packed_rows_size(length, SLAB)));
    s.panels = carve(h, packed_panels_size(depth, SLAB));
    s.scores = carve(h, BAND * h->score_stride);
    s.pulls = carve(h, BAND * h->score_stride);
    s.weights = carve(h, SLAB * h->score_stride);
    s.score_gradients = carve(h, SLAB * h->score_stride);
    s.q_sums = carve(h, BAND * h->depth_stride);
    s.k_sums = carve(h, 2 * length * h->depth_stride);
    s.v_sums = s.k_sums ? s.k_sums + length * h->depth_stride : NULL;
    return s;
}

/* Fills the band's rows of the slab's weights and score gradients, zero past the diagonal. */
LANE_FN void derive_band(hst_dtype dtype, const head *h, const backward_scratch *s,
                         const void *out_gradient, span band) {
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
        const float *scores = s->scores + row * stride, *pulls = s->pulls + row * stride;
        const buffer weights = buffer_from(buffer_of(s->weights, dtype), start);
        const buffer gradients = buffer_from(buffer_of(s->score_gradients, dtype), start);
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
    head h = head_of(a, task, job->scratch + worker * job->scratch_size);
    const backward_scratch s = carve_backward(&h);
    const span all = {0, a->length};
    const word_panels keys = panels_of(in_qkv(&h, a->k, all), s.keys);
    const word_panels flipped_keys = panels_of(flipped(in_qkv(&h, a->k, all)), s.flipped_keys);
    const word_panels values = panels_of(in_qkv(&h, a->v, all), s.values);
    const word_rows scores = {s.scores, h.score_stride}, pulls = {s.pulls, h.score_stride};
    const word_rows q_sums = {s.q_sums, h.depth_stride}, k_sums = {s.k_sums, h.depth_stride};
    const word_rows v_sums = {s.v_sums, h.depth_stride};
    const buffer weights = {s.weights, word_dtype(a->dtype)};
    const buffer score_gradients = {s.score_gradients, weights.dtype};

    /* From the last slab back: it reaches every key, so it can start the sums. */
    for (int64_t index = ceil_div(a->length, SLAB) - 1; index >= 0; index--) {
        const span slab = span_of(index, SLAB, a->length);
        for (int64_t first = slab.first; first < slab.end; first += BAND) {
            const span band = {first, min64(first + BAND, slab.end)};
            multiply(in_qkv(&h, a->q, band), s.rows, keys, band.end, scores, false);
            multiply(in_out(&h, b->out_gradient, band), s.rows, values, band.end, pulls, false);
            if (h.paired)
                derive_band(HST_BF16, &h, &s, b->out_gradient, band);
            else
                derive_band(HST_FP32, &h, &s, b->out_gradient, band);
            operand rows = {buffer_from(score_gradients, first % SLAB * h.score_stride),
                            band.end - first, round_up(band.end, 1 + h.paired), h.score_stride, 1};
            multiply(rows, NULL, flipped_keys, a->depth, q_sums, false);
            store_rows(in_qkv(&h, b->q_gradient, band), q_sums, NULL);
        }
        const bool accumulate = slab.end < a->length;
        operand by_key = {weights, slab.end, slab.end - slab.first, 1, h.score_stride};
        multiply(by_key, s.rows, panels_of(flipped(in_out(&h, b->out_gradient, slab)), s.panels),
                 a->depth, v_sums, accumulate);
        by_key.start = score_gradients;
        multiply(by_key, s.rows, panels_of(flipped(in_qkv(&h, a->q, slab)), s.panels), a->depth,
                 k_sums, accumulate);
    }
    store_rows(in_qkv(&h, b->k_gradient, all), k_sums, NULL);
    store_rows(in_qkv(&h, b->v_gradient, all), v_sums, NULL);
}

static hst_status run_heads(hst_device *device, const attention_backward_args *a, int64_t words,
                            task_fn run) {
    const int64_t heads = a->forward.batch * a->forward.heads;
    block *scratch =
        device_take(device, min64(device->threads.count, heads) * words * sizeof(float));
    if (!scratch) return HST_OUT_OF_MEMORY;
    attention_job job = {a, words, scratch->data};
    hst_parallel_for(&device->threads, heads, run, &job);
    hst_pool_give(scratch);
    return HST_OK;
}

hst_status ISA(attention)(hst_device *device, const attention_args *a) {
    head measured = head_of(a, 0, NULL);
    carve_forward(&measured);
    return run_heads(device, &(attention_backward_args){.forward = *a}, measured.scratch_used,
                     forward_task);
}

hst_status ISA(attention_backward)(hst_device *device, const attention_backward_args *a) {
    head measured = head_of(&a->forward, 0, NULL);
    carve_backward(&measured);
    return run_heads(device, a, measured.scratch_used, backward_task);
}
