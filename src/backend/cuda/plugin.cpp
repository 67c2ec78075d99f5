/* The CUDA plug-in's entry point and table: the card, its memory, copies and graphs. */
#include "backend/cuda/gpu.h"

#include <cstring>
#include <new>

hst_status checked(cudaError_t error, const char *doing) {
    if (error == cudaSuccess) return HST_OK;
    cudaGetLastError(); /* so that the host application does not meet it again */
    return hst_fail(error == cudaErrorMemoryAllocation ? HST_OUT_OF_MEMORY : HST_DEVICE_ERROR,
                    "CUDA: %s, in %s", cudaGetErrorString(error), doing);
}

namespace {

/* Makes a card current, and gives the thread its own back. */
class current_card {
  public:
    explicit current_card(int ordinal) {
        error = cudaGetDevice(&previous);
        changed = error == cudaSuccess && previous != ordinal;
        if (changed) error = cudaSetDevice(ordinal);
    }
    ~current_card() {
        if (changed) cudaSetDevice(previous);
    }
    cudaError_t error;

  private:
    int previous = 0;
    bool changed;
};

/* Every entry of the table goes through this: the right card, and no exception out into C. */
template <auto function, typename... Arguments>
hst_status entry(hst_device *device, Arguments... arguments) {
    const current_card card(gpu_of(device).ordinal);
    CUDA_TRY(card.error);
    try {
        return function(device, arguments...);
    } catch (const std::bad_alloc &) {
        return hst_fail(HST_OUT_OF_MEMORY, "out of memory on the host");
    } catch (const std::exception &error) {
        return hst_fail(HST_DEVICE_ERROR, "CUDA: %s", error.what());
    }
}

void *allocate(void *user, size_t bytes) {
    const current_card card(static_cast<gpu *>(user)->ordinal);
    void *memory = nullptr;
    return checked(cudaMalloc(&memory, bytes), "cudaMalloc") == HST_OK ? memory : nullptr;
}

void release(void *user, void *memory) {
    const current_card card(static_cast<gpu *>(user)->ordinal);
    checked(cudaFree(memory), "cudaFree");
}

hst_status query(hst_device *device, hst_device_info *info) {
    size_t total;
    info->description = gpu_of(device).properties.name;
    info->fastest_dtype = HST_BF16;
    return checked(cudaMemGetInfo(&info->free_bytes, &total), "cudaMemGetInfo");
}

hst_status upload(hst_device *device, void *to, const void *from_host, size_t bytes) {
    const gpu &card = gpu_of(device);
    /* A graph must carry the bytes themselves, and not the address of the host's. */
    if (card.is_capturing || bytes <= STAGING_BYTES)
        return upload_by_launch(device, to, from_host, bytes);
    CUDA_TRY(cudaMemcpyAsync(to, from_host, bytes, cudaMemcpyHostToDevice, card.stream));
    /* Ordinary memory has been copied aside by now; pinned memory is still being read. */
    cudaPointerAttributes source;
    CUDA_TRY(cudaPointerGetAttributes(&source, from_host));
    if (source.type != cudaMemoryTypeUnregistered) CUDA_TRY(cudaStreamSynchronize(card.stream));
    return HST_OK;
}

hst_status download(hst_device *device, void *to_host, const void *from, size_t bytes) {
    const gpu &card = gpu_of(device);
    if (card.is_capturing)
        return hst_fail(HST_INVALID,
                        "a loss function cannot read values while its step is captured");
    void *landing = bytes <= STAGING_BYTES ? card.shared->staging : to_host;
    CUDA_TRY(cudaMemcpyAsync(landing, from, bytes, cudaMemcpyDeviceToHost, card.stream));
    CUDA_TRY(cudaStreamSynchronize(card.stream));
    if (landing != to_host) memcpy(to_host, landing, bytes);

    const bad_index fault = card.shared->fault;
    card.shared->fault.found = 0;
    return fault.found ? index_error(fault.value, fault.limit) : HST_OK;
}

hst_status capture_begin(hst_device *device) {
    gpu &card = gpu_of(device);
    /* Relaxed, so that the pool can still grow. */
    CUDA_TRY(cudaStreamBeginCapture(card.stream, cudaStreamCaptureModeRelaxed));
    card.is_capturing = true;
    return HST_OK;
}

hst_status capture_end(hst_device *device, void **graph) {
    gpu &card = gpu_of(device);
    card.is_capturing = false;
    cudaGraph_t captured;
    CUDA_TRY(cudaStreamEndCapture(card.stream, &captured));
    cudaGraphExec_t ready = nullptr;
    const hst_status status =
        checked(cudaGraphInstantiate(&ready, captured), "cudaGraphInstantiate");
    *graph = ready;
    CUDA_TRY(cudaGraphDestroy(captured));
    return status;
}

hst_status replay(hst_device *device, void *graph) {
    return checked(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), gpu_of(device).stream),
                   "cudaGraphLaunch");
}

hst_status release_graph(hst_device *, void *graph) {
    return checked(cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)),
                   "cudaGraphExecDestroy");
}

void close_card(hst_device *device) {
    const gpu *card = &gpu_of(device);
    const current_card current(card->ordinal);
    const cudaStream_t own_stream = card->owns_stream ? card->stream : nullptr;
    if (card->shared) checked(cudaFreeHost(card->shared), "cudaFreeHost");
    delete card;
    if (own_stream) checked(cudaStreamDestroy(own_stream), "cudaStreamDestroy");
}

hst_status start(hst_device *device) {
    gpu &card = gpu_of(device);
    CUDA_TRY(cudaGetDeviceProperties(&card.properties, card.ordinal));
    if (card.properties.major < 8)
        return hst_fail(HST_UNSUPPORTED, "%s has compute capability %d.%d, and halfstep needs 8.0",
                        card.properties.name, card.properties.major, card.properties.minor);
    /* A blocking stream, so that buffers filled on the default one are ready for it. */
    if (card.owns_stream) CUDA_TRY(cudaStreamCreate(&card.stream));
    CUDA_TRY(cudaHostAlloc(&card.shared, sizeof *card.shared, cudaHostAllocMapped));
    card.shared->fault.found = 0;
    return HST_OK;
}

backend make_table() {
    backend table = {};
    table.name = "cuda";
    table.is_remote = true;
    table.logit_bytes = 1 << 30;
    table.query = entry<query>;
    table.close = close_card;
    table.upload = entry<upload>;
    table.download = entry<download>;
    table.capture_begin = entry<capture_begin>;
    table.capture_end = entry<capture_end>;
    table.replay = entry<replay>;
    table.release_graph = entry<release_graph>;
    table.takes_layer_norm = cuda_takes_layer_norm;
    table.takes_attention = cuda_takes_attention;
#define ENTER_KERNEL(name, arguments) table.name = entry<cuda_##name>;
    KERNELS(ENTER_KERNEL)
    return table;
}

} // namespace

extern "C" HST_API hst_status hst_cuda_open(hst_device *device, int ordinal, void *stream) {
    static const backend table = make_table();
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess)
        return hst_fail(HST_UNSUPPORTED, "no CUDA device can be used: %s",
                        cudaGetErrorString(error));
    if (ordinal >= count)
        return hst_fail(HST_UNSUPPORTED, "there is no cuda:%d: this machine has %d", ordinal,
                        count);

    gpu *card = new (std::nothrow) gpu{ordinal, {}, static_cast<cudaStream_t>(stream), !stream};
    if (!card) return hst_fail(HST_OUT_OF_MEMORY, "out of memory on the host");
    device->state = card;
    device->kernels = &table;
    device->memory.allocator = {allocate, release, card};
    const hst_status status = entry<start>(device);
    if (status != HST_OK) close_card(device);
    return status;
}
