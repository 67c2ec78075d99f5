/* Finding the op where values first go non-finite, while a batch that overflowed is run again. */
#include "tensor/tape.h"

#include <halfstep/vector.h>
#include <string.h>

static bool is_finite(const tensor *x) {
    if (!x || !x->storage || !is_computable(x->dtype)) return true;
    hst_context *context = x->context;
    const scope temporaries = hst_enter(context);
    hst_array values =
        hst_vector(data_of(hst_values(x, x->dtype)), x->dtype, hst_element_count(x->shape));
    values.device = context->device;
    bool all = true;
    if (!context->error) hst_keep_error(context, hst_all_finite(values, &all));
    hst_leave(context, temporaries, NULL);
    return all;
}

static hst_overflow overflow_in(hst_overflow_pass pass, const op_place *place) {
    hst_overflow overflow = {pass, place->op};
    memcpy(overflow.layer, place->layer, sizeof overflow.layer);
    return overflow;
}

/* An op that was given an inf, such as a mask's, is at fault only if no other one is. */
void hst_inspect_op(const op *call, const tensor *result) {
    inspection *found = call->context->inspection;
    if (found->is_certain || is_finite(result)) return;
    found->is_certain = true;
    for (int i = 0; i < call->kind->inputs; i++) found->is_certain &= is_finite(call->in[i]);
    if (found->is_certain || !found->overflow.pass)
        found->overflow = overflow_in(HST_FORWARD_OVERFLOW, &call->context->modes.place);
}

void hst_inspect_loss(const tensor *loss) {
    inspection *found = loss->context->inspection;
    if (is_finite(loss))
        *found = (inspection){0};
    else if (!found->overflow.pass)
        found->overflow = overflow_in(HST_FORWARD_OVERFLOW, &(op_place){"the loss"});
}

void hst_inspect_node(const node *n) {
    inspection *found = n->gradient.context->inspection;
    for (int i = 0; i < OP_INPUTS && !found->overflow.pass; i++)
        if (n->inputs[i] && !is_finite(&n->inputs[i]->gradient))
            found->overflow = overflow_in(HST_BACKWARD_OVERFLOW, &n->place);
}
