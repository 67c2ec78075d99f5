/* What `halfstep train` has been asked to do: from its options or, on a resume, from a checkpoint.
 */
#ifndef HST_CLI_SETTINGS_H
#define HST_CLI_SETTINGS_H

#include <halfstep/lm.h>
#include <jansson.h>

typedef struct {
    const char *file, *out, *resume;
    hst_device_options device;
    hst_lm_options lm;
    int64_t seed, eval_every, save_every, mixed_until;
    int sample_bytes;
    bool no_save, no_retry;
    const char *optimizer;
    /* These make the policy of a new run. */
    const char *precision, *level, *policy_file;
    const char *scaler, *loss_scale, *weights, *moments, *clip_norm, *clip_value, *keep_fp32;

    json_t *notes; /* of the checkpoint that is being resumed */
} train_settings;

/* Leaves `file` NULL after --help. Free the settings after a failure too. */
hst_status read_settings(train_settings *s, int argc, char **argv);
void free_settings(train_settings *s);

/* Completes a new run's policy, given the device's own choice of precision. */
hst_status choose_policy(train_settings *s, hst_dtype fastest);

/* A checkpoint's notes: these settings, and how far the run has come. */
typedef struct {
    int64_t step, log_bytes;
    uint64_t text_hash;
} run_position;

char *notes_for(train_settings *s, run_position position); /* NULL with the error set; free it */
hst_status position_in_notes(const train_settings *s, run_position *position);

#endif
