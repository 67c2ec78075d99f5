/* Reference-counted memory, and the values that point into it. */
#include "tensor/tape.h"

storage *hst_storage_borrow(hst_context *context, void *data) {
    block *self = context->error ? NULL : hst_pool_take(&context->device->on_host, sizeof(storage));
    if (!self) {
        hst_keep_error(context, HST_OUT_OF_MEMORY);
        return NULL;
    }
    storage *s = self->data;
    *s = (storage){.self = self, .data = data, .references = 1};
    return s;
}

storage *hst_storage_new(hst_context *context, size_t bytes) {
    storage *s = hst_storage_borrow(context, NULL);
    if (!s) return NULL;
    s->memory = device_take(context->device, bytes);
    if (!s->memory) {
        hst_keep_error(context, HST_OUT_OF_MEMORY);
        hst_storage_release(s);
        return NULL;
    }
    s->data = s->memory->data;
    s->bytes = bytes;
    return s;
}

void hst_storage_release(storage *released) {
    if (!released || --released->references > 0) return;
    hst_pool_give(released->memory);
    hst_pool_give(released->self);
}

void hst_assign(tensor *to, const tensor *from) {
    const tensor old = *to;
    *to = from ? *from : (tensor){.context = old.context};
    if (to->storage) to->storage->references++;
    if (to->node) to->node->references++;
    hst_storage_release(old.storage);
    hst_node_release(old.node);
}

/* Far past any memory, and small enough that no offset or size in bytes overflows. */
#define MOST_ELEMENTS 0x1p48

bool hst_is_valid_shape(hst_shape shape) {
    if (shape.rank < 0 || shape.rank > HST_MAX_RANK) return false;
    double count = 1;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (shape.dims[axis] < 0) return false;
        count *= (double)max64(shape.dims[axis], 1);
    }
    return count <= MOST_ELEMENTS;
}

tensor *hst_empty(hst_context *context, hst_dtype dtype, hst_shape shape) {
    if (!is_computable(dtype) && dtype != HST_I32)
        return hst_poison(context, HST_INVALID, "a tensor is fp32, bf16, fp16 or i32, not %s",
                          hst_dtype_name(dtype));
    if (!hst_is_valid_shape(shape))
        return hst_poison(
            context, HST_INVALID,
            "shape %s of rank %d is impossible: the limits are rank %d and 2^48 elements",
            hst_shape_text(shape).text, shape.rank, HST_MAX_RANK);
    tensor value = {.context = context, .dtype = dtype};
    hst_set_contiguous_shape(&value, shape);
    value.storage = hst_storage_new(context, hst_element_count(shape) * element_bytes(dtype));
    tensor *x = hst_adopt(&value);
    hst_storage_release(value.storage);
    return x;
}
