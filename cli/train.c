/* halfstep train */
#include "cli.h"
#include "run_folder.h"
#include "settings.h"
#include "summary.h"
#include "terminal.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <string.h>

typedef struct {
    train_settings settings;
    hst_device *device;
    hst_lm_run *run;
    hst_trainer *trainer;
    run_folder folder;

    int64_t step, first_step; /* taken so far, and before this process */
    double step_seconds, held_out_loss;
    hst_step_report report, last_overflow;
} training;

static volatile sig_atomic_t stop_signal;

static void ask_to_stop(int number) { stop_signal = number; }

/* The first signal ends the run after its step. A second of the same kind ends it at once. */
static void catch_signals(void) {
    const struct sigaction action = {.sa_handler = ask_to_stop,
                                     .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on file sizes is an error like a full disk */
}

static hst_status save(training *t) {
    if (t->settings.no_save) return HST_OK;
    run_position position = {t->step, 0, hst_lm_run_describe(t->run).text_hash};
    HST_TRY(sync_log(&t->folder, &position.log_bytes));
    char *notes = notes_for(&t->settings, position);
    const hst_status status =
        notes ? hst_checkpoint_save(t->trainer, checkpoint_in(t->folder.name).text, notes)
              : hst_error_status();
    free(notes);
    return status;
}

static hst_status resume(training *t) {
    const train_settings *s = &t->settings;
    run_position position;
    HST_TRY(position_in_notes(s, &position));
    if (position.text_hash != hst_lm_run_describe(t->run).text_hash)
        return hst_fail(HST_INVALID, "%s is not the text that the run in %s began with", s->file,
                        s->resume);
    HST_TRY(hst_checkpoint_load(t->trainer, checkpoint_in(s->resume).text));
    t->step = t->first_step = position.step;
    return reopen_folder(&t->folder, s->resume, position.log_bytes);
}

static void print_header(const training *t, const hst_device_info *device) {
    const train_settings *s = &t->settings;
    const hst_lm_run_info run = hst_lm_run_describe(t->run);
    const bool is_default =
        !s->precision && !s->policy_file && !s->resume && s->lm.policy.forward != HST_FP32;
    printf("model      %s, %.2fM parameters\n", s->lm.model, (double)run.parameters / 1e6);
    print_policy(&s->lm.policy, is_default ? " (the default on this device)" : "");
    printf("device     %s: %s", s->device.name, device->description);
    if (device->threads) printf(", %d thread%s", device->threads, device->threads == 1 ? "" : "s");
    printf("\ntext       %" PRId64 " bytes to train on, %" PRId64 " held out, %" PRId64
           " of them evaluated\nfolder     ",
           run.training_tokens, run.held_out_tokens, run.evaluated_tokens);
    print_text(t->folder.name, strlen(t->folder.name));
    if (s->resume) printf(", resumed after step %" PRId64, t->step);
    puts("\n");
}

static hst_status start(training *t) {
    train_settings *s = &t->settings;
    hst_device_info device;
    t->device = hst_device_new(&s->device);
    if (!t->device) return hst_error_status();
    HST_TRY(hst_device_query(t->device, &device));
    if (!s->resume) HST_TRY(choose_policy(s, device.fastest_dtype));
    t->run = hst_lm_run_new(t->device, s->file, &s->lm);
    if (!t->run) return hst_error_status();
    t->trainer = hst_lm_run_trainer(t->run);
    HST_TRY(s->resume ? resume(t) : create_folder(&t->folder, s->out));
    print_header(t, &device);
    catch_signals();
    /* So that a run killed before its first save can be resumed like any other. */
    return s->save_every && !s->resume ? save(t) : HST_OK;
}

static double tokens_per_second(const training *t) {
    const hst_lm_options *o = &t->settings.lm;
    return (double)(t->step - t->first_step) * o->batch * o->accumulate * o->length /
           t->step_seconds;
}

static void show_step(const training *t) {
    const int64_t steps = t->settings.lm.steps;
    const int64_t left =
        (int64_t)(t->step_seconds / (double)(t->step - t->first_step) * (double)(steps - t->step));
    char line[160];
    snprintf(line, sizeof line,
             "step %" PRId64 "/%" PRId64 "  loss %.4f  scale %.10g  %.0f tokens/s  %" PRId64
             ":%02d:%02d left",
             t->step, steps, t->report.loss, t->report.scale, tokens_per_second(t), left / 3600,
             (int)(left / 60 % 60), (int)(left % 60));
    show_progress(line, t->step == t->first_step + 1 || t->step == steps ||
                            t->step % (steps < 100 ? 10 : 100) == 0);
}

static hst_status leave_mixed_precision(hst_trainer *trainer) {
    hst_policy policy = *hst_trainer_policy(trainer);
    policy.forward = policy.backward = HST_FP32;
    policy.layer_count = 0;
    if (policy.parameters != HST_FP16)
        policy.scaler = hst_scaler_defaults(HST_FP32); /* fp16 gradients still need theirs */
    return hst_trainer_set_policy(trainer, &policy);
}

static hst_status take_step(training *t) {
    if (t->settings.mixed_until && t->step == t->settings.mixed_until)
        HST_TRY(leave_mixed_precision(t->trainer));
    const double began = seconds_now();
    const hst_status status = hst_lm_run_step(t->run, ++t->step, &t->report);
    const double seconds = seconds_now() - began;
    if (status != HST_OK && status != HST_STALLED) return status;
    HST_TRY(log_step(&t->folder, t->step, &t->report, 1e3 * seconds));
    t->step_seconds += seconds;
    if (t->report.culprit || t->report.overflow.pass) t->last_overflow = t->report;
    show_step(t);
    return status;
}

static hst_status evaluate(training *t) {
    HST_TRY(hst_lm_run_evaluate(t->run, &t->held_out_loss));
    clear_progress();
    printf("step %" PRId64 "  val_loss %.4f\n", t->step, t->held_out_loss);
    return t->step > t->first_step ? log_evaluation(&t->folder, t->step, t->held_out_loss) : HST_OK;
}

static hst_status print_sample(const training *t) {
    const int count = t->settings.sample_bytes;
    if (count == 0) return HST_OK;
    char *bytes = malloc(count);
    if (!bytes) return hst_fail(HST_OUT_OF_MEMORY, "out of memory for the sample");
    hst_status status = hst_lm_run_sample(t->run, bytes, count);
    if (status == HST_OK) {
        puts("\n--- sample ---");
        print_text(bytes, count);
        puts("\n--------------");
    }
    free(bytes);
    return status;
}

static hst_status finish(training *t) {
    hst_device_info device;
    if (t->step == t->first_step) HST_TRY(evaluate(t)); /* it had already finished */
    if (!isfinite(t->held_out_loss))
        return hst_fail(
            HST_STALLED,
            "training has diverged: the held-out loss is not finite; lower the learning rate");
    HST_TRY(print_sample(t));
    HST_TRY(hst_device_query(t->device, &device));
    putchar('\n');
    print_policy(hst_trainer_policy(t->trainer), "");
    HST_TRY(print_health(t->trainer, &t->last_overflow));
    if (t->step > t->first_step)
        printf("speed      %.0f tokens/s, in %.0f MiB\n", tokens_per_second(t),
               (double)device.peak_bytes / 0x1p20);
    printf("val_loss   %.4f\n", t->held_out_loss);
    return HST_OK;
}

static bool is_due(const training *t, int64_t interval) {
    return t->step == t->settings.lm.steps || (interval && t->step % interval == 0);
}

static hst_status train(training *t) {
    HST_TRY(start(t));
    for (bool stops = false; t->step < t->settings.lm.steps && !stops;) {
        HST_TRY(take_step(t));
        if (is_due(t, t->settings.eval_every)) HST_TRY(evaluate(t));
        stops = stop_signal != 0;
        if (stops || is_due(t, t->settings.save_every)) HST_TRY(save(t));
    }
    if (t->step == t->settings.lm.steps) return finish(t);
    clear_progress();
    printf("stopped after step %" PRId64 "%s\n", t->step,
           t->settings.no_save ? "" : ", and saved: --resume goes on from here");
    return HST_OK;
}

hst_status train_command(int argc, char **argv) {
    training t = {0};
    hst_status status = read_settings(&t.settings, argc, argv);
    if (status == HST_OK && t.settings.file) status = train(&t);
    clear_progress();
    close_folder(&t.folder);
    hst_lm_run_free(t.run);
    hst_device_free(t.device);
    free_settings(&t.settings);
    /* Dying of the signal tells a shell or a scheduler that the run is not done. */
    if (status == HST_OK && stop_signal && t.step < t.settings.lm.steps && fflush(stdout) == 0)
        raise(stop_signal);
    return status;
}
