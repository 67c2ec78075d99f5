/* The kernel table: all that a backend provides, with each kernel's contract.
 *
 * Every pointer in a kernel's arguments is to the device's memory, aligned to its dtype on a
 * GPU. Kernels compute in fp32 and round once, on the store. They may run after the call has
 * returned, but always in the order of the calls. Callers have checked shapes and dtypes, and
 * never pass an empty problem. */
#ifndef HST_BACKEND_H
#define HST_BACKEND_H

#include "base/base.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "base/random.h"
#include "math/decision.h"

#include <halfstep/cast.h>
#include <halfstep/ops.h>

/* Contiguous elements. NULL data marks an optional one as absent. */
typedef struct {
    void *data;
    hst_dtype dtype;
} buffer;

typedef struct {
    void *data;
    hst_dtype dtype;
    int64_t row_stride, column_stride, batch_stride;
} matrix;

/* The context's `number`th sequence of random draws. */
typedef struct {
    uint64_t seed, number;
    const uint64_t *shift; /* optional, added to the number: a replayed step draws afresh by it */
} random_stream;

SCALAR_FN uint64_t stream_key(random_stream stream) {
    return random_at(stream.seed, stream.number + (stream.shift ? *stream.shift : 0));
}

/* Element i is dropped or not by dropout_factor(stream_key(stream), i, probability). */
typedef struct {
    float probability;
    random_stream stream;
} dropout_mask;

/* ---- cast: between any two dtypes, with any strides. backend/shared/cast.h defines it. */

enum { OVERFLOWS, FLUSHED, NANS, UNMEASURED, ERROR_SUM, RELATIVE_ERROR_SUM, CAST_SUMS };
enum { LARGEST_ERROR, LARGEST_RELATIVE_ERROR, CAST_MAXIMA };
enum { CAST_BINS = 256 };
#define ERROR_SUM_SCALE 0x1p-16F /* so that an fp32 sum of the largest errors stays finite */

typedef struct {
    double misfits; /* values that the range changed */
    double sums[CAST_SUMS], largest[CAST_MAXIMA];
    int64_t exponents[CAST_BINS + 1];
} cast_summary;

typedef enum { UNSCALED, DIVIDE_BY_SCALE, MULTIPLY_BY_SCALE } cast_scaling;

typedef struct {
    int64_t rows, columns;
    matrix from, to;  /* to.data may be NULL if this measures */
    hst_dtype format; /* to's dtype, unless the rounded values stay in fp32 */
    hst_rounding rounding;
    bool saturates;
    random_stream stream;
    cast_scaling scaling; /* by scales[row * scale_step]; only between formats that fp32 holds */
    const float *scales;
    int64_t scale_step;
    bool measures, histogram;
    /* Written whole, to be added up. Needed if this measures, and for a cast to integers. */
    cast_summary *summaries;
    int64_t parts;
} cast_args;

/* ---- fold: one number for each piece of each row, for the caller to combine. */

typedef enum {
    FOLD_DOT,
    FOLD_SQUARES /* of x * factor */,
    FOLD_SUM,
    FOLD_LARGEST /* magnitude */
} fold_op;
enum { FOLD_PIECE = 8192 };

typedef struct {
    fold_op op;
    int64_t rows, columns;
    matrix x, y; /* with contiguous rows; y is x unless this is a dot */
    float factor;
    float *results; /* [rows, ceil(columns / FOLD_PIECE)] */
} fold_args;

/* Squares leave fp32's range long before the values do. Gives 1 if such a sum can be trusted, and
 * otherwise the factor on the values with which to make it again. */
SCALAR_FN double factor_for_squares(double sum) {
    return sum > 0x1p-60 && sum < INFINITY ? 1 : sum < 1 ? 0x1p90 : 0x1p-80;
}

/* ---- map: out = op(in...) for each element. backend/shared/map.h defines the ops. */

#define MAP_OPS(X)                                                                                 \
    X(FILL, 0)                                                                                     \
    X(POSITION, 0)                                                                                 \
    X(NORMAL, 0)                                                                                   \
    X(COPY, 1)                                                                                     \
    X(AFFINE, 1)                                                                                   \
    X(CLIP, 1)                                                                                     \
    X(DROPOUT, 1)                                                                                  \
    X(EXP, 1)                                                                                      \
    X(LOG, 1)                                                                                      \
    X(SQRT, 1)                                                                                     \
    X(SIGMOID, 1)                                                                                  \
    X(GELU, 1)                                                                                     \
    X(AXPY, 2)                                                                                     \
    X(ADD, 2)                                                                                      \
    X(SUB, 2)                                                                                      \
    X(MUL, 2)                                                                                      \
    X(DIV, 2)                                                                                      \
    X(LESS, 2)                                                                                     \
    X(WHERE, 3)

#define MAP_ENUMERATOR(name, inputs) MAP_##name,
typedef enum { MAP_OPS(MAP_ENUMERATOR) } map_op;
enum { MAP_INPUTS = 3 };

typedef struct {
    void *data;
    hst_dtype dtype;
    int64_t strides[HST_MAX_RANK]; /* in elements; 0 repeats */
} strided;

/* The rank is at least 1. `out` is of a float type, and may be an input with the same strides. */
typedef struct {
    map_op op;
    hst_shape shape;
    strided out, in[MAP_INPUTS];
    float constants[2];
    random_stream stream;
} map_args;

/* ---- reduce: in [outer, length, inner] to out [outer, ceil(length / segment), inner]. */

typedef enum { REDUCE_SUM, REDUCE_MAX /* NaN wins */ } reduce_op;

typedef struct {
    reduce_op op;
    int64_t outer, length, inner, segment;
    buffer in, out;
} reduce_args;

/* ---- gemm: c [m, n] = epilogue(factor * a [m, k] * b [k, n]), summed in fp32. */

/* If set: the sums times alpha and columns[j * column_step] (optional), and the residual times
 * beta. */
typedef struct {
    bool is_set;
    float alpha, beta;
    const float *columns;
    int64_t column_step;
} product_scaling;

/* residual + dropout(activation(sum + bias)). The [m, n] buffers have c's row stride. A residual
 * that is c itself accumulates. A batch has only that and the scaling. */
typedef struct {
    buffer bias;          /* [n], of c's dtype */
    buffer preactivation; /* written, in a's dtype: sum + bias */
    hst_activation activation;
    dropout_mask dropout;
    buffer residual;
    product_scaling scaling;
} epilogue;

/* In each matrix one stride is 1; in c, that is the column's. b may be of an 8-bit format. */
typedef struct {
    int64_t batch, m, n, k;
    matrix a, b, c;
    const float *factor; /* optional */
    epilogue finish;
    int64_t panel_stride; /* if pack_weights has made b into panels; otherwise 0 */
} gemm_args;

typedef struct {
    void *memory; /* from the host's heap */
    matrix b;
    int64_t panel_stride;
} packed_weights;

/* A gradient that a kernel writes, or adds to. */
typedef struct {
    buffer to;
    bool accumulate;
} gradient_sink;

/* ---- epilogue_backward: from the gradient of a gemm's result to that of its sums and its bias. */

typedef struct {
    int64_t rows, columns;
    epilogue finish;
    buffer result_gradient;
    buffer sum_gradient; /* optional; may be result_gradient */
    gradient_sink bias;  /* optional */
} epilogue_backward_args;

/* ---- layer_norm, over rows of `width`. The weight and the bias are fp32. */

typedef struct {
    int64_t rows, width;
    float epsilon;
    buffer x, y;
    const float *weight, *bias;
    float *statistics; /* [rows, 2]: the mean and the inverse deviation */
} layer_norm_args;

typedef struct {
    layer_norm_args forward; /* less y and the bias */
    buffer y_gradient;
    gradient_sink x, weight, bias; /* each optional */
} layer_norm_backward_args;

/* ---- attention: causal softmax(q k^T / sqrt(depth)) v. */

/* q, k and v are [batch, length, heads, depth] with `row_stride` elements between positions, and
 * `out` is that shape, contiguous. All have one dtype. */
typedef struct {
    int64_t batch, length, heads, depth, row_stride;
    hst_dtype dtype;
    void *q, *k, *v, *out;
    float *log_sums;      /* [batch, heads, length]: the log of each softmax's denominator */
    dropout_mask dropout; /* a GPU may draw a mask of its own from the same stream */
} attention_args;

typedef struct {
    attention_args forward;
    void *out_gradient, *q_gradient, *k_gradient, *v_gradient; /* laid out like their tensors */
} attention_backward_args;

/* ---- cross_entropy: each row's loss, and its gradient in place of its logits. */

enum { LOGIT_ALIGNMENT = 64 }; /* divides the row stride, and the first row starts a block */

typedef struct {
    int64_t rows, classes, row_stride;
    buffer logits;
    const int32_t *labels;
    float *losses;
    float factor; /* the gradient is (softmax - one hot) * factor; 0 leaves the logits alone */
} cross_entropy_args;

/* ---- gather: rows[i] = table[i * step + indices[i]]. scatter adds the other way, into fp32.
 *
 * An index outside [0, limit) is an error here and in cross_entropy. A GPU reports it at the next
 * download, and makes the result NaN so that no step is taken in between. */

typedef struct {
    int64_t count, width, limit, step;
    const int32_t *indices;
    buffer table, rows;
} gather_args;

SCALAR_FN int64_t table_offset(const gather_args *a, int64_t row) {
    return (row * a->step + a->indices[row]) * a->width;
}

/* ---- The optimizer's step, over every parameter at once, in chunks. */

enum { STEP_CHUNK = 4096, MOMENT_BLOCK = 128 /* of 8-bit moments, to each base */ };
enum { MEAN, SQUARE, MOMENTS };
enum { SAMPLED, UNDERFLOWED, LOST, HEALTH_COUNTS };

typedef struct {
    int64_t updates, overflows, health[HEALTH_COUNTS];
    update_factors factors
        __attribute__((aligned(CACHE_LINE))); /* apart from the counts, which every worker writes */
} step_progress;

typedef struct {
    int64_t count, first_chunk;
    hst_weight_storage storage;
    void *exact;            /* fp32 weights or their master, or the remainders of split ones */
    buffer narrow;          /* 16-bit weights or, beside fp32 ones, an optional working copy */
    void *moments[MOMENTS]; /* each optional */
    uint32_t *bases;        /* of 8-bit moments */
    buffer gradient;        /* optional: without one, the parameter is left out */
    hst_dtype source_dtype; /* of the gradients, before any accumulation */
    step_progress *progress;
    uint64_t seed;
    hst_group group;
} step_parameter;

/* scan fills `squares`, from the gradients as they are clipped by value. decide runs decide_step on
 * their total, and then advance_parameter on each parameter. Unless the step is skipped, apply runs
 * update_lanes over every element, and count_health over each chunk's sample. */
typedef struct {
    int64_t parameter_count, chunk_count;
    const step_parameter *parameters;
    const int32_t *chunk_owners; /* [chunks] */
    double *chunk_squares;       /* [chunks]: scratch */
    double *squares;             /* [parameters] */
    step_state *state;
    scaler_state *scaler;
    step_rules rules;
    hst_algorithm algorithm;
    hst_moment_storage moments;
} step_args;

/* Reads or sets one parameter's exact values. */
typedef struct {
    step_parameter parameter;
    float *values;
    bool sets;
} master_args;

/* Each is `hst_status name(hst_device *, const arguments *)`. */
#define KERNELS(X)                                                                                 \
    X(cast, cast_args)                                                                             \
    X(fold, fold_args)                                                                             \
    X(map, map_args)                                                                               \
    X(reduce, reduce_args)                                                                         \
    X(gemm, gemm_args)                                                                             \
    X(epilogue_backward, epilogue_backward_args)                                                   \
    X(layer_norm, layer_norm_args)                                                                 \
    X(layer_norm_backward, layer_norm_backward_args)                                               \
    X(attention, attention_args)                                                                   \
    X(attention_backward, attention_backward_args)                                                 \
    X(cross_entropy, cross_entropy_args)                                                           \
    X(gather, gather_args)                                                                         \
    X(scatter, gather_args)                                                                        \
    X(master, master_args)                                                                         \
    X(step_scan, step_args)                                                                        \
    X(step_decide, step_args)                                                                      \
    X(step_apply, step_args)

#define KERNEL_FIELD(name, arguments) hst_status (*name)(hst_device *, const arguments *); // NOLINT

typedef struct {
    const char *name;
    bool is_remote;      /* its memory is not the host's */
    int64_t logit_bytes; /* how many bytes of logits an output head should hold at once */

    hst_status (*query)(hst_device *, hst_device_info *);
    void (*close)(hst_device *); /* optional */

    /* The host's bytes are free for reuse on return. A download waits for all earlier work. */
    hst_status (*upload)(hst_device *, void *to, const void *from_host, size_t bytes);
    hst_status (*download)(hst_device *, void *to_host, const void *from, size_t bytes);

    /* Optional. Between begin and end, calls are recorded and not run. */
    hst_status (*capture_begin)(hst_device *);
    hst_status (*capture_end)(hst_device *, void **graph);
    hst_status (*replay)(hst_device *, void *graph);
    hst_status (*release_graph)(hst_device *, void *graph);

    /* Optional. Copies b into the order that is quickest for products with an a of that dtype. */
    hst_status (*pack_weights)(hst_device *, const gemm_args *, packed_weights *);

    /* Optional limits on the kernels. What they refuse runs as its op's plain definition. */
    bool (*takes_layer_norm)(int64_t width);
    bool (*takes_attention)(hst_device *, const attention_args *);

    KERNELS(KERNEL_FIELD)
} backend;

struct hst_device {
    const backend *kernels;
    void *state; /* the backend's own */
    thread_team threads;
    heap host, memory;      /* `memory` is the device's own */
    pool on_host;           /* for records, and results on their way back */
    pool general, *buffers; /* the first of a list, and the one in use */
    bool is_deterministic;
    bool is_rehearsing; /* what runs now is about to be captured, so tuning it is worth the time */
};

/* A buffer in the device's memory, or NULL with the error set. Return it with hst_pool_give. */
static inline block *device_take(hst_device *device, size_t bytes) {
    return hst_pool_take(device->buffers, bytes);
}

static inline hst_status index_error(int32_t index, int64_t limit) {
    return hst_fail(HST_INVALID, "an index or label of %d is outside [0, %lld)", index,
                    (long long)limit);
}

/* A pool for one captured step alone, or NULL with the error set. */
pool *hst_reserve_pool(hst_device *device);

/* A map over `count` contiguous elements. */
hst_status hst_map_flat(hst_device *device, map_op op, int64_t count, buffer out, buffer in);

#endif
