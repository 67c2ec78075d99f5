/* Prints this CPU's limits as JSON: the peak rate of its multiply-add instructions in GFLOP/s, and
 * its memory bandwidth in GB/s, on all of OpenMP's threads. */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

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

typedef enum { READ, COPY, UPDATE } access;

/* One of libc's routines or a plain loop, whichever is the usual way to do that. */
static void pass(access kind, char *to, char *from, size_t bytes) {
    if (kind == READ && memchr(from, 0, bytes)) abort();
    if (kind == COPY) memcpy(to, from, bytes);
    for (size_t i = 0; kind == UPDATE && i < bytes; i++) to[i]++;
}

/* Bytes read plus bytes written, over arrays far larger than any cache. */
static double bandwidth(access kind) {
    const size_t bytes = 1 << 30, share = bytes / omp_get_max_threads();
    char *from = aligned_alloc(1 << 21, 2 * bytes), *to = from + bytes;
    if (!from) return 0;
    madvise(from, 2 * bytes, MADV_HUGEPAGE);
    memset(from, 1, 2 * bytes);
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double began = omp_get_wtime();
#pragma omp parallel
        pass(kind, to + share * omp_get_thread_num(), from + share * omp_get_thread_num(), share);
        double rate = (kind == READ ? 1 : 2) * (double)bytes / (omp_get_wtime() - began) / 1e9;
best = rate > best ? rate : best;
    }
    free(from);
    
    return best;
}

int main(void) {
    double fp32 = 0, bf16 = 0; /* 0 where there is no measure */
#if defined(__x86_64__)
    if (__builtin_cpu_supports("fma"))
        fp32 = peak(__builtin_cpu_supports("avx512f") ? fma_avx512 : fma_avx2);
    if (__builtin_cpu_supports("avx512bf16")) bf16 = peak(dot_bf16);
#endif
    printf("{\"fp32\": %.0f, \"bf16\": %.0f, \"read\": %.0f, \"copy\": %.0f, \"update\": %.0f}\n", fp32, bf16, bandwidth(READ), bandwidth(COPY), bandwidth(UPDATE));
    return 0;
}
