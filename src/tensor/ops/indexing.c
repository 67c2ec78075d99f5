/* Ops that look rows or elements up by index. */
#include "tensor/ops/ops.h"

enum { TABLE, INDICES };

/* The settings' `length` is the number of choices, and `start` the step from row to row. */
static gather_args arguments(const op_settings *s, const tensor *table, const tensor *indices,
                             const tensor *rows) {
    return (gather_args){
        .count = hst_element_count(indices->shape),
        .width = s->start ? 1 : last_dim(table),
        .limit = s->length,
        .step = s->start,
        .indices = data_of(indices),
        .table = buffer_in(table),
        .rows = buffer_in(rows),
    };
}

static hst_tensor *gather(op *call, hst_shape shape) {
    const tensor *table = hst_values(call->in[TABLE], call->dtype);
    const tensor *indices = hst_values(call->in[INDICES], HST_I32);
    tensor *rows = hst_empty(call->context, call->dtype, shape);
    const gather_args args = arguments(&call->settings, table, indices, rows);
    if (!is_empty(rows)) RUN(call->context, gather, &args);
    return hst_record(call, rows, &indices);
}

static void scatter(node *self, hst_tensor *gradient) {
    hst_context *context = self->gradient.context;
    const tensor *target = &self->inputs[TABLE]->gradient;
    /* A row can be chosen thousands of times, and a 16-bit sum would stop growing. */
    const bool is_direct = target->dtype == HST_FP32;
    const tensor *sums = is_direct
                             ? hst_whole_gradient(self, TABLE)
                             : hst_open(hst_full(context, HST_FP32, target->shape, 0), "scatter");
    const tensor *rows = hst_open(gradient, "scatter");
    const gather_args args = arguments(&self->settings, sums, hst_saved(self, 0), rows);
    if (!is_empty(rows)) RUN(context, scatter, &args);
    if (!is_direct) hst_accumulate(self, TABLE, hst_handle(sums));
}

static hst_tensor *embedding_forward(op *call) {
    const tensor *table = call->in[TABLE], *indices = call->in[INDICES];
    hst_shape shape = indices->shape;
    if (table->shape.rank != 2 || indices->dtype != HST_I32 || shape.rank == HST_MAX_RANK)
        return hst_refuse(call, "%s and %s %s are not [rows, width] and i32 of rank under %d",
                          hst_describe("table", table).text, hst_dtype_name(indices->dtype),
                          hst_describe("indices", indices).text, HST_MAX_RANK);
    shape.dims[shape.rank++] = last_dim(table);
    call->settings.length = table->shape.dims[0];
    return gather(call, shape);
}

hst_tensor *hst_embedding(hst_tensor *table, hst_tensor *indices) {
    static const op_kind kind = {"embedding",
                                 .inputs = 2,
                                 .integer_inputs = 1 << INDICES,
                                 .saved = 1,
                                 .forward = embedding_forward,
                                 .backward = scatter};
    return APPLY(&kind, NO_SETTINGS, table, indices);
}

static hst_tensor *pick_forward(op *call) {
    call->settings.start = call->settings.length = last_dim(call->in[TABLE]);
    return gather(call, call->in[INDICES]->shape);
}

hst_tensor *hst_pick(hst_tensor *x, hst_tensor *labels) {
    static const op_kind kind = {"pick",
                                 .inputs = 2,
                                 .integer_inputs = 1 << INDICES,
                                 .saved = 1,
                                 .forward = pick_forward,
                                 .backward = scatter};
    return APPLY(&kind, NO_SETTINGS, x, labels);
}
