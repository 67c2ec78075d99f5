/* Loops that the benchmarks time as C sees them: a function on arrays, and plain passes over
 * memory. */
#include <halfstep/halfstep.h>
#include <omp.h>
#include <string.h>

#define REPEAT(function, ...)                                                                      \
    if (strcmp(name, #function) == 0) {                                                            \
        for (int64_t i = 0; i < repeats; i++) HST_TRY(hst_##function(__VA_ARGS__));                \
        return HST_OK;                                                                             \
    }

HST_API hst_status repeat_call(const char *name, int64_t repeats, hst_array out, hst_array x,
                               hst_array y, const void *options, const hst_packed *packed) {
    double number;
    bool flag;
    REPEAT(cast, out, x, options)
    REPEAT(round, x, out.dtype, options)
    REPEAT(quantize, out, y, x, options)
    REPEAT(dequantize, out, y, x)
    REPEAT(dot, x, y, &number)
    REPEAT(norm, x, &number)
    REPEAT(total, x, &number)
    REPEAT(largest_magnitude, x, &number)
    REPEAT(all_finite, x, &flag)
    REPEAT(axpy, out, 0x1p-10F, x)
    REPEAT(array_add, out, x, y)
    REPEAT(array_mul, out, x, y)
    REPEAT(array_scale, out, 0.5F, x)
    REPEAT(gemm, out, x, y, options)
    REPEAT(gemm_packed, out, x, packed, options)
    return hst_fail(HST_INVALID, "no function \"%s\"", name);
}

/* The usual way to "read", "copy" or "update" so many bytes, on all threads. `from` has no zeros.
 */
HST_API bool pass_over_memory(const char *kind, char *to, const char *from, int64_t bytes) {
    const int threads = omp_get_max_threads();
    const int64_t share = bytes / threads;
    bool found = false;
#pragma omp parallel for reduction(| : found)
    for (int64_t first = 0; first < share * threads; first += share) {
        char *own = to + first;
        const int64_t updated = kind[0] == 'u' ? share : 0;
        if (kind[0] == 'r') found |= memchr(from + first, 0, share) != NULL;
        if (kind[0] == 'c') memcpy(own, from + first, share);
        for (int64_t i = 0; i < updated; i++) own[i]++;
    }
    return found;
}
