/* How an op is defined and run, and the tape that it leaves its node on. */
#ifndef HST_TAPE_H
#define HST_TAPE_H

#include "tensor/tensor.h"

enum { OP_INPUTS = 4 };

/* An op's arguments other than tensors. Its node keeps a copy for the derivative. */
typedef struct {
    map_op map;
    reduce_op reduce;
    int axes[2];
    int64_t start, length;
    hst_shape shape;
    float constants[2];
    hst_dtype dtype;
    hst_activation activation;
    dropout_mask dropout;
    int heads;
} op_settings;

typedef struct op_kind op_kind;

/* One call. */
typedef struct {
    const op_kind *kind;
    hst_context *context;
    tensor *in[OP_INPUTS]; /* NULL where an optional one is absent */
    op_settings settings;
    hst_dtype dtype; /* what autocast has chosen for the result */
} op;

struct op_kind {
    const char *name;            /* as policies know it */
    bool is_product;             /* each input then arrives in the op's dtype or in fp32 */
    int inputs, optional_inputs; /* the optional ones come last */
    unsigned integer_inputs;     /* a bit for each input that may be i32 */
    int saved;                   /* how many tensors its node keeps */
    /* Runs in a scope of its own, so it need not release what it makes. May return NULL once it
     * has failed. */
    hst_tensor *(*forward)(op *call);
    /* Passes the gradient on, with hst_accumulate or hst_sink. Also runs in its own scope. */
    void (*backward)(node *self, hst_tensor *gradient);
};

typedef struct {
    tensor value;
    uint64_t version;
} saved_tensor;

struct node {
    block *self;
    int64_t references;
    const op_kind *kind; /* NULL in a parameter's node, which is not on the tape */
    const char *name;    /* of a parameter */
    bool is_spent;       /* a backward pass has been through, and released what it saved */
    bool has_narrow_sums;
    op_place place;
    node *earlier, *later;
    node *inputs[OP_INPUTS];
    op_settings settings;
    /* Has the dtype and shape of the node's result, and storage once a gradient has arrived. */
    tensor gradient;
    saved_tensor saved[];
};

/* ---- op.c: the forward side */

hst_tensor *hst_apply(const op_kind *kind, op_settings settings, hst_tensor *const *inputs);
#define APPLY(kind, settings, ...) hst_apply(kind, settings, (hst_tensor *[OP_INPUTS]){__VA_ARGS__})
#define NO_SETTINGS ((op_settings){0})

/* Fails with "`op`: `message`", and returns the poison. */
hst_tensor *hst_refuse(const op *call, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* `role "name" [2, 3]`, for messages. */
typedef struct {
    char text[256];
} tensor_text;

tensor_text hst_describe(const char *role, const tensor *x);

/* Makes a negative axis positive. False, with the error set, if input 0 has no such axis. */
bool hst_resolve_axis(const op *call, int *axis);

/* Checks a probability, and gives the mask to use: one that drops nothing outside training. */
dropout_mask hst_dropout_mask(const op *call, float probability);

hst_dtype hst_wider(hst_dtype a, hst_dtype b);
hst_dtype hst_widest_input(const op *call, int first);

static inline hst_tensor *input(const op *call, int index) { return hst_handle(call->in[index]); }

static inline bool needs_gradient(const op *call, int index) {
    return call->context->modes.recording && call->in[index] && call->in[index]->node;
}

/* ---- tape.c: nodes */

/* Puts the call on the tape, if an input needs a gradient, with kind->saved tensors to keep (NULL
 * for any that the derivative will not need). Returns the result's handle. */
hst_tensor *hst_record(const op *call, tensor *result, const tensor *const *saved);

void hst_node_release(node *released);

/* Releases a node's hold on its inputs and saved tensors. */
void hst_node_spend(node *spent);

/* A saved tensor, in the current scope; NULL if none was. Fails if it has been written since. */
tensor *hst_saved(node *self, int index);

/* ---- inspect.c: each only while context->inspection is set */

void hst_inspect_op(const op *call, const tensor *result);
void hst_inspect_loss(const tensor *loss); /* between the two passes */
void hst_inspect_node(const node *n);      /* after its derivative */

/* ---- backward.c */

/* Adds to an input's gradient, summing over the axes that it was broadcast along. */
void hst_accumulate(node *self, int index, hst_tensor *gradient);

/* Where a kernel can put an input's gradient directly. Absent if the input needs none. */
gradient_sink hst_sink(node *self, int index);

/* For a kernel that adds to a part only: all of an input's gradient, zeros if it is new. */
tensor *hst_whole_gradient(node *self, int index);

void hst_drop_gradient(node *n);

/* hst_backward from a gradient of `seed`. Leaves any error pending. */
void hst_backward_from(const tensor *loss, const tensor *seed);

#endif
