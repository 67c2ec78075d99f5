/* What follows a product, and its derivative. `index` is the element's offset in the result. */
#ifndef HST_BACKEND_SHARED_EPILOGUE_H
#define HST_BACKEND_SHARED_EPILOGUE_H

#include "backend/shared/access.h"
#include "math/gelu.h"
#include "math/random.h"

LANE_FN lane epilogue_forward(const epilogue *e, uint64_t key, lane sum, int64_t index,
                              int64_t column, int64_t n) {
    const product_scaling *s = &e->scaling;
    if (s->is_set) sum = sum * s->alpha;
    if (s->columns)
        sum = sum * (s->column_step ? load_floats(s->columns + column, n) : lane_of(*s->columns));
    if (e->bias.data) sum = sum + lane_load(e->bias, column, n);
    if (e->preactivation.data) lane_store(e->preactivation, index, n, sum);
    if (e->activation == HST_GELU) sum = gelu(sum);
    if (e->dropout.probability > 0) sum = sum * dropout_factor(key, index, e->dropout.probability);
    if (!e->residual.data) return sum;
    const lane residual = lane_load(e->residual, index, n);
    return sum + (s->is_set ? residual * s->beta : residual);
}

LANE_FN lane epilogue_derivative(const epilogue *e, uint64_t key, lane gradient, int64_t index,
                                 int64_t n) {
    if (e->dropout.probability > 0)
        gradient = gradient * dropout_factor(key, index, e->dropout.probability);
    if (e->activation == HST_GELU)
        gradient = gradient * gelu_slope(lane_load(e->preactivation, index, n));
    return gradient;
}

#endif
