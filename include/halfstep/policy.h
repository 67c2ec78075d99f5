/* A policy says how a model is trained in mixed precision. It is a plain value:
 *
 *   hst_policy policy = hst_policy_at(HST_O2, HST_FP16);
 *   policy.moments = HST_MOMENTS_8BIT;
 *   hst_policy_set_op(&policy, "softmax", HST_KEEPS_FP32);
 *   hst_policy_set_layer(&policy, "h.11.mlp", HST_FP32);
 *
 * docs/numerics.md has the levels and the rules. io.h reads and writes policies as JSON. */
#ifndef HALFSTEP_POLICY_H
#define HALFSTEP_POLICY_H

#include "scaler.h"

HST_BEGIN_DECLS

typedef enum {
    HST_O0, /* fp32 throughout */
    HST_O1, /* 16-bit products; fp32 parameters and gradients */
    HST_O2, /* 16-bit parameters and gradients, with fp32 masters */
    HST_O3, /* the same without masters, updated with stochastic rounding */
} hst_level;

/* How the optimizer holds a parameter's exact value. */
typedef enum {
    HST_WEIGHTS_FP32,       /* the parameter itself is fp32 */
    HST_WEIGHTS_MASTER,     /* an fp32 master beside the 16-bit parameter */
    HST_WEIGHTS_SPLIT,      /* bf16 and a 16-bit remainder, which together are the master */
    HST_WEIGHTS_STOCHASTIC, /* nothing more: updates are rounded stochastically */
} hst_weight_storage;

typedef enum { HST_MOMENTS_FP32, HST_MOMENTS_BF16, HST_MOMENTS_8BIT } hst_moment_storage;

typedef enum {
    HST_FOLLOWS_INPUTS, /* the widest input's dtype */
    HST_REDUCED,        /* the policy's forward dtype */
    HST_KEEPS_FP32,
} hst_op_class;

enum { HST_MAX_OPS = 128, HST_MAX_LAYER_OVERRIDES = 64, HST_LAYER_NAME_BYTES = 64 };

typedef struct {
    char name[HST_LAYER_NAME_BYTES];
    hst_dtype dtype;
} hst_layer_override;

typedef struct {
    hst_dtype forward;
    hst_dtype backward;   /* of the activations' gradients: the forward dtype, or fp32 */
    hst_dtype parameters; /* and their gradients; a trainer converts them to this */
    hst_weight_storage weights;
    hst_moment_storage moments;
    bool fp32_sums; /* if not, a 16-bit product rounds its sums after every 32 terms, slowly */

    hst_scaler_options scaler;
    float max_grad_value, max_grad_norm; /* 0 for no limit */

    /* Set these two through the functions below. */
    uint8_t op_classes[HST_MAX_OPS];
    int layer_count;
    hst_layer_override layers[HST_MAX_LAYER_OVERRIDES];
} hst_policy;

/* O0 ignores the dtype. */
HST_API hst_policy hst_policy_at(hst_level level, hst_dtype dtype);

/* O1, or O0 for fp32. */
HST_API hst_policy hst_policy_for(hst_dtype dtype);

/* The names of the ops, which are those of ops.h without the prefix; NULL past the last. */
HST_API const char *hst_op_name(int index);

HST_API hst_status hst_policy_set_op(hst_policy *policy, const char *op, hst_op_class op_class);

/* With fp32, every op in the layer runs in fp32; with a 16-bit dtype, its reduced ops run in that.
 * "h.1" covers "h.1" and "h.1.mlp", but not "h.10", and the longest name that matches wins. An op's
 * layer is its parameter's name up to the last dot, or else what hst_set_layer has said. */
HST_API hst_status hst_policy_set_layer(hst_policy *policy, const char *layer, hst_dtype dtype);

/* The dtype that an op gets in a layer (optional), if its widest input is `input`. */
HST_API hst_status hst_policy_dtype(const hst_policy *policy, const char *op, const char *layer,
                                    hst_dtype input, hst_dtype *dtype);

/* Fails, naming the setting, if the policy cannot be used. */
HST_API hst_status hst_policy_check(const hst_policy *policy);

HST_END_DECLS
#endif
