/* The inside of tensors and contexts.
 *
 * Errors are sticky here as they are for users: once the context has failed, every function that
 * makes a tensor returns the context's poison (a scalar with no storage) and RUN launches nothing.
 * Ops are therefore written straight through, with no check on each line. */
#ifndef HST_TENSOR_H
#define HST_TENSOR_H

#include "backend/backend.h"

typedef struct node node;

typedef struct storage {
    block *self;
    block *memory; /* NULL if the data is borrowed */
    void *data;
    size_t bytes;
    int64_t references;
    uint64_t version; /* counts writes, so that the tape can tell that a saved value has changed */
    /* While a trainer has these fp32 weights, it keeps this 16-bit copy of them in step. */
    struct storage *working;
    hst_dtype working_dtype;
    bool is_trained;
} storage;

/* A plain value, which holds one reference to its storage and one to its node. */
typedef struct {
    hst_context *context;
    storage *storage;
    node *node; /* where its gradient goes; NULL if it needs none */
    hst_dtype dtype;
    hst_shape shape;
    int64_t offset, strides[HST_MAX_RANK]; /* in elements */
} tensor;

/* What a handle points to. Slots are reused but never freed, and a handle carries its slot's
 * generation in its top bits, which is how a stale one is told from a live one. */
typedef struct slot {
    tensor value;
    uint16_t generation;
    int depth; /* of the scope that owns it */
    struct slot *older, *newer;
} slot;

/* What a report calls an op. One that runs inside another goes by the outer one's name. */
typedef struct {
    const char *op; /* NULL outside any */
    char layer[HST_LAYER_NAME_BYTES];
} op_place;

/* While a batch is run again with checks. */
typedef struct {
    hst_overflow overflow;
    bool is_certain;
} inspection;

typedef struct {
    const hst_policy *policy;                 /* NULL: no autocast */
    bool has_fp32_gradients, has_narrow_sums; /* as the outermost op's policy says */
    op_place place;
    bool recording, training, fusion;
    const tensor *loss_scale; /* what the loss's gradient is expected to be */
} modes;

typedef struct {
    modes modes;
    int depth, open_scopes;
} scope;

/* While a step is captured: the handles that it uses from outside its own scope. */
typedef struct {
    hst_tensor *handle;
    const void *data, *working_data; /* a trainer can move these under a live handle */
} outside_handle;

typedef struct {
    int depth;
    int64_t count;
    outside_handle *handles;
} outside_handles;

struct hst_context {
    hst_device *device;

    modes modes;
    int depth;
    slot *newest;                   /* live slots, in order of depth */
    slot *first_spare, *last_spare; /* a queue, so that a slot rests as long as it can */
    slot poison;
    node *latest; /* the end of the tape */
    tensor one;
    random_stream random;
    outside_handles *watching;         /* optional */
    inspection *inspection;            /* optional */
    hst_policy policies[HST_BF16 + 1]; /* for hst_autocast */
    hst_status error;                  /* pending */
    char message[MESSAGE_BYTES];
    int open_scopes; /* those of hst_scope_begin */
    scope scopes[HST_MAX_SCOPE_DEPTH];
};

/* ---- context.c: errors, handles and scopes */

/* Keeps an error unless one is pending, and returns the poison. */
tensor *hst_poison(hst_context *context, hst_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Keeps the thread's error in the context, if `status` is one. */
void hst_keep_error(hst_context *context, hst_status status);

/* Hands any pending error to the caller, and clears it. */
hst_status hst_take_error(hst_context *context);

#define RUN(context, kernel, ...)                                                                  \
    ((context)->error ? (void)0                                                                    \
                      : hst_keep_error(context, (context)->device->kernels->kernel(                \
                                                    (context)->device, __VA_ARGS__)))

/* The tensor behind a handle: the poison if it cannot be used, and NULL only for NULL. */
tensor *hst_open(hst_tensor *handle, const char *user);
hst_tensor *hst_handle(const tensor *in_slot);
/* Whether a handle is live, with its memory where it was. */
bool hst_is_unmoved(outside_handle seen);

/* A tensor in the current scope with the same storage and node as `value`. */
tensor *hst_adopt(const tensor *value);

scope hst_enter(hst_context *context);
tensor *hst_leave(hst_context *context, scope entered, tensor *keep);

/* ---- storage.c: values and their memory */

storage *hst_storage_new(hst_context *context, size_t bytes);
storage *hst_storage_borrow(hst_context *context, void *data);
void hst_storage_release(storage *released);

/* Replaces the value in `to`, moving the references along. NULL empties it. */
void hst_assign(tensor *to, const tensor *from);

bool hst_is_valid_shape(hst_shape shape);

/* Uninitialised and contiguous. */
tensor *hst_empty(hst_context *context, hst_dtype dtype, hst_shape shape);

/* ---- layout.c: shapes and strides */

int64_t hst_element_count(hst_shape shape);
bool hst_same_shape(hst_shape a, hst_shape b);
bool hst_is_contiguous(const tensor *x);
void hst_set_contiguous_shape(tensor *x, hst_shape shape);

typedef struct {
    char text[24 * HST_MAX_RANK];
} shape_text;

shape_text hst_shape_text(hst_shape shape);

/* out = op(inputs), which are broadcast to its shape. `args` brings the op and its constants. */
void hst_map(map_args args, tensor *out, int inputs, const tensor *const *in);
void hst_copy_into(tensor *out, const tensor *in);
void hst_refresh_working_copy(const tensor *x); /* if it has one */

/* x's values, contiguous and of `dtype`, off the tape. Copies only if it must. */
tensor *hst_values(const tensor *x, hst_dtype dtype);

static inline bool has_failed(const tensor *x) { return x->context->error != HST_OK; }

static inline void *data_of(const tensor *x) {
    return x && x->storage ? element_at(x->storage->data, x->dtype, x->offset) : NULL;
}

/* An absent tensor gives an absent buffer. */
static inline buffer buffer_in(const tensor *x) {
    return (buffer){data_of(x), x ? x->dtype : HST_FP32};
}

static inline int64_t last_dim(const tensor *x) {
    return x->shape.rank ? x->shape.dims[x->shape.rank - 1] : 1;
}

static inline random_stream next_stream(hst_context *context) {
    context->random.number++;
    return context->random;
}

#endif
