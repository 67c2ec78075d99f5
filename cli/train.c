/* halfstep train */
#include "cli.h"
#include "log.h"
#include "options.h"
#include "terminal.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *file, *out, *precision;
    hst_device_options device_options;
    hst_lm_options options;
    int64_t eval_every;
    int sample_bytes;

    hst_device *device;
    hst_lm_run *run;
    run_log log;

    hst_step_report report;
    double step_seconds, held_out_loss;
    float lowest_scale, highest_scale;
    const char *last_culprit;
} training;

static hst_status parse(training *t, int argc, char **argv) {
    hst_lm_options *o = &t->options;
    int64_t seed = (int64_t)o->seed;
    const cli_option options[] = {
        {"model", "NAME", "tiny, small or gpt2-124m", .text = &o->model},
        {"precision", "P", "fp32, bf16 or fp16 (the fastest that is safe on the device)",
         .text = &t->precision},
        {"batch", "N", "sequences per step", .small = &o->batch, .minimum = 1},
        {"seq", "N", "tokens per sequence", .small = &o->length, .minimum = 1},
        {"steps", "N", "steps to train for", .large = &o->steps, .minimum = 1},
        {"lr", "RATE", "peak learning rate", .real = &o->learning_rate},
        {"dropout", "P", "dropout probability", .real = &o->dropout},
        {"seed", "N", "fixes the weights, batches and dropout", .large = &seed},
        {"eval-every", "N", "steps between evaluations; 0 for the last only",
         .large = &t->eval_every},
        {"sample", "N", "bytes for the model to write at the end", .small = &t->sample_bytes},
        {"device", "NAME", "cpu, cuda or cuda:N", .text = &t->device_options.name},
        {"deterministic", "", "repeat bit for bit on a GPU too, a little slower",
         .flag = &t->device_options.deterministic},
        {"threads", "N", "CPU threads (one per core)", .small = &t->device_options.threads,
         .minimum = 1},
        {"out", "DIR", "folder for log.jsonl (the first free runs/N)", .text = &t->out},
    };
    const cli_syntax syntax = {
        "FILE",
        "Trains a GPT from scratch on the bytes of a text file, with the last tenth held out.",
        options, sizeof options / sizeof options[0]};
    HST_TRY(parse_arguments(&syntax, argc, argv, &t->file));
    o->seed = (uint64_t)seed;
    if (t->precision && hst_dtype_parse(t->precision, &o->precision) != HST_OK)
        return hst_fail(HST_INVALID, "--precision takes fp32, bf16 or fp16, not \"%s\"",
                        t->precision);
    return HST_OK;
}

static hst_status start(training *t) {
    hst_device_info device;
    t->device = hst_device_new(&t->device_options);
    if (!t->device) return hst_error_status();
    HST_TRY(hst_device_query(t->device, &device));
    if (!t->precision) t->options.precision = device.fastest_dtype;
    t->run = hst_lm_run_new(t->device, t->file, &t->options);
    if (!t->run) return hst_error_status();
    HST_TRY(open_log(&t->log, t->out));

    const hst_lm_run_info run = hst_lm_run_describe(t->run);
    printf("model      %s, %.2fM parameters\n", t->options.model, (double)run.parameters / 1e6);
    printf("precision  %s%s\n", hst_dtype_name(t->options.precision),
           t->precision ? "" : " (the default on this device)");
    printf("device     %s: %s", t->device_options.name, device.description);
    if (device.threads) printf(", %d thread%s", device.threads, device.threads == 1 ? "" : "s");
    printf("\ntext       %" PRId64 " bytes to train on, %" PRId64 " held out, %" PRId64
           " of them evaluated\n",
           run.training_tokens, run.held_out_tokens, run.evaluated_tokens);
    fputs("log        ", stdout);
    print_text(t->log.path, strlen(t->log.path));
    puts("\n");
    return HST_OK;
}

static double tokens_per_second(const training *t, int64_t steps) {
    return (double)steps * t->options.batch * t->options.length / t->step_seconds;
}

static void show_step(const training *t, int64_t step) {
    const int64_t steps = t->options.steps;
    const int64_t left = (int64_t)(t->step_seconds / (double)step * (double)(steps - step));
    char line[160];
    snprintf(line, sizeof line,
             "step %" PRId64 "/%" PRId64 "  loss %.4f  scale %.10g  %.0f tokens/s  %" PRId64
             ":%02d:%02d left",
             step, steps, t->report.loss, t->report.scale, tokens_per_second(t, step), left / 3600,
             (int)(left / 60 % 60), (int)(left % 60));
    show_progress(line, step == 1 || step == steps || step % (steps < 100 ? 10 : 100) == 0);
}

static hst_status take_step(training *t, int64_t step) {
    const double began = seconds_now();
    const hst_status status = hst_lm_run_step(t->run, &t->report);
    const double seconds = seconds_now() - began;
    if (status != HST_OK && status != HST_STALLED) return status;
    HST_TRY(log_step(&t->log, step, &t->report, 1e3 * seconds));

    t->step_seconds += seconds;
    t->lowest_scale = fminf(t->lowest_scale, t->report.scale);
    t->highest_scale = fmaxf(t->highest_scale, t->report.scale);
    if (t->report.culprit) t->last_culprit = t->report.culprit;
    show_step(t, step);
    return status;
}

static hst_status evaluate(training *t, int64_t step) {
    HST_TRY(hst_lm_run_evaluate(t->run, &t->held_out_loss));
    clear_progress();
    printf("step %" PRId64 "  val_loss %.4f\n", step, t->held_out_loss);
    return log_evaluation(&t->log, step, t->held_out_loss);
}

static hst_status print_sample(const training *t) {
    if (t->sample_bytes == 0) return HST_OK;
    char *bytes = malloc(t->sample_bytes);
    if (!bytes) return hst_fail(HST_OUT_OF_MEMORY, "out of memory for the sample");
    hst_status status = hst_lm_run_sample(t->run, bytes, t->sample_bytes);
    if (status == HST_OK) {
        puts("\n--- sample ---");
        print_text(bytes, t->sample_bytes);
        puts("\n--------------");
    }
    free(bytes);
    return status;
}

static hst_status print_summary(const training *t) {
    hst_device_info device;
    HST_TRY(hst_device_query(t->device, &device));
    if (t->options.precision == HST_FP32)
        puts("\nprecision  fp32 throughout");
    else
        printf(
            "\nprecision  %s products and activations; fp32 master weights, residuals and sums\n",
            hst_dtype_name(t->options.precision));
    printf("steps      %" PRId64 " applied, %" PRId64 " skipped for overflow",
           t->report.applied_steps, t->report.skipped_steps);
    if (t->last_culprit) printf(" (last in %s)", t->last_culprit);
    printf("\nloss scale %.10g at the end, between %.10g and %.10g\n", t->report.scale,
           t->lowest_scale, t->highest_scale);
    printf("speed      %.0f tokens/s, in %.0f MiB\n", tokens_per_second(t, t->options.steps),
           (double)device.peak_bytes / 0x1p20);
    printf("val_loss   %.4f\n", t->held_out_loss);
    return HST_OK;
}

static hst_status train(training *t) {
    HST_TRY(start(t));
    for (int64_t step = 1; step <= t->options.steps; step++) {
        HST_TRY(take_step(t, step));
        if (step == t->options.steps || (t->eval_every && step % t->eval_every == 0))
            HST_TRY(evaluate(t, step));
    }
    if (!isfinite(t->held_out_loss))
        return hst_fail(
            HST_STALLED,
            "training has diverged: the held-out loss is not finite; lower the learning rate");
    HST_TRY(print_sample(t));
    return print_summary(t);
}

hst_status train_command(int argc, char **argv) {
    training t = {
        .device_options = hst_device_defaults(),
        .options = hst_lm_defaults(),
        .eval_every = 250,
        .lowest_scale = INFINITY,
    };
    HST_TRY(parse(&t, argc, argv));
    if (!t.file) return HST_OK;
    hst_status status = train(&t);
    clear_progress();
    close_log(&t.log);
    hst_lm_run_free(t.run);
    hst_device_free(t.device);
    return status;
}
