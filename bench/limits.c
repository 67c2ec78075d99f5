/* Prints the peak rates of this CPU's multiply-add instructions, in GFLOP/s on all of OpenMP's
 * threads, as JSON. */
#include <omp.h>

#include <stdio.h>

enum { ROUNDS = 5000000, TRIES = 7 };

#if defined(__x86_64__)
/* Independent chains, enough of them to hide the instruction's latency. */
#define CHAINS(registers, instruction, kind)                                                       \
    for (int round = 0; round < ROUNDS; round++)                                                   \
    __asm__ volatile(".irp r," registers "\n" instruction " %%" kind "0, %%" kind "1, %%" kind     \
                     "\\r\n.endr" ::)
#define NARROW "2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define WIDE NARROW ",16,17,18,19,20,21,22,23,24,25"

/* Each returns its floating-point operations per round. */
__attribute__((noinline)) static int fma_avx2(void) {
    __asm__ volatile("vzeroall");
    CHAINS(NARROW, "vfmadd231ps", "ymm");
    return 14 * 8 * 2;
}

__attribute__((noinline)) static int fma_avx512(void) {
    __asm__ volatile("vzeroall");
    CHAINS(WIDE, "vfmadd231ps", "zmm");
    return 24 * 16 * 2;
}

__attribute__((noinline)) static int dot_bf16(void) {
    __asm__ volatile("vzeroall");
    CHAINS(WIDE, "vdpbf16ps", "zmm");
    return 24 * 32 * 2;
}

static double peak(int (*chains)(void)) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double operations = 0, began = omp_get_wtime();
#pragma omp parallel reduction(+ : operations)
        operations += (double)chains() * ROUNDS;
        double rate = operations / (omp_get_wtime() - began) / 1e9;
        best = rate > best ? rate : best;
    }
    return best;
}
#endif

int main(void) {
    double fp32 = 0, bf16 = 0; /* 0 where there is no measure */
#if defined(__x86_64__)
    if (__builtin_cpu_supports("fma"))
        fp32 = peak(__builtin_cpu_supports("avx512f") ? fma_avx512 : fma_avx2);
    if (__builtin_cpu_supports("avx512bf16")) bf16 = peak(dot_bf16);
#endif
    printf("{\"fp32\": %.0f, \"bf16\": %.0f}\n", fp32, bf16);
    return 0;
}
