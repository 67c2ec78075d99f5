/* Tensors, scopes and reverse-mode autograd.
 *
 *   hst_context *context = hst_context_new(device, 1);
 *   hst_tensor *w = hst_parameter("w", hst_normal(context, HST_SHAPE(10, 784), 0.02f));
 *
 *   hst_scope_begin(context);
 *   hst_autocast(context, HST_BF16);
 *   hst_tensor *x = hst_from(context, HST_FP32, HST_SHAPE(32, 784), pixels);
 *   hst_tensor *y = hst_from(context, HST_I32, HST_SHAPE(32), labels);
 *   if (hst_backward(hst_cross_entropy(hst_linear(x, w, NULL), y)) != HST_OK)
 *       puts(hst_error_message());
 *   hst_scope_end(context, NULL);
 *
 * Lifetimes. A tensor belongs to the scope that was open when it was made, or to the context, and
 * is released with it. The tape keeps what the backward pass needs by itself. Using a released
 * tensor is never a crash while its context lives, and is an error unless its slot has since been
 * reused a multiple of 65536 times.
 *
 * Errors. A function that returns a tensor needs no check. When one fails, the context keeps that
 * first error, and every later op does nothing and returns a poisoned tensor. The next function
 * that returns a status reports the error, and the context works again. */
#ifndef HALFSTEP_TENSOR_H
#define HALFSTEP_TENSOR_H

#include "policy.h"

HST_BEGIN_DECLS

typedef struct hst_context hst_context;
typedef struct hst_tensor hst_tensor;

enum { HST_MAX_RANK = 6, HST_MAX_SCOPE_DEPTH = 256 };

typedef struct {
    int rank;
    int64_t dims[HST_MAX_RANK];
} hst_shape;

#define HST_SEVENTH(a, b, c, d, e, f, g, ...) g
#define HST_RANK_OF(...) HST_SEVENTH(__VA_ARGS__, 6, 5, 4, 3, 2, 1, 0)
#ifdef __cplusplus
#define HST_SHAPE(...) (hst_shape{HST_RANK_OF(__VA_ARGS__), {__VA_ARGS__}})
#else
#define HST_SHAPE(...) ((hst_shape){HST_RANK_OF(__VA_ARGS__), {__VA_ARGS__}})
#endif

/* The seed fixes every random tensor and dropout mask. */
HST_API hst_context *hst_context_new(hst_device *device, uint64_t seed);
HST_API void hst_context_free(hst_context *context);

/* Scopes nest. The end of one releases its tensors, except `keep` (optional), which passes to the
 * enclosing scope and is returned. */
HST_API void hst_scope_begin(hst_context *context);
HST_API hst_tensor *hst_scope_end(hst_context *context, hst_tensor *keep);

/* Modes, each in force until the current scope ends. All start on, except autocast. */
HST_API void hst_autocast(hst_context *context, hst_dtype dtype); /* as at O1; HST_FP32: off */
HST_API void hst_autocast_with(hst_context *context, const hst_policy *policy); /* not copied */
HST_API void hst_set_recording(hst_context *context, bool on); /* off: no gradients */
HST_API void hst_set_training(hst_context *context, bool on);  /* off: no dropout */
HST_API void hst_set_fusion(hst_context *context, bool on);    /* off: primitive ops only */

/* Names the layer of the ops that have no parameter to name it, for overrides and for reports. */
HST_API void hst_set_layer(hst_context *context, const char *name);

/* The dtype that hst_linear would now run in with this weight. */
HST_API hst_dtype hst_linear_dtype(hst_tensor *weight);

/* New tensors. hst_from copies row-major values from the host. */
HST_API hst_tensor *hst_from(hst_context *context, hst_dtype dtype, hst_shape shape,
                             const void *values);
HST_API hst_tensor *hst_full(hst_context *context, hst_dtype dtype, hst_shape shape, float value);
HST_API hst_tensor *hst_scalar(hst_context *context, float value);
HST_API hst_tensor *hst_arange(hst_context *context, int64_t count); /* 0, 1, 2... in fp32 */
HST_API hst_tensor *hst_normal(hst_context *context, hst_shape shape, float deviation);

/* Releases a tensor before its scope ends. */
HST_API void hst_release(hst_tensor *x);

/* Reports the context's pending error, or else whether `x` can be used. */
HST_API hst_status hst_check(hst_tensor *x);

/* Of a tensor that cannot be used: rank 0, and fp32. */
HST_API hst_shape hst_shape_of(hst_tensor *x);
HST_API hst_dtype hst_dtype_of(hst_tensor *x);
HST_API int64_t hst_count_of(hst_tensor *x);

/* Copies all `count` elements to or from the host, row-major. The host's side is of `dtype`, which
 * may differ from the tensor's among fp32, bf16 and fp16. */
HST_API hst_status hst_read(hst_tensor *x, hst_dtype dtype, void *values, int64_t count);
HST_API hst_status hst_write(hst_tensor *x, hst_dtype dtype, const void *values, int64_t count);

/* Makes `x` a named leaf that collects a gradient, and returns it. */
HST_API hst_tensor *hst_parameter(const char *name, hst_tensor *x);
HST_API const char *hst_name_of(hst_tensor *x); /* NULL unless a parameter */

/* The same values, cut from the tape. */
HST_API hst_tensor *hst_detach(hst_tensor *x);

/* Adds the gradient of a one-element loss to each parameter's, and frees the tape as it goes. */
HST_API hst_status hst_backward(hst_tensor *loss);

/* A copy of a parameter's gradient so far: zeros if none has reached it. */
HST_API hst_tensor *hst_gradient(hst_tensor *parameter);
HST_API void hst_zero_gradient(hst_tensor *parameter);

HST_END_DECLS
#endif
