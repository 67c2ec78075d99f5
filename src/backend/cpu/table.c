/* One instruction set's kernel table. */
#include "backend/cpu/loops.h"

#include <string.h>

#define QUOTE(name) #name
#define NAME_OF(isa) QUOTE(isa)

static hst_status query(hst_device *device, hst_device_info *info) {
    info->description = device->kernels->name;
    info->threads = device->threads.count;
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

#define ENTER_KERNEL(name, arguments) .name = ISA(name),

const backend ISA(table) = {.name = NAME_OF(ISA_NAME),
                            .logit_bytes = 64 << 20,
                            .query = query,
                            .pack_weights = ISA(pack_weights),
                            .upload = copy,
                            .download = copy,
                            KERNELS(ENTER_KERNEL)};
