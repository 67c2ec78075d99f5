/* What this library's files share. Of libhalfstep they use only the public headers. */
#ifndef HST_LM_H
#define HST_LM_H

#include <halfstep/lm.h>
#include <stdlib.h>

enum { BYTE_TOKENS = 256 };

/* Zeroed, or NULL with the error set. */
static inline void *hst_lm_allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) hst_fail(HST_OUT_OF_MEMORY, "out of memory: cannot get %zu more bytes", bytes);
    return memory;
}

int64_t hst_gpt2_parameter_count(const hst_gpt2_config *config);

/* About the most memory that a training step on so many tokens holds. */
double hst_gpt2_training_bytes(const hst_gpt2_config *config, double tokens,
                               const hst_lm_options *options);

/* Refuses an override of a layer that the model lacks, which would otherwise do nothing. */
hst_status hst_gpt2_check_layers(const hst_gpt2 *model, const hst_policy *policy);

#endif
