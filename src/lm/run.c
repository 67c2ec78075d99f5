/* Training a model from scratch on bytes: the recipe, batches, evaluation and sampling. */
#include "base/random.h"
#include "io/files.h"
#include "lm/lm.h"

#include <inttypes.h>
#include <math.h>

#include <xxhash.h>

struct hst_lm_run {
    hst_lm_options options;
    hst_lm_run_info info;
    char *text;
    hst_context *context;
    hst_gpt2 *model;
    hst_trainer *trainer;

    /* A batch's windows, each one token longer than a sequence, since targets are tokens shifted.
     */
    int32_t *staged;
    hst_tensor *windows; /* [batch, length + 1] */
};

/* Each use of the seed draws from a sequence of its own. */
enum { FOR_TENSORS, FOR_BATCHES, FOR_SAMPLING, FOR_ROUNDING };

hst_lm_options hst_lm_defaults(void) {
    hst_policy policy = hst_policy_for(HST_BF16);
    policy.max_grad_norm = 1;
    return (hst_lm_options){
        .model = "tiny",
        .policy = policy,
        .retries = true,
        .batch = 12,
        .accumulate = 1,
        .length = 64,
        .steps = 2000,
        .learning_rate = 1e-3F,
        .weight_decay = 0.1F,
        .seed = 1,
    };
}

static hst_trainer_options recipe(const hst_lm_options *o) {
    hst_trainer_options t = {o->policy, hst_optimizer_defaults(), o->retries, .capture = true};
    t.optimizer.algorithm = o->algorithm;
    t.optimizer.group.learning_rate = o->learning_rate;
    t.optimizer.group.weight_decay = o->weight_decay;
    t.optimizer.group.momentum = o->momentum;
    t.optimizer.group.nesterov = o->nesterov;
    t.optimizer.group.beta2 = 0.99;
    t.optimizer.seed = random_at(o->seed, FOR_ROUNDING);
    t.optimizer.schedule = (hst_schedule){min64(100, o->steps / 10), o->steps, 0.1F};
    return t;
}

static hst_status check_options(const hst_lm_options *o) {
    if (o->batch < 1 || o->accumulate < 1 || o->length < 1 || o->steps < 1)
        return hst_fail(
            HST_INVALID,
            "the batch, the micro-batches, the length and the steps must each be 1 or more");
    if (!(o->dropout >= 0 && o->dropout < 1))
        return hst_fail(HST_INVALID, "the dropout is %g, but must be in [0, 1)", o->dropout);
    return hst_policy_check(&o->policy);
}

static hst_status check_memory(hst_device *device, const hst_gpt2_config *config,
                               const hst_lm_options *o) {
    hst_device_info info;
    HST_TRY(hst_device_query(device, &info));
    const double needed = hst_gpt2_training_bytes(config, (double)o->batch * o->length, o);
    if (needed <= (double)info.free_bytes) return HST_OK;
    return hst_fail(
        HST_OUT_OF_MEMORY,
        "%s at %d x %d tokens needs about %.1f GiB of memory, and %.1f GiB is free: use "
        "a smaller batch, length or model",
        o->model, o->batch, o->length, needed / 0x1p30, (double)info.free_bytes / 0x1p30);
}

static hst_status load_text(hst_lm_run *run, const char *path) {
    /* An evaluation is held to about this many multiply-adds: a few seconds on two cores. */
    const double budget = 2e12;
    const int64_t length = run->options.length, shortest = 10 * (length + 1);
    hst_lm_run_info *info = &run->info;
    int64_t bytes;
    HST_TRY(hst_read_text(path, &run->text, &bytes));
    if (bytes < shortest)
        return hst_fail(HST_INVALID,
                        "%s is too short: it has %" PRId64 " bytes, and sequences of %" PRId64
                        " need %" PRId64 ", as a tenth is held out",
                        path, bytes, length, shortest);
    info->text_hash = XXH3_64bits(run->text, bytes);
    info->held_out_tokens = bytes / 10;
    info->training_tokens = bytes - info->held_out_tokens;
    const int64_t affordable = min64((int64_t)(budget / (double)info->parameters), 1 << 18);
    info->evaluated_tokens =
        max64(min64(info->held_out_tokens - 1, affordable) / length, 1) * length;
    return HST_OK;
}

static hst_status build(hst_lm_run *run, hst_device *device, const char *path) {
    const hst_lm_options *o = &run->options;
    hst_gpt2_config config;
    HST_TRY(check_options(o));
    HST_TRY(hst_gpt2_preset(o->model, o->length, &config));
    config.dropout = o->dropout;
    run->info.parameters = hst_gpt2_parameter_count(&config);
    HST_TRY(load_text(run, path));
    HST_TRY(check_memory(device, &config, o));

    const hst_trainer_options training = recipe(o);
    const hst_shape shape = HST_SHAPE(o->batch, o->length + 1L);
    run->context = hst_context_new(device, random_at(o->seed, FOR_TENSORS));
    run->trainer = hst_trainer_new(run->context, &training);
    run->model = run->trainer ? hst_gpt2_new(run->context, &config) : NULL;
    run->staged =
        run->model ? hst_lm_allocate(shape.dims[0] * shape.dims[1] * sizeof(int32_t)) : NULL;
    if (!run->staged) return hst_error_status();
    HST_TRY(hst_gpt2_check_layers(run->model, &o->policy));
    hst_tensor *p;
    for (int i = 0; (p = hst_gpt2_parameter(run->model, i)); i++)
        HST_TRY(
            hst_trainer_add(run->trainer, p, hst_shape_of(p).rank == 2 ? HST_DECAY : HST_NO_DECAY));
    run->windows = hst_from(run->context, HST_I32, shape, run->staged);
    return hst_check(run->windows);
}

hst_lm_run *hst_lm_run_new(hst_device *device, const char *path, const hst_lm_options *options) {
    hst_lm_run *run = device ? hst_lm_allocate(sizeof *run) : NULL;
    if (!run) return NULL;
    run->options = options ? *options : hst_lm_defaults();
    if (build(run, device, path) == HST_OK) return run;
    hst_lm_run_free(run);
    return NULL;
}

void hst_lm_run_free(hst_lm_run *run) {
    if (!run) return;
    hst_trainer_free(run->trainer);
    hst_gpt2_free(run->model);
    hst_context_free(run->context);
    free(run->staged);
    free(run->text);
    free(run);
}

hst_lm_run_info hst_lm_run_describe(const hst_lm_run *run) { return run->info; }

hst_trainer *hst_lm_run_trainer(const hst_lm_run *run) { return run->trainer; }

static void stage_window(hst_lm_run *run, int64_t row, int64_t start) {
    const int64_t size = run->options.length + 1L;
    for (int64_t i = 0; i < size; i++)
        run->staged[row * size + i] = (unsigned char)run->text[start + i];
}

static hst_status send_windows(hst_lm_run *run) {
    return hst_write(run->windows, HST_I32, run->staged, hst_count_of(run->windows));
}

static hst_tensor *loss_of_rows(const hst_lm_run *run, int64_t rows) {
    hst_tensor *windows = hst_slice(run->windows, 0, 0, rows);
    return hst_gpt2_loss(run->model, hst_slice(windows, 1, 0, run->options.length),
                         hst_slice(windows, 1, 1, run->options.length));
}

static hst_tensor *batch_loss(void *user) {
    const hst_lm_run *run = user;
    return loss_of_rows(run, run->options.batch);
}

/* A step's sequences are the same however they are divided into micro-batches. */
static hst_status draw_batch(hst_lm_run *run, int64_t step, int64_t micro_batch) {
    const hst_lm_options *o = &run->options;
    const uint64_t key = random_at(random_at(o->seed, FOR_BATCHES), step - 1);
    for (int64_t row = 0; row < o->batch; row++)
        stage_window(run, row,
                     (int64_t)(random_at(key, micro_batch * o->batch + row) %
                               (run->info.training_tokens - o->length)));
    return send_windows(run);
}

static hst_status explain_stall(const hst_lm_run *run, int64_t step,
                                const hst_step_report *report) {
    const hst_overflow *o = &report->overflow;
    const hst_policy *policy = hst_trainer_policy(run->trainer);
    const bool is_forward = o->pass ? o->pass == HST_FORWARD_OVERFLOW : !isfinite(report->loss);
    const bool blames_scale =
        !is_forward && policy->scaler.strategy == HST_SCALER_FIXED && report->scale > 1;
    return hst_fail(HST_STALLED,
                    "training has stalled at step %" PRId64
                    ": the %s pass overflows on every batch, at %s in %s; %s%s",
                    step, is_forward ? "forward" : "backward", o->pass ? o->op : "an op",
                    *o->layer ? o->layer : "the model",
                    blames_scale ? "lower the loss scale, or use the dynamic scaler"
                                 : "no loss scale can mend that, so lower the learning rate",
                    !blames_scale && policy->forward == HST_FP16
                        ? ", keep that layer in fp32, or use bf16"
                        : "");
}

hst_status hst_lm_run_step(hst_lm_run *run, int64_t step, hst_step_report *report) {
    const int accumulate = run->options.accumulate;
    for (int i = 0; i < accumulate; i++) {
        HST_TRY(draw_batch(run, step, i));
        if (accumulate > 1) HST_TRY(hst_train_accumulate(run->trainer, batch_loss, run, 1));
    }
    HST_TRY(accumulate > 1 ? hst_trainer_update(run->trainer, report)
                           : hst_train_step(run->trainer, batch_loss, run, report));
    return report && report->outcome == HST_STEP_STALLED ? explain_stall(run, step, report)
                                                         : HST_OK;
}

static void begin_inference(const hst_lm_run *run) {
    hst_scope_begin(run->context);
    hst_autocast_with(run->context, hst_trainer_policy(run->trainer));
    hst_set_recording(run->context, false);
    hst_set_training(run->context, false);
}

hst_status hst_lm_run_evaluate(hst_lm_run *run, double *loss) {
    const int64_t length = run->options.length, windows = run->info.evaluated_tokens / length;
    const int64_t available = (run->info.held_out_tokens - 1) / length;
    *loss = 0;
    for (int64_t first = 0; first < windows; first += run->options.batch) {
        const int64_t rows = min64(run->options.batch, windows - first);
        for (int64_t row = 0; row < rows; row++)
            stage_window(run, row,
                         run->info.training_tokens + (first + row) * available / windows * length);
        HST_TRY(send_windows(run));
        float mean;
        begin_inference(run);
        hst_status status = hst_read(loss_of_rows(run, rows), HST_FP32, &mean, 1);
        hst_scope_end(run->context, NULL);
        HST_TRY(status);
        *loss += (double)mean * (double)rows / (double)windows;
    }
    return HST_OK;
}

/* A short prompt keeps whatever follows it in `staged`, which cannot change its logits: a GPU plans
 * its attention anew for each length. */
static hst_status next_byte_chances(const hst_lm_run *run, int64_t length, float *chances) {
    const float temperature = 0.8F;
    begin_inference(run);
    hst_tensor *tokens =
        hst_from(run->context, HST_I32, HST_SHAPE(1, run->options.length), run->staged);
    hst_tensor *logits =
        hst_slice(hst_gpt2_logits(run->model, tokens, length - 1), -1, 0, BYTE_TOKENS);
    hst_tensor *softmax = hst_softmax(hst_affine(logits, 1 / temperature, 0), -1);
    hst_status status = hst_read(softmax, HST_FP32, chances, BYTE_TOKENS);
    hst_scope_end(run->context, NULL);
    return status;
}

hst_status hst_lm_run_sample(hst_lm_run *run, char *bytes, int64_t count) {
    const uint64_t key = random_at(run->options.seed, FOR_SAMPLING);
    for (int64_t done = 0; done < count; done++) {
        const int64_t length = min64(done + 1, run->options.length);
        for (int64_t i = 0, at = done - length; i < length; i++, at++)
            run->staged[i] = at < 0 ? '\n' : (unsigned char)bytes[at];
        float chances[BYTE_TOKENS];
        HST_TRY(next_byte_chances(run, length, chances));
        double draw = (double)(random_at(key, done) >> 11) * 0x1p-53;
        int token = 0;
        while (token < BYTE_TOKENS - 1 && (draw -= chances[token]) >= 0) token++;
        bytes[done] = (char)token;
    }
    return HST_OK;
}
