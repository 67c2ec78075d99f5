/* One instruction set's kernel table. */
#include "backend/cpu/loops.h"

#include <string.h>

#define QUOTE(name) #name
#define NAME_OF(isa) QUOTE(isa)

static hst_status query(hst_device *device, hst_device_info *info) {
    info->description = device->kernels->name;
    info->free_bytes = hst_system_free_bytes();
    /* Even where its products run at fp32's rate, bf16 moves half the bytes. */
    info->fastest_dtype = HST_BF16;
    return HST_OK;
}

static hst_status copy(hst_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
    return HST_OK;
}

const backend ISA(table) = {
    .name = NAME_OF(ISA_NAME),
    .logit_bytes = 64 << 20,
    .query = query,
    .upload = copy,
    .download = copy,
    .map = ISA(map),
    .reduce = ISA(reduce),
    .gemm = ISA(gemm),
    .epilogue_backward = ISA(epilogue_backward),
    .layer_norm = ISA(layer_norm),
    .layer_norm_backward = ISA(layer_norm_backward),
    .attention = ISA(attention),
    .attention_backward = ISA(attention_backward),
    .cross_entropy = ISA(cross_entropy),
    .gather = ISA(gather),
    .scatter = ISA(scatter),
    .step_scan = ISA(step_scan),
    .step_decide = ISA(step_decide),
    .step_apply = ISA(step_apply),
};
