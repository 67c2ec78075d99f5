#include "base/base.h"

#include <strings.h>

enum { SPELLINGS = 4 };

/* The first spelling is the name. */
static const char *const spellings[HST_DTYPE_COUNT][SPELLINGS] = {
    [HST_FP32] = {"fp32", "float32", "f32", "float"},
    [HST_FP16] = {"fp16", "float16", "f16", "half"},
    [HST_BF16] = {"bf16", "bfloat16"},
    [HST_I32] = {"i32", "int32"},
};

static bool is_known(hst_dtype dtype) { return (unsigned)dtype < HST_DTYPE_COUNT; }

size_t hst_dtype_size(hst_dtype dtype) { return is_known(dtype) ? element_bytes(dtype) : 0; }

const char *hst_dtype_name(hst_dtype dtype) {
    return is_known(dtype) ? spellings[dtype][0] : "an unknown dtype";
}

bool hst_dtype_is_float(hst_dtype dtype) { return is_known(dtype) && dtype != HST_I32; }

hst_status hst_dtype_parse(const char *name, hst_dtype *dtype) {
    for (hst_dtype candidate = 0; candidate < HST_DTYPE_COUNT; candidate++) {
        for (int i = 0; i < SPELLINGS && spellings[candidate][i]; i++) {
            if (strcasecmp(name, spellings[candidate][i]) != 0) continue;
            *dtype = candidate;
            return HST_OK;
        }
    }
    return hst_fail(HST_INVALID, "unknown dtype \"%s\"", name);
}
