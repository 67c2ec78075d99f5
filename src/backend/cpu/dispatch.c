#include "backend/cpu/dispatch.h"

#include <stdlib.h>
#include <string.h>

extern const backend hst_avx512bf16_table, hst_avx512_table, hst_avx2_table, hst_neon_table,
    hst_portable_table;

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512bf16(void) { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }
#endif

static bool always(void) { return true; }

/* Best first. */
static const struct {
    const backend *table;
    bool (*is_available)(void);
} instruction_sets[] = {
#if defined(__x86_64__)
    {&hst_avx512bf16_table, has_avx512bf16},
    {&hst_avx512_table, has_avx512},
    {&hst_avx2_table, has_avx2},
#else
    {&hst_neon_table, always},
#endif
    {&hst_portable_table, always},
};

hst_status hst_cpu_open(hst_device *device) {
    device->memory.allocator = device->host.allocator;
    const char *wanted = getenv("HALFSTEP_ISA");
    for (int i = 0; i < COUNT_OF(instruction_sets); i++) {
        const backend *table = instruction_sets[i].table;
        if (wanted && *wanted && strcmp(wanted, table->name) != 0) continue;
        if (!instruction_sets[i].is_available()) continue;
        device->kernels = table;
        return HST_OK;
    }
    return hst_fail(HST_UNSUPPORTED,
                    "HALFSTEP_ISA is \"%s\", which this CPU cannot run; \"portable\" always works",
                    wanted);
}
