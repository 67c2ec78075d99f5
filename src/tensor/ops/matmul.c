/* The batched matrix product, and what all products share. */
#include "tensor/ops/ops.h"

/* A view of x's working copy, if it has one of this dtype; otherwise x. */
static tensor nearest_copy(const tensor *x, hst_dtype dtype) {
    tensor view = *x;
    view.node = NULL;
    if (x->storage && x->storage->working && x->storage->working_dtype == dtype) {
        view.storage = x->storage->working;
        view.dtype = dtype;
    }
    return view;
}

tensor *hst_operand(const tensor *x, hst_dtype dtype) {
    const tensor view = nearest_copy(x, dtype);
    return hst_values(&view, dtype);
}

void hst_product_into(hst_context *context, gemm_args product, gradient_sink sink) {
    if (!sink.to.data) return;
    product.batch = 1;
    product.c = (matrix){sink.to.data, sink.to.dtype, product.n, 1, 0};
    if (sink.accumulate) product.finish.residual = sink.to;
    RUN(context, gemm, &product);
}

static tensor swapped(tensor x) {
    const tensor old = x;
    for (int i = 1; i <= 2; i++) {
        x.shape.dims[x.shape.rank - i] = old.shape.dims[x.shape.rank + i - 3];
        x.strides[x.shape.rank - i] = old.strides[x.shape.rank + i - 3];
    }
    return x;
}

/* x as a batch of matrices, copied only if it is neither contiguous nor the transpose of that. */
static matrix batch_of(const tensor *x, hst_dtype dtype, const tensor **values) {
    const tensor view = nearest_copy(x, dtype), other_way = swapped(view);
    const bool is_transposed = !hst_is_contiguous(x) && hst_is_contiguous(&other_way);
    tensor *stored = hst_values(is_transposed ? &other_way : &view, dtype);
    matrix m = matrix_of(stored);
    m.batch_stride = last_dim(x) * last_dim(&other_way);
    if (is_transposed && !has_failed(stored)) *stored = swapped(*stored);
    *values = stored;
    return is_transposed ? transposed(m) : m;
}

/* With narrow sums, each stretch of k is added to a result that has been rounded since the last. */
static void run_in_stretches(hst_context *context, gemm_args product) {
    enum { NARROW_SUM_TERMS = 32 };
    const int64_t k = product.k;
    const int64_t stretch =
        context->modes.has_narrow_sums && product.c.dtype != HST_FP32 ? NARROW_SUM_TERMS : k;
    for (int64_t first = 0; first < k && !context->error; first += stretch) {
        gemm_args part = product;
        part.k = min64(stretch, k - first);
        part.a.data = element_at(part.a.data, part.a.dtype, first * part.a.column_stride);
        part.b.data = element_at(part.b.data, part.b.dtype, first * part.b.row_stride);
        if (first > 0) part.finish.residual = (buffer){part.c.data, part.c.dtype};
        RUN(context, gemm, &part);
    }
}

static hst_tensor *matmul_forward(op *call) {
    const tensor *a = call->in[0], *b = call->in[1];
    const int rank = a->shape.rank;
    hst_shape shape = a->shape;
    bool fits = rank >= 2 && b->shape.rank == rank && last_dim(a) == b->shape.dims[rank - 2];
    for (int axis = 0; fits && axis < rank - 2; axis++)
        fits = shape.dims[axis] == b->shape.dims[axis];
    if (!fits)
        return hst_refuse(call, "%s and %s are not [..., m, k] and [..., k, n]",
                          hst_describe("left", a).text, hst_describe("right", b).text);
    shape.dims[rank - 1] = last_dim(b);

    const tensor *values[2];
    gemm_args product = {
        .m = shape.dims[rank - 2],
        .n = last_dim(b),
        .k = last_dim(a),
        .a = batch_of(a, call->dtype, &values[0]),
        .b = batch_of(b, call->dtype, &values[1]),
    };
    tensor *y = hst_empty(call->context, call->dtype, shape);
    if (is_empty(y) || product.k == 0) {
        hst_map((map_args){.op = MAP_FILL}, y, 0, NULL);
    } else {
        product.c = matrix_of(y);
        product.c.batch_stride = product.m * product.n;
        product.batch = hst_element_count(shape) / product.c.batch_stride;
        run_in_stretches(call->context, product);
    }
    return hst_record(call, y, values);
}

static void matmul_backward(node *self, hst_tensor *g) {
    if (self->inputs[0])
        hst_accumulate(self, 0, hst_matmul(g, hst_transpose(saved(self, 1), -1, -2)));
    if (self->inputs[1])
        hst_accumulate(self, 1, hst_matmul(hst_transpose(saved(self, 0), -1, -2), g));
}

hst_tensor *hst_matmul(hst_tensor *a, hst_tensor *b) {
    static const op_kind kind = {
        "matmul",   .is_product = true,        .inputs = 2,
        .saved = 2, .forward = matmul_forward, .backward = matmul_backward};
    return APPLY(&kind, NO_SETTINGS, a, b);
}
