#include "base/base.h"

#include <strings.h>

enum { SPELLINGS = 4 };

/* The first spelling is the name. */
static const char *const spellings[HST_DTYPE_COUNT][SPELLINGS] = {
    [HST_FP32] = {"fp32", "float32", "f32", "float"},
    [HST_FP16] = {"fp16", "float16", "f16", "half"},
    [HST_BF16] = {"bf16", "bfloat16"},
    [HST_E4M3] = {"e4m3", "float8_e4m3fn", "f8_e4m3", "fp8_e4m3"},
    [HST_E5M2] = {"e5m2", "float8_e5m2", "f8_e5m2", "fp8_e5m2"},
    [HST_FP64] = {"fp64", "float64", "f64", "double"},
    [HST_U8] = {"u8", "uint8"},
    [HST_I32] = {"i32", "int32"},
    [HST_U32] = {"u32", "uint32"},
    [HST_I64] = {"i64", "int64"},
};

static bool is_known(hst_dtype dtype) { return (unsigned)dtype < HST_DTYPE_COUNT; }

size_t hst_dtype_size(hst_dtype dtype) { return is_known(dtype) ? element_bytes(dtype) : 0; }

const char *hst_dtype_name(hst_dtype dtype) {
    return is_known(dtype) ? spellings[dtype][0] : "an unknown dtype";
}

bool hst_dtype_is_float(hst_dtype dtype) { return is_known(dtype) && !is_integer(dtype); }
bool hst_dtype_is_reduced(hst_dtype dtype) {
    return hst_dtype_is_float(dtype) && element_bytes(dtype) < 4;
}
double hst_dtype_memory_factor(hst_dtype dtype) { return (double)hst_dtype_size(dtype) / 4; }
hst_limits hst_dtype_limits(hst_dtype dtype) { return limits_of(dtype); }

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
