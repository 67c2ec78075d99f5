/* The tape: a list of nodes in the order that their ops ran, each alive while a tensor or a later
 * node refers to it. */
#include "tensor/tape.h"

#include <string.h>

static node *new_node(tensor *result, size_t extra_bytes) {
    hst_context *context = result->context;
    const size_t bytes = sizeof(node) + extra_bytes;
    block *self = context->error ? NULL : hst_pool_take(&context->device->on_host, bytes);
    if (!self) {
        hst_keep_error(context, HST_OUT_OF_MEMORY);
        return NULL;
    }
    node *n = memset(self->data, 0, bytes);
    n->self = self;
    n->references = 1;
    n->gradient = (tensor){.context = context, .dtype = result->dtype};
    hst_set_contiguous_shape(&n->gradient, result->shape);
    hst_node_release(result->node);
    return result->node = n;
}

hst_tensor *hst_record(const op *call, tensor *result, const tensor *const *saved) {
    const op_kind *kind = call->kind;
    bool is_needed = false;
    for (int i = 0; i < kind->inputs; i++) is_needed |= needs_gradient(call, i);
    node *n = is_needed ? new_node(result, kind->saved * sizeof(saved_tensor)) : NULL;
    if (!n) return hst_handle(result);

    n->kind = kind;
    n->settings = call->settings;
    n->place = call->context->modes.place;
    n->has_narrow_sums = call->context->modes.has_narrow_sums;
    if (call->context->modes.has_fp32_gradients) n->gradient.dtype = HST_FP32;
    n->earlier = call->context->latest;
    if (n->earlier) n->earlier->later = n;
    call->context->latest = n;
    for (int i = 0; i < kind->inputs; i++) {
        n->inputs[i] = call->in[i] ? call->in[i]->node : NULL;
        if (n->inputs[i]) n->inputs[i]->references++;
    }
    for (int i = 0; i < kind->saved; i++) {
        if (!saved[i]) continue;
        n->saved[i] = (saved_tensor){*saved[i], saved[i]->storage->version};
        n->saved[i].value.node = NULL; /* a saved result would hold its own node */
        saved[i]->storage->references++;
    }
    return hst_handle(result);
}

tensor *hst_saved(node *self, int index) {
    const saved_tensor *saved = &self->saved[index];
    if (!saved->value.storage) return NULL;
    if (saved->value.storage->version != saved->version)
        hst_poison(
            saved->value.context, HST_INVALID,
            "backward: a tensor %s that %s saved has been written since, by hst_write or a step",
            hst_shape_text(saved->value.shape).text, self->kind->name);
    return hst_adopt(&saved->value);
}

/* Drops one reference. A node that has lost its last leaves the tape, and joins `doomed`. */
static node *unreference(node *n, node *doomed) {
    if (!n || --n->references > 0) return doomed;
    if (n->earlier) n->earlier->later = n->later;
    if (n->kind) *(n->later ? &n->later->earlier : &n->gradient.context->latest) = n->earlier;
    n->later = doomed;
    return n;
}

static node *let_go(node *n, node *doomed) {
    for (int i = 0; n->kind && !n->is_spent && i < n->kind->saved; i++)
        hst_storage_release(n->saved[i].value.storage);
    for (int i = 0; i < OP_INPUTS; i++) {
        doomed = unreference(n->inputs[i], doomed);
        n->inputs[i] = NULL;
    }
    n->is_spent = true;
    return doomed;
}

/* A loop and not a recursion, since a graph can be deeper than the stack. */
static void free_nodes(node *doomed) {
    while (doomed) {
        node *n = doomed;
        doomed = let_go(n, n->later);
        hst_storage_release(n->gradient.storage);
        hst_pool_give(n->self);
    }
}

void hst_node_release(node *released) { free_nodes(unreference(released, NULL)); }
void hst_node_spend(node *spent) { free_nodes(let_go(spent, NULL)); }

hst_tensor *hst_parameter(const char *name, hst_tensor *x) {
    tensor *t = hst_open(x, "parameter");
    if (!t) return NULL;
    if (!name)
        hst_poison(t->context, HST_INVALID, "parameter: the name is NULL");
    else if (!is_computable(t->dtype) || !hst_is_contiguous(t))
        hst_poison(t->context, HST_INVALID,
                   "parameter: \"%s\" must be contiguous, and fp32, bf16 or fp16", name);
    else if (t->storage && t->storage->is_trained)
        hst_poison(t->context, HST_INVALID,
                   "parameter: the memory of \"%s\" is already in a trainer", name);
    node *leaf = name ? new_node(t, strlen(name) + 1) : NULL;
    if (!leaf) return hst_handle(&t->context->poison.value);
    leaf->name = memcpy(leaf->saved, name, strlen(name) + 1);
    return x;
}

const char *hst_name_of(hst_tensor *x) {
    const tensor *t = hst_open(x, "name_of");
    return t && t->node ? t->node->name : NULL;
}
