/* GPT-2 (Radford et al., 2019). There is no backward pass here: the tape makes it. */
#include "lm/lm.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    hst_tensor *weight, *bias;
} layer;

typedef struct {
    layer ln_1, attention_in, attention_out, ln_2, mlp_in, mlp_out;
    char attention_name[24];
} transformer_block;

struct hst_gpt2 {
    hst_context *context;
    hst_gpt2_config config;
    hst_tensor *token_embedding, *position_embedding;
    layer ln_f;
    int parameter_count;
    hst_tensor **parameters;
    transformer_block blocks[];
};

/* ---- The model */

/* Every norm feeds a product with the weight `next`, so it writes that product's dtype. */
static hst_tensor *norm(layer l, hst_tensor *x, hst_tensor *next) {
    return hst_layer_norm_to(x, l.weight, l.bias, 1e-5F, hst_linear_dtype(next));
}

static hst_tensor *dense(layer l, hst_tensor *x, hst_dense_options options) {
    return hst_dense(x, l.weight, l.bias, options);
}

static hst_tensor *transform(const hst_gpt2 *model, const transformer_block *b, hst_tensor *x) {
    const float dropout = model->config.dropout;
    hst_set_layer(model->context, b->attention_name);
    hst_tensor *qkv =
        dense(b->attention_in, norm(b->ln_1, x, b->attention_in.weight), (hst_dense_options){0});
    hst_tensor *attended = hst_causal_attention(qkv, model->config.heads, dropout);
    x = dense(b->attention_out, attended, (hst_dense_options){.dropout = dropout, .residual = x});

    hst_tensor *hidden = dense(b->mlp_in, norm(b->ln_2, x, b->mlp_in.weight),
                               (hst_dense_options){.activation = HST_GELU});
    return dense(b->mlp_out, hidden, (hst_dense_options){.dropout = dropout, .residual = x});
}

/* tokens [batch, length] to features [batch, length, width] */
static hst_tensor *features(const hst_gpt2 *model, hst_tensor *tokens) {
    hst_tensor *positions =
        hst_slice(model->position_embedding, 0, 0, hst_shape_of(tokens).dims[1]);
    hst_tensor *x = hst_add(hst_embedding(model->token_embedding, tokens), positions);
    x = hst_dropout(x, model->config.dropout);
    for (int i = 0; i < model->config.layers; i++) {
        hst_tensor *before = x;
        hst_scope_begin(model->context);
        x = hst_scope_end(model->context, transform(model, &model->blocks[i], x));
        hst_release(before);
    }
    return norm(model->ln_f, x, model->token_embedding);
}

hst_tensor *hst_gpt2_loss(const hst_gpt2 *model, hst_tensor *tokens, hst_tensor *targets) {
    hst_scope_begin(model->context);
    hst_tensor *loss =
        hst_linear_cross_entropy(features(model, tokens), model->token_embedding, targets);
    return hst_scope_end(model->context, loss);
}

hst_tensor *hst_gpt2_logits(const hst_gpt2 *model, hst_tensor *tokens, int64_t position) {
    hst_scope_begin(model->context);
    hst_tensor *chosen = hst_slice(features(model, tokens), 1, position, 1);
    return hst_scope_end(model->context, hst_linear(chosen, model->token_embedding, NULL));
}

/* ---- Its parameters */

#define DEVIATION 0.02F

static hst_tensor *add_parameter(hst_gpt2 *model, int block, const char *layer_name,
                                 const char *role, hst_tensor *values) {
    char name[64];
    if (block < 0)
        snprintf(name, sizeof name, "%s.%s", layer_name, role);
    else
        snprintf(name, sizeof name, "h.%d.%s.%s", block, layer_name, role);
    return model->parameters[model->parameter_count++] = hst_parameter(name, values);
}

static layer add_layer(hst_gpt2 *model, int block, const char *name, hst_tensor *weight) {
    hst_tensor *bias =
        hst_full(model->context, HST_FP32, HST_SHAPE(hst_shape_of(weight).dims[0]), 0);
    weight = add_parameter(model, block, name, "weight", weight);
    return (layer){weight, add_parameter(model, block, name, "bias", bias)};
}

static void add_parameters(hst_gpt2 *model) {
    hst_context *c = model->context;
    const hst_gpt2_config *config = &model->config;
    const int64_t width = config->width;
    /* What is added to the residual stream starts smaller, the more of it there is. */
    const float residual = DEVIATION / sqrtf(2 * (float)config->layers);

    model->token_embedding = add_parameter(
        model, -1, "wte", "weight", hst_normal(c, HST_SHAPE(config->vocabulary, width), DEVIATION));
    model->position_embedding = add_parameter(
        model, -1, "wpe", "weight", hst_normal(c, HST_SHAPE(config->positions, width), DEVIATION));
    for (int i = 0; i < config->layers; i++) {
        transformer_block *b = &model->blocks[i];
        snprintf(b->attention_name, sizeof b->attention_name, "h.%d.attn", i);
        b->ln_1 = add_layer(model, i, "ln_1", hst_full(c, HST_FP32, HST_SHAPE(width), 1));
        b->attention_in = add_layer(model, i, "attn.c_attn",
                                    hst_normal(c, HST_SHAPE(3 * width, width), DEVIATION));
        b->attention_out =
            add_layer(model, i, "attn.c_proj", hst_normal(c, HST_SHAPE(width, width), residual));
        b->ln_2 = add_layer(model, i, "ln_2", hst_full(c, HST_FP32, HST_SHAPE(width), 1));
        b->mlp_in =
            add_layer(model, i, "mlp.c_fc", hst_normal(c, HST_SHAPE(4 * width, width), DEVIATION));
        b->mlp_out =
            add_layer(model, i, "mlp.c_proj", hst_normal(c, HST_SHAPE(width, 4 * width), residual));
    }
    model->ln_f = add_layer(model, -1, "ln_f", hst_full(c, HST_FP32, HST_SHAPE(width), 1));
}

static bool is_valid(const hst_gpt2_config *c) {
    enum { MOST_LAYERS = 10000 };
    if (c->layers >= 1 && c->layers <= MOST_LAYERS && c->heads >= 1 && c->width >= 1 &&
        c->width % c->heads == 0 && c->vocabulary >= 1 && c->positions >= 1)
        return true;
    hst_fail(HST_INVALID,
             "gpt2: %d layers (at most %d), width %d, %d heads, %d tokens, %d positions: each must "
             "be positive, and the heads must divide the width",
             c->layers, MOST_LAYERS, c->width, c->heads, c->vocabulary, c->positions);
    return false;
}

hst_gpt2 *hst_gpt2_new(hst_context *context, const hst_gpt2_config *config) {
    if (!context || !is_valid(config)) return NULL;
    const size_t blocks_bytes = config->layers * sizeof(transformer_block);
    const size_t list_bytes = (12L * config->layers + 4) * sizeof(hst_tensor *);
    hst_gpt2 *model = hst_lm_allocate(sizeof *model + blocks_bytes + list_bytes);
    if (!model) return NULL;
    model->context = context;
    model->config = *config;
    model->parameters = (hst_tensor **)(model->blocks + config->layers);
    add_parameters(model);
    if (hst_check(model->ln_f.bias) == HST_OK) return model;
    hst_gpt2_free(model);
    return NULL;
}

void hst_gpt2_free(hst_gpt2 *model) {
    for (int i = 0; model && i < model->parameter_count; i++) hst_release(model->parameters[i]);
    free(model);
}

hst_tensor *hst_gpt2_parameter(const hst_gpt2 *model, int index) {
    return index >= 0 && index < model->parameter_count ? model->parameters[index] : NULL;
}

hst_status hst_gpt2_check_layers(const hst_gpt2 *model, const hst_policy *policy) {
    for (int i = 0; i < policy->layer_count; i++) {
        const char *wanted = policy->layers[i].name;
        bool exists = false;
        for (int j = 0; j < model->parameter_count; j++) {
            const char *name = hst_name_of(model->parameters[j]);
            exists |= strncmp(name, wanted, strlen(wanted)) == 0 && name[strlen(wanted)] == '.';
        }
        if (!exists)
            return hst_fail(
                HST_INVALID,
                "the model has no op or layer \"%s\"; its layers are like h.0, h.0.attn and ln_f",
                wanted);
    }
    return HST_OK;
}

/* ---- Its sizes */

hst_status hst_gpt2_preset(const char *name, int length, hst_gpt2_config *config) {
    if (strcmp(name, "tiny") == 0)
        *config = (hst_gpt2_config){4, 128, 4, BYTE_TOKENS, length, 0};
    else if (strcmp(name, "small") == 0)
        *config = (hst_gpt2_config){6, 384, 6, BYTE_TOKENS, length, 0};
    else if (strcmp(name, "gpt2-124m") == 0)
        *config = (hst_gpt2_config){12, 768, 12, 50257, 1024, 0};
    else
        return hst_fail(HST_INVALID, "unknown model \"%s\": choose tiny, small or gpt2-124m", name);
    if (length <= config->positions) return HST_OK;
    return hst_fail(HST_INVALID, "%s takes sequences of up to %d tokens, not %d", name,
                    config->positions, length);
}

int64_t hst_gpt2_parameter_count(const hst_gpt2_config *c) {
    const int64_t width = c->width, per_block = 12 * width * width + 13 * width;
    return ((int64_t)c->vocabulary + c->positions + 2) * width + c->layers * per_block;
}

double hst_gpt2_training_bytes(const hst_gpt2_config *c, double tokens,
                               const hst_lm_options *options) {
    const hst_policy *p = &options->policy;
    const double reduced = (double)hst_dtype_size(p->forward);
    /* For each storage: a weight with its gradient and any working copy, and a moment. */
    const double weight_bytes[] = {8 + (p->forward == HST_FP32 ? 0 : 2), 8, 6, 4},
                 moment_bytes[] = {4, 2, 1};
    const double per_parameter =
        weight_bytes[p->weights] + 2 * moment_bytes[p->moments] + (options->accumulate > 1 ? 4 : 0);
    /* Per token and unit of width, a block saves two residuals in fp32 and, in the products' dtype,
     * two norms, q, k, v, the attention's result, and four before and four after the GELU. */
    const double per_block = 2 * 4 + 14 * reduced;
    const double logits = fmin(tokens * c->vocabulary * 4, 64 << 20);
    return (double)hst_gpt2_parameter_count(c) * per_parameter +
           tokens * c->width * per_block * (c->layers + 1) + logits;
}
