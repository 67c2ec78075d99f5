#include "settings.h"

#include "options.h"
#include "run_folder.h"

#include <string.h>

enum { OPTION_COUNT = 33 };

typedef struct {
    cli_option at[OPTION_COUNT];
} option_table;

static option_table options_of(train_settings *s) {
    hst_lm_options *o = &s->lm;
    return (option_table){{
        {"model", "NAME", "tiny, small or gpt2-124m", .text = &o->model, .heading = "Run",
         .life = FIXED},
        {"batch", "N", "sequences per micro-batch", .small = &o->batch, .minimum = 1,
         .life = FIXED},
        {"accumulate", "N", "micro-batches per step", .small = &o->accumulate, .minimum = 1,
         .life = FIXED},
        {"seq", "N", "tokens per sequence", .small = &o->length, .minimum = 1, .life = FIXED},
        {"steps", "N", "steps to train for", .large = &o->steps, .minimum = 1, .life = FIXED},
        {"dropout", "P", "dropout probability", .real = &o->dropout, .life = FIXED},
        {"seed", "N", "fixes the weights, batches and dropout", .large = &s->seed, .life = FIXED},

        {"optimizer", "NAME", "adamw, adam or sgd", .text = &s->optimizer, .heading = "Optimizer",
         .life = FIXED},
        {"lr", "RATE", "peak learning rate", .real = &o->learning_rate, .life = FIXED},
        {"weight-decay", "D", "on matrices only", .real = &o->weight_decay, .life = FIXED},
        {"momentum", "M", "for sgd", .real = &o->momentum, .life = FIXED},
        {"nesterov", "", "Nesterov's momentum, for sgd", .flag = &o->nesterov, .life = FIXED},
        {"clip-norm", "LIMIT", "on the global gradient norm; 0 for none (1)",
         .text = &s->clip_norm},
        {"clip-value", "LIMIT", "on each gradient element (none)", .text = &s->clip_value},

        {"precision", "P", "fp32, bf16 or fp16 (the fastest that is safe on the device)",
         .text = &s->precision, .heading = "Precision"},
        {"opt-level", "LEVEL", "O0, O1, O2 or O3 (O1, or O0 for fp32)", .text = &s->level},
        {"policy", "FILE", "a policy in JSON, in place of those two", .text = &s->policy_file},
        {"weights", "HOW", "fp32, master, split or stochastic (the level's)", .text = &s->weights},
        {"moments", "HOW", "fp32, bf16 or 8bit (fp32)", .text = &s->moments},
        {"scaler", "NAME", "fixed, dynamic or adaptive (dynamic for fp16, otherwise fixed)",
         .text = &s->scaler},
        {"loss-scale", "S", "the first loss scale (the level's)", .text = &s->loss_scale},
        {"keep-fp32", "LIST", "ops and layers to run in fp32, such as attention,h.0.mlp",
         .text = &s->keep_fp32},
        {"mixed-until", "N", "run in fp32 after this step", .large = &s->mixed_until, .minimum = 1,
         .life = FIXED},
        {"no-retry", "", "skip a batch that overflows, with no diagnosis", .flag = &s->no_retry,
         .life = FIXED},

        {"out", "DIR", "folder for the log and the checkpoint (the first free runs/N)",
         .text = &s->out, .heading = "Output"},
        {"resume", "DIR", "go on with the run in this folder; FILE is then optional",
         .text = &s->resume, .life = FREE},
        {"save-every", "N", "steps between checkpoints; 0 for the last only",
         .large = &s->save_every, .life = REMEMBERED},
        {"no-save", "", "write no checkpoint at all", .flag = &s->no_save},
        {"eval-every", "N", "steps between evaluations; 0 for the last only",
         .large = &s->eval_every, .life = REMEMBERED},
        {"sample", "N", "bytes for the model to write at the end", .small = &s->sample_bytes,
         .life = REMEMBERED},

        {"device", "NAME", "cpu, cuda or cuda:N", .text = &s->device.name, .heading = "Machine",
         .life = REMEMBERED},
        {"deterministic", "", "repeat bit for bit on a GPU too, a little slower",
         .flag = &s->device.deterministic, .life = REMEMBERED},
        {"threads", "N", "CPU threads (one per core)", .small = &s->device.threads, .minimum = 1,
         .life = FREE},
    }};
}

static hst_status foreign_notes(const train_settings *s) {
    return hst_fail(HST_INVALID, "the checkpoint in %s was not made by halfstep train", s->resume);
}

static hst_status recall(train_settings *s, const cli_syntax *syntax) {
    char *notes = NULL;
    HST_TRY(hst_checkpoint_peek(checkpoint_in(s->resume).text, &s->lm.policy, &notes));
    s->notes = json_loads(notes, 0, NULL);
    free(notes);
    const json_t *options = json_object_get(s->notes, "options");
    if (!s->file) s->file = json_string_value(json_object_get(s->notes, "file"));
    return options ? recall_options(syntax, options) : foreign_notes(s);
}

hst_status read_settings(train_settings *s, int argc, char **argv) {
    static const char *const algorithms[] = {
        [HST_ADAMW] = "adamw", [HST_ADAM] = "adam", [HST_SGD] = "sgd"};
    *s = (train_settings){
        .device = hst_device_defaults(), .lm = hst_lm_defaults(), .eval_every = 250};
    s->seed = (int64_t)s->lm.seed;
    s->optimizer = algorithms[s->lm.algorithm];
    option_table table = options_of(s);
    const cli_syntax syntax = {
        "FILE",
        "Trains a GPT from scratch on the bytes of a text file, with the last tenth held out.",
        table.at, OPTION_COUNT};
    bool wants_help;
    HST_TRY(parse_arguments(&syntax, argc, argv, &s->file, &wants_help));
    if (wants_help) return HST_OK;
    if (s->resume) HST_TRY(recall(s, &syntax));
    if (!s->file) return hst_fail(HST_INVALID, "train needs a FILE; see halfstep train --help");
    if (s->no_save && s->save_every)
        return hst_fail(HST_INVALID, "--no-save and --save-every contradict each other");

    s->lm.seed = (uint64_t)s->seed;
    s->lm.retries = !s->no_retry;
    for (s->lm.algorithm = 0; s->lm.algorithm <= HST_SGD; s->lm.algorithm++)
        if (strcasecmp(s->optimizer, algorithms[s->lm.algorithm]) == 0) return HST_OK;
    return hst_fail(HST_INVALID, "--optimizer takes adamw, adam or sgd, not \"%s\"", s->optimizer);
}

void free_settings(train_settings *s) { json_decref(s->notes); }

static hst_status base_policy(const train_settings *s, hst_dtype fastest, hst_policy *policy) {
    if (s->policy_file && (s->precision || s->level))
        return hst_fail(HST_INVALID, "--policy takes the place of --precision and --opt-level");
    if (s->policy_file) return hst_policy_load(s->policy_file, policy);

    const char *digit = s->level ? s->level + (*s->level == 'O' || *s->level == 'o') : NULL;
    if (digit && (*digit < '0' || *digit > '3' || digit[1]))
        return hst_fail(HST_INVALID, "--opt-level takes O0, O1, O2 or O3, not \"%s\"", s->level);
    hst_dtype dtype = digit && *digit == '0' ? HST_FP32 : fastest;
    if (s->precision && (hst_dtype_parse(s->precision, &dtype) != HST_OK || dtype > HST_BF16))
        return hst_fail(HST_INVALID, "--precision takes fp32, bf16 or fp16, not \"%s\"",
                        s->precision);
    if (digit && (*digit == '0') != (dtype == HST_FP32))
        return hst_fail(
            HST_INVALID,
            "level O%c does not go with %s: O0 is fp32, and the others are bf16 or fp16", *digit,
            hst_dtype_name(dtype));
    *policy = digit ? hst_policy_at(*digit - '0', dtype) : hst_policy_for(dtype);

    return HST_OK;
}

static hst_status keep_in_fp32(hst_policy *policy, const char *list) {
    for (size_t length; *list; list += length + (list[length] == ',')) {
        char name[2 * HST_LAYER_NAME_BYTES];
        length = strcspn(list, ",");
        snprintf(name, sizeof name, "%.*s", (int)length, list);
        if (hst_policy_set_op(policy, name, HST_KEEPS_FP32) != HST_OK)
            HST_TRY(hst_policy_set_layer(policy, name, HST_FP32));
    }
    return HST_OK;
}

hst_status choose_policy(train_settings *s, hst_dtype fastest) {
    hst_policy policy = {0};
    HST_TRY(base_policy(s, fastest, &policy));
    if (policy.max_grad_norm == 0) policy.max_grad_norm = s->lm.policy.max_grad_norm;
    const char *const changes[][3] = {
        {"weights", s->weights, "weights"},
        {"moments", s->moments, "moments"},
        {"scaler", s->scaler, "scaler.strategy"},
        {"loss-scale", s->loss_scale, "scaler.initial_scale"},
        {"clip-norm", s->clip_norm, "max_grad_norm"},
        {"clip-value", s->clip_value, "max_grad_value"},
    };
    for (size_t i = 0; i < sizeof changes / sizeof changes[0]; i++)
        if (changes[i][1] && hst_policy_set(&policy, changes[i][2], changes[i][1]) != HST_OK)
            return hst_fail(HST_INVALID, "--%s: %s", changes[i][0], hst_error_message());
    if (s->keep_fp32) HST_TRY(keep_in_fp32(&policy, s->keep_fp32));
    s->lm.policy = policy;
    return HST_OK;
}

char *notes_for(train_settings *s, run_position p) {
    option_table table = options_of(s);
    char *absolute = realpath(s->file, NULL);
    /* A path that is not UTF-8 is left out, and a resume then asks for the FILE. */
    json_t *notes = json_pack(
        "{so* so sI sI sI}", "file", json_string(absolute ? absolute : s->file), "options",
        remember_options(&(cli_syntax){.options = table.at, .count = OPTION_COUNT}), "step",
        (json_int_t)p.step, "log_bytes", (json_int_t)p.log_bytes, "text_hash",
        (json_int_t)p.text_hash);
    char *text = json_dumps(notes, JSON_COMPACT);
    json_decref(notes);
    free(absolute);
    if (!text) hst_fail(HST_OUT_OF_MEMORY, "out of memory for the checkpoint's notes");
    return text;
}

hst_status position_in_notes(const train_settings *s, run_position *position) {
    json_int_t step, log_bytes, text_hash;
    if (json_unpack(s->notes, "{sI sI sI}", "step", &step, "log_bytes", &log_bytes, "text_hash",
                    &text_hash) != 0)
        return foreign_notes(s);
    *position = (run_position){step, log_bytes, (uint64_t)text_hash};
    return HST_OK;
}
