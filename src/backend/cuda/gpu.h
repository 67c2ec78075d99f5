/* The CUDA plug-in's state, and the kernels that its files contribute to the table. */
#ifndef HST_CUDA_GPU_H
#define HST_CUDA_GPU_H

#include "backend/backend.h"

#include <cuda_runtime.h>
#include <memory>

/* An index that a kernel found out of range. The host reads it in place, after a wait. */
struct bad_index {
    int found;
    int32_t value;
    int64_t limit;
};

enum { STAGING_BYTES = 4096 };

/* Host memory that the GPU can reach. */
struct pinned {
    bad_index fault;
    char staging[STAGING_BYTES];
};

struct gemm_plans;
struct attention_plans;

struct gpu {
    int ordinal;
    cudaDeviceProp properties;
    cudaStream_t stream;
    bool owns_stream, is_capturing;
    pinned *shared;
    /* Each is made on first use. */
    std::shared_ptr<gemm_plans> gemms;
    std::shared_ptr<attention_plans> attentions;
};

inline gpu &gpu_of(hst_device *device) { return *static_cast<gpu *>(device->state); }

hst_status checked(cudaError_t error, const char *doing);
#define CUDA_TRY(call) HST_TRY(checked(call, #call))

/* A buffer from the pool, for as long as this lives. The stream's order makes early reuse safe. */
class scratch {
  public:
    scratch(hst_device *device, size_t bytes) : taken(device_take(device, bytes)) {}
    scratch(const scratch &) = delete;
    ~scratch() { hst_pool_give(taken); }
    hst_status status() const { return taken ? HST_OK : HST_OUT_OF_MEMORY; }
    template <typename T = void> T *data() const { return static_cast<T *>(taken->data); }

  private:
    block *taken;
};

hst_status upload_by_launch(hst_device *device, void *to, const void *from_host, size_t bytes);

/* Writes the seed and the offset that cuDNN's dropout reads, to to[0] and to[2]. */
hst_status write_seed(hst_device *device, random_stream stream, uint64_t *to);

/* c = finish(sums), for what cuBLASLt cannot fuse. The sums have c's row stride. */
hst_status finish_product(hst_device *device, const gemm_args *a, buffer sums);

bool cuda_takes_layer_norm(int64_t width);
bool cuda_takes_attention(hst_device *device, const attention_args *a);

#define DECLARE_KERNEL(name, arguments)                                                            \
    hst_status cuda_##name(hst_device *device, const arguments *a);
KERNELS(DECLARE_KERNEL)

#endif
