/* What the CUDA kernels share: launching, specialising, and sums across threads. */
#ifndef HST_CUDA_KERNELS_CUH
#define HST_CUDA_KERNELS_CUH

#include "backend/cuda/gpu.h"
#include "backend/cuda/lanes.cuh"

#include "backend/shared/access.h"

#include <type_traits>

constexpr int WARP = 32, BLOCK = 256, MOST_THREADS = 1024;

/* Every kernel starts with this. From Hopper on, a launch may begin before the one ahead of it has
 * ended, which hides the gap between them; this is where it waits for that one's results. */
LANE_FN void await_inputs() {
#if __CUDA_ARCH__ >= 900
    cudaGridDependencySynchronize();
#endif
}

/* Not in a build for older cards alone, which a newer one runs through its PTX. */
constexpr bool kernels_can_wait() {
    for (int architecture : {__CUDA_ARCH_LIST__})
        if (architecture == 900) return true;
    return false;
}

struct geometry {
    dim3 blocks, threads;
    size_t shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
hst_status launch(hst_device *device, void (*kernel)(Parameters...), geometry g,
                  Arguments... arguments) {
    const gpu &card = gpu_of(device);
    const bool can_overlap = card.properties.major >= 9 && kernels_can_wait();
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {g.blocks,    g.threads, g.shared_bytes,
                                       card.stream, &early,    can_overlap};
    return checked(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel's launch");
}

/* For a kernel that steps through `items` with FOR_ITEMS. */
inline geometry spread(int64_t items) {
    return {(unsigned)min64(ceil_div(items, BLOCK), 1 << 30), BLOCK};
}

#define FOR_ITEMS(i, items)                                                                        \
    for (int64_t i = blockIdx.x * (int64_t)BLOCK + threadIdx.x; i < (items);                       \
         i += gridDim.x * (int64_t)BLOCK)

/* Whether every lane of a buffer is aligned, in rows this far apart. An absent buffer's are. */
SCALAR_FN bool is_aligned(buffer b, int64_t stride = 0) {
    return (uintptr_t)b.data % (LANES * element_bytes(b.dtype)) == 0 && stride % LANES == 0;
}

/* What to pass as the count of elements left. */
LANE_FN int64_t lane_count(bool aligned, int64_t left) {
    return aligned && left >= LANES ? WHOLE : left;
}

/* A test of a dtype between two loads makes the second wait for the first. So the kernels that run
 * at memory speed take their dtypes as constants, with one more version, ANY_DTYPE, for the rest:
 * unusual mixes and lanes that are not whole. */
constexpr hst_dtype ANY_DTYPE = HST_DTYPE_COUNT;

template <hst_dtype dtype> LANE_FN buffer as(buffer b) {
    return {b.data, dtype == ANY_DTYPE ? b.dtype : dtype};
}

template <hst_dtype dtype> LANE_FN int64_t lane_count(int64_t left) {
    return dtype == ANY_DTYPE ? min64(left, LANES) : WHOLE;
}

template <hst_dtype dtype> using dtype_constant = std::integral_constant<hst_dtype, dtype>;

/* Calls f(narrow, wide) with constants, if the lanes are whole and `wide` is `narrow` or fp32. */
template <typename F>
hst_status with_dtypes(bool are_whole, hst_dtype narrow, hst_dtype wide, F f) {
    if (!are_whole || (wide != narrow && wide != HST_FP32))
        return f(dtype_constant<ANY_DTYPE>(), dtype_constant<ANY_DTYPE>());
    const dtype_constant<HST_FP32> fp32;
    const dtype_constant<HST_BF16> bf16;
    const dtype_constant<HST_FP16> fp16;
    if (narrow == HST_BF16) return wide == narrow ? f(bf16, bf16) : f(bf16, fp32);
    if (narrow == HST_FP16) return wide == narrow ? f(fp16, fp16) : f(fp16, fp32);
    return f(fp32, fp32);
}

struct plus {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};

template <typename T, typename F = plus> LANE_FN T across_warp(T x, F combine = F()) {
    UNROLL
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        x = combine(x, __shfl_xor_sync(~0U, x, distance));
    return x;
}

/* Combines each of `count` values over a one-dimensional block, and gives every thread the results.
 * `room` must not be the last call's: the one barrier here does not guard its reuse. */
template <int count, typename T, typename F = plus>
LANE_FN void across_block(T (&x)[count], T (*room)[WARP], F combine = F()) {
    UNROLL
    for (int i = 0; i < count; i++) {
        x[i] = across_warp(x[i], combine);
        if (threadIdx.x % WARP == 0) room[i][threadIdx.x / WARP] = x[i];
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i < count; i++) x[i] = room[i][0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++) {
        UNROLL
        for (int i = 0; i < count; i++) x[i] = combine(x[i], room[i][warp]);
    }
}

/* Sums down the columns of `parts` [count, 1 or 2, stride], into one sink or two. */
hst_status sum_parts(hst_device *device, const float *parts, int64_t count, int64_t stride,
                     int64_t width, std::initializer_list<gradient_sink> sinks);

/* Whether an index is in range. If not, leaves word for the host. */
LANE_FN bool check_index(bad_index *fault, int32_t value, int64_t limit) {
    if (value >= 0 && value < limit) return true;
    *fault = {1, value, limit};
    return false;
}

#endif
