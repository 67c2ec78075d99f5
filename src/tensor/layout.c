/* Shapes and strides, and elementwise passes over any of them. */
#include "tensor/tensor.h"

#include <inttypes.h>
#include <stdio.h>

int64_t hst_element_count(hst_shape shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++) count *= shape.dims[axis];
    return count;
}

bool hst_same_shape(hst_shape a, hst_shape b) {
    bool same = a.rank == b.rank;
    for (int axis = 0; same && axis < a.rank; axis++) same = a.dims[axis] == b.dims[axis];
    return same;
}

bool hst_is_contiguous(const tensor *x) {
    int64_t expected = 1;
    for (int axis = x->shape.rank - 1; axis >= 0; axis--) {
        if (x->shape.dims[axis] > 1 && x->strides[axis] != expected) return false;
        expected *= x->shape.dims[axis];
    }
    return true;
}

void hst_set_contiguous_shape(tensor *x, hst_shape shape) {
    x->shape = shape;
    for (int64_t axis = shape.rank - 1, stride = 1; axis >= 0; stride *= shape.dims[axis--])
        x->strides[axis] = stride;
}

shape_text hst_shape_text(hst_shape shape) {
    shape_text s = {"["};
    int used = 1;
    for (int axis = 0; axis < min64(shape.rank, HST_MAX_RANK); axis++)
        used += snprintf(s.text + used, sizeof s.text - used, "%s%" PRId64, axis ? ", " : "",
                         shape.dims[axis]);
    s.text[used] = ']';
    return s;
}

/* x's stride along an axis of a result of rank `rank` that it is broadcast to. */
static int64_t broadcast_stride(const tensor *x, int rank, int axis) {
    int own_axis = axis - (rank - x->shape.rank);
    return own_axis < 0 || x->shape.dims[own_axis] == 1 ? 0 : x->strides[own_axis];
}

void hst_map(map_args args, tensor *out, int inputs, const tensor *const *in) {
    if (has_failed(out) || hst_element_count(out->shape) == 0) return;
    const tensor *tensors[1 + MAP_INPUTS] = {out};
    strided *arrays[1 + MAP_INPUTS] = {&args.out, &args.in[0], &args.in[1], &args.in[2]};
    for (int i = 0; i <= inputs; i++) {
        if (i) tensors[i] = in[i - 1];
        *arrays[i] = (strided){data_of(tensors[i]), tensors[i]->dtype, {0}};
    }

    /* An axis that continues the one before it in every array joins it: kernels like long rows. */
    int last = -1;
    for (int axis = 0; axis < out->shape.rank; axis++) {
        const int64_t length = out->shape.dims[axis];
        if (length == 1) continue;
        bool joins = last >= 0;
        for (int i = 0; joins && i <= inputs; i++)
            joins = arrays[i]->strides[last] ==
                    broadcast_stride(tensors[i], out->shape.rank, axis) * length;
        if (!joins) args.shape.dims[++last] = 1;
        args.shape.dims[last] *= length;
        for (int i = 0; i <= inputs; i++)
            arrays[i]->strides[last] = broadcast_stride(tensors[i], out->shape.rank, axis);
    }
    if (last < 0) args.shape.dims[++last] = 1;
    args.shape.rank = last + 1;
    RUN(out->context, map, &args);
}

void hst_copy_into(tensor *out, const tensor *in) {
    tensor to = *out, from = *in;
    /* Integers of one type are moved as the floats that have their bits. */
    if (to.dtype == HST_I32) to.dtype = from.dtype = HST_FP32;
    hst_map((map_args){.op = MAP_COPY}, &to, 1, (const tensor *[]){&from});
}

void hst_refresh_working_copy(const tensor *x) {
    if (!x->storage->working) return;
    tensor working = *x;
    working.storage = x->storage->working;
    working.dtype = x->storage->working_dtype;
    working.storage->version++;
    hst_copy_into(&working, x);
}

tensor *hst_values(const tensor *x, hst_dtype dtype) {
    tensor view = *x;
    view.node = NULL;
    if (view.dtype == dtype && hst_is_contiguous(&view)) return hst_adopt(&view);
    tensor *copy = hst_empty(x->context, dtype, x->shape);
    hst_copy_into(copy, x);
    return copy;
}
