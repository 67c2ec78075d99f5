/* Policies and checkpoints as files. Link with -lhalfstep_lm -lhalfstep.
 *
 *   hst_checkpoint_save(trainer, "run/checkpoint.safetensors", "{\"epoch\": 3}");
 *   ...in another process, with the same model and a trainer made the same way:
 *   hst_checkpoint_load(trainer, "run/checkpoint.safetensors");
 *
 * docs/files.md has both formats. */
#ifndef HALFSTEP_IO_H
#define HALFSTEP_IO_H

#include "trainer.h"

HST_BEGIN_DECLS

HST_API hst_status hst_policy_load(const char *path, hst_policy *policy);
HST_API hst_status hst_policy_save(const char *path, const hst_policy *policy);

/* The same as text. The caller frees what hst_policy_to_json returns, which is NULL on an error. */
HST_API hst_status hst_policy_from_json(const char *json, hst_policy *policy);
HST_API char *hst_policy_to_json(const hst_policy *policy);

/* Sets any key but "forward": "moments" to "8bit", or "scaler.strategy" to "adaptive". */
HST_API hst_status hst_policy_set(hst_policy *policy, const char *key, const char *value);

/* Replaces the file all at once, so a kill or a full disk leaves the one that was there. `notes`
 * (optional) is UTF-8 text of your own, such as your position in the data. */
HST_API hst_status hst_checkpoint_save(hst_trainer *trainer, const char *path, const char *notes);

/* Checks the checksum and that the file fits the trainer, and only then changes anything. The
 * policy and the optimizer's settings become the saved ones. */
HST_API hst_status hst_checkpoint_load(hst_trainer *trainer, const char *path);

/* The same for an optimizer on raw buffers, whose weights are saved and loaded with it. */
HST_API hst_status hst_optimizer_save(hst_optimizer *optimizer, const char *path,
                                      const char *notes);
HST_API hst_status hst_optimizer_load(hst_optimizer *optimizer, const char *path);

/* What you need to build the trainer that will load a file. Either may be NULL. The caller frees
 * `*notes`. */
HST_API hst_status hst_checkpoint_peek(const char *path, hst_policy *policy, char **notes);

HST_END_DECLS
#endif
