/* The backward pass, and the gradients that it leaves. */
#include "tensor/tape.h"

/* Makes `value` the gradient of a node that has its shape. A node on the tape holds itself alive
 * while its gradient waits to be passed on. */
static void set_gradient(node *n, const tensor *value) {
    if (has_failed(value)) return;
    if (n->kind && !n->gradient.storage) n->references++;
    hst_assign(&n->gradient, value);
}

void hst_drop_gradient(node *n) {
    hst_storage_release(n->gradient.storage);
    n->gradient.storage = NULL;
}

/* Gives the node a gradient that is safe to write, and says whether it holds anything yet. */
static bool own_gradient(node *n) {
    const tensor *held = &n->gradient;
    const bool exists = held->storage != NULL;
    if (exists && held->storage->references == 1 && held->storage->memory) return true;
    tensor *fresh = hst_empty(held->context, held->dtype, held->shape);
    if (exists) hst_copy_into(fresh, held);
    set_gradient(n, fresh);
    hst_release(hst_handle(fresh));
    return exists;
}

gradient_sink hst_sink(node *self, int index) {
    node *n = self->inputs[index];
    if (!n) return (gradient_sink){0};
    const bool accumulate = own_gradient(n);
    return (gradient_sink){buffer_in(&n->gradient), accumulate};
}

tensor *hst_whole_gradient(node *self, int index) {
    node *n = self->inputs[index];
    if (!own_gradient(n)) hst_map((map_args){.op = MAP_FILL}, &n->gradient, 0, NULL);
    return &n->gradient;
}

static hst_tensor *sum_to(hst_tensor *x, hst_shape shape) {
    const hst_shape from = hst_shape_of(x);
    for (int axis = 0, extra = from.rank - shape.rank; axis < from.rank; axis++)
        if (from.dims[axis] != 1 && (axis < extra || shape.dims[axis - extra] == 1))
            x = hst_sum(hst_to(x, HST_FP32), axis);
    return hst_reshape(x, shape);
}

static void accumulate(node *n, hst_tensor *gradient) {
    if (!hst_same_shape(hst_shape_of(gradient), n->gradient.shape))
        gradient = sum_to(gradient, n->gradient.shape);
    const tensor *addend = hst_open(gradient, "backward");
    if (!n->gradient.storage) {
        set_gradient(n, hst_values(addend, n->gradient.dtype));
    } else {
        own_gradient(n);
        hst_map((map_args){.op = MAP_ADD}, &n->gradient, 2,
                (const tensor *[]){&n->gradient, addend});
    }
}

void hst_accumulate(node *self, int index, hst_tensor *gradient) {
    if (self->inputs[index]) accumulate(self->inputs[index], gradient);
}

static void pass_on(hst_context *context, node *n) {
    if (n->is_spent)
        hst_poison(context, HST_INVALID,
                   "backward: an earlier pass has been through this %s and released its inputs",
                   n->kind->name);
    scope temporaries = hst_enter(context);
    hst_tensor *gradient = hst_handle(hst_adopt(&n->gradient));
    hst_drop_gradient(n);
    context->modes.place = n->place;
    context->modes.has_narrow_sums = n->has_narrow_sums;
    if (!context->error) n->kind->backward(n, gradient);
    if (context->inspection) hst_inspect_node(n);
    hst_leave(context, temporaries, NULL);
    hst_node_spend(n);
}

void hst_backward_from(const tensor *loss, const tensor *seed) {
    hst_context *context = loss->context;
    if (hst_element_count(loss->shape) != 1)
        hst_poison(context, HST_INVALID, "backward: the loss has shape %s, not one element",
                   hst_shape_text(loss->shape).text);
    if (!loss->node)
        hst_poison(context, HST_INVALID,
                   "backward: the loss depends on no parameter, or was made with recording off");
    if (context->error || !loss->node) return;

    scope pass = hst_enter(context);
    context->modes.recording = false;
    context->modes.policy = NULL;
    accumulate(loss->node, hst_handle(hst_adopt(seed)));

    /* Every user of a node is later on the tape, so its gradient is whole when the walk gets there.
     * After an error the walk goes on, only to release the gradients that were waiting. */
    for (node *n = loss->node->kind ? loss->node : NULL, *earlier; n; n = earlier) {
        const bool has_gradient = n->gradient.storage != NULL;
        if (has_gradient) pass_on(context, n);
        earlier = n->earlier;
        if (has_gradient) hst_node_release(n);
    }
    hst_leave(context, pass, NULL);
}

hst_status hst_backward(hst_tensor *loss) {
    const tensor *t = hst_open(loss, "backward");
    if (!t) return HST_INVALID;
    hst_backward_from(t, &t->context->one);
    return hst_take_error(t->context);
}

static tensor *open_parameter(hst_tensor *parameter, const char *user) {
    tensor *t = hst_open(parameter, user);
    if (!t || (t->node && t->node->name)) return t;
    return hst_poison(t->context, HST_INVALID, "%s: the tensor is not a parameter", user);
}

hst_tensor *hst_gradient(hst_tensor *parameter) {
    const tensor *t = open_parameter(parameter, "gradient");
    if (!t || !t->node) return hst_handle(t);
    const tensor *gradient = &t->node->gradient;
    if (!gradient->storage) return hst_full(t->context, t->dtype, t->shape, 0);
    tensor *copy = hst_empty(t->context, t->dtype, t->shape);
    hst_copy_into(copy, gradient);
    return hst_handle(copy);
}

void hst_zero_gradient(hst_tensor *parameter) {
    const tensor *t = open_parameter(parameter, "zero_gradient");
    if (t && t->node) hst_drop_gradient(t->node);
}
