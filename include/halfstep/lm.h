/* Language models, on the public tensor API. Link with -lhalfstep_lm -lhalfstep.
 *
 *   hst_lm_options options = hst_lm_defaults();
 *   hst_lm_run *run = hst_lm_run_new(device, "input.txt", &options);
 *   for (int64_t step = 1; step <= options.steps; step++) hst_lm_run_step(run, step, &report);
 *   hst_lm_run_evaluate(run, &held_out_loss);
 *   hst_lm_run_free(run);
 */
#ifndef HALFSTEP_LM_H
#define HALFSTEP_LM_H

#include "halfstep.h"
#include "io.h"

HST_BEGIN_DECLS

/* ---- GPT-2, with its head tied to its token embedding. */

typedef struct hst_gpt2 hst_gpt2;

typedef struct {
    int layers, width, heads, vocabulary;
    int positions; /* the longest sequence */
    float dropout;
} hst_gpt2_config;

/* "tiny", "small" or "gpt2-124m", for sequences of `length`. */
HST_API hst_status hst_gpt2_preset(const char *name, int length, hst_gpt2_config *config);

/* Random weights, which belong to the context's current scope. */
HST_API hst_gpt2 *hst_gpt2_new(hst_context *context, const hst_gpt2_config *config);
HST_API void hst_gpt2_free(hst_gpt2 *model);

/* Parameters in order from the input on, named as in GPT-2's checkpoints; NULL past the last.
 * Linear weights are [out, in]. */
HST_API hst_tensor *hst_gpt2_parameter(const hst_gpt2 *model, int index);

/* Tokens and targets are i32 [batch, length]. The logits, [batch, 1, vocabulary], are for the token
 * after one position. */
HST_API hst_tensor *hst_gpt2_loss(const hst_gpt2 *model, hst_tensor *tokens, hst_tensor *targets);
HST_API hst_tensor *hst_gpt2_logits(const hst_gpt2 *model, hst_tensor *tokens, int64_t position);

/* ---- A training run, from scratch, on the bytes of a UTF-8 text file.
 *
 * By default: bf16 at O1, AdamW (0.9, 0.99) with a decay of 0.1 on matrices, 100 steps of warm-up
 * (a tenth of a shorter run), a cosine down to a tenth, and a gradient norm limit of 1. The last
 * tenth of the text is held out. A byte-order mark is dropped, and every kind of line end is read
 * as a newline. */

typedef struct hst_lm_run hst_lm_run;

typedef struct {
    const char *model; /* a preset */
    hst_policy policy;
    bool retries;                  /* as in hst_trainer_options */
    int batch, accumulate, length; /* a step has batch * accumulate sequences */
    int64_t steps;
    hst_algorithm algorithm;
    float learning_rate, weight_decay, momentum, dropout;
    bool nesterov;
    uint64_t seed;
} hst_lm_options;

typedef struct {
    int64_t parameters;
    int64_t training_tokens, held_out_tokens;
    int64_t evaluated_tokens; /* all the held-out windows, or a fixed sample if they are many */
    uint64_t text_hash;
} hst_lm_run_info;

HST_API hst_lm_options hst_lm_defaults(void);

/* Checks the file, the options and the memory that the run will need before it builds anything. */
HST_API hst_lm_run *hst_lm_run_new(hst_device *device, const char *path,
                                   const hst_lm_options *options);
HST_API void hst_lm_run_free(hst_lm_run *run);
HST_API hst_lm_run_info hst_lm_run_describe(const hst_lm_run *run);

/* For checkpoints, health and the policy. */
HST_API hst_trainer *hst_lm_run_trainer(const hst_lm_run *run);

/* One step, on the batch that the seed and the step's number give. A stall fails with HST_STALLED,
 * and still fills the report. */
HST_API hst_status hst_lm_run_step(hst_lm_run *run, int64_t step, hst_step_report *report);

/* The mean loss per held-out token. */
HST_API hst_status hst_lm_run_evaluate(hst_lm_run *run, double *loss);

/* Has the model write `count` bytes, as if after a newline. */
HST_API hst_status hst_lm_run_sample(hst_lm_run *run, char *bytes, int64_t count);

HST_END_DECLS
#endif
