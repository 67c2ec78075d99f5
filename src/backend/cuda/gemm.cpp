/* Products, by cuBLASLt. It is column-major, so it computes c's transpose: its A is our b. */
#include "backend/cuda/gpu.h"

#include <array>
#include <cublasLt.h>
#include <map>

constexpr size_t WORKSPACE_BYTES = 32 << 20; /* what NVIDIA advises for Hopper */

static hst_status checked(cublasStatus_t status, const char *doing) {
    if (status == CUBLAS_STATUS_SUCCESS) return HST_OK;
    return hst_fail(status == CUBLAS_STATUS_ALLOC_FAILED ? HST_OUT_OF_MEMORY : HST_DEVICE_ERROR,
                    "cuBLASLt: %s, in %s", cublasLtGetStatusString(status), doing);
}

/* The descriptors of one kind of product, and the algorithm chosen for it. */
struct plan {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtMatmulAlgo_t algorithm;
    bool exists;
};

struct gemm_plans {
    cublasLtHandle_t handle = nullptr;
    char *workspace =
        nullptr; /* followed by the floats 0 and 1, for when beta must be on the device */
    std::array<cudaEvent_t, 2> events = {};
    std::map<std::array<int64_t, 20>, plan> by_problem;

    ~gemm_plans() {
        for (cudaEvent_t event : events)
            if (event) cudaEventDestroy(event);
        cudaFree(workspace);
        if (handle) cublasLtDestroy(handle);
    }
};

namespace {

const float ZERO_AND_ONE[2] = {0, 1};

hst_status start(hst_device *device) {
    auto plans = std::make_shared<gemm_plans>();
    CUDA_TRY(cublasLtCreate(&plans->handle));
    CUDA_TRY(cudaMalloc(&plans->workspace, WORKSPACE_BYTES + sizeof ZERO_AND_ONE));
    HST_TRY(upload_by_launch(device, plans->workspace + WORKSPACE_BYTES, ZERO_AND_ONE,
                             sizeof ZERO_AND_ONE));
    for (cudaEvent_t &event : plans->events) CUDA_TRY(cudaEventCreate(&event));
    gpu_of(device).gemms = plans;
    return HST_OK;
}

cudaDataType cuda_type(hst_dtype dtype) {
    return dtype == HST_BF16 ? CUDA_R_16BF : dtype == HST_FP16 ? CUDA_R_16F : CUDA_R_32F;
}

/* The largest power of two, up to 256, that divides all of these addresses. */
uint32_t alignment(std::initializer_list<const void *> addresses) {
    uintptr_t bits = 256;
    for (const void *address : addresses) bits |= (uintptr_t)address;
    return (uint32_t)(bits & -bits);
}

uint32_t alignment(const matrix &x) {
    return alignment({x.data, element_at(x.data, x.dtype, x.batch_stride)});
}

uint32_t result_alignment(const gemm_args &g) {
    return std::min(alignment(g.c), alignment({g.finish.residual.data}));
}

cublasLtEpilogue_t fused_epilogue(const epilogue &e) {
    if (e.activation == HST_IDENTITY)
        return e.bias.data ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    if (e.preactivation.data)
        return e.bias.data ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
    return e.bias.data ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
}

template <typename T> hst_status set(plan &p, cublasLtMatmulDescAttributes_t attribute, T value) {
    return checked(cublasLtMatmulDescSetAttribute(&p.operation, attribute, &value, sizeof value),
                   "a product's attribute");
}

template <typename T>
hst_status set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute, T value) {
    return checked(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
                   "a layout's attribute");
}

template <typename T>
hst_status set(cublasLtMatmulPreference_t preference,
               cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    return checked(
        cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
        "a preference");
}

cublasOperation_t operation_on(const matrix &x) {
    return x.column_stride == 1 ? CUBLAS_OP_N : CUBLAS_OP_T;
}

hst_status lay_out(cublasLtMatrixLayout_t layout, const matrix &x, int64_t rows, int64_t columns,
                   int64_t batch) {
    const bool by_rows = x.column_stride == 1;
    const int64_t run = by_rows ? columns : rows, runs = by_rows ? rows : columns;
    /* A matrix of one run may give any stride, but cuBLASLt still checks it. */
    const int64_t stride = max64(by_rows ? x.row_stride : x.column_stride, run);
    CUDA_TRY(cublasLtMatrixLayoutInit(layout, cuda_type(x.dtype), run, runs, stride));
    if (batch == 1) return HST_OK;
    HST_TRY(set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, (int32_t)batch));
    return set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, x.batch_stride);
}

hst_status point_epilogue(plan &p, const epilogue &e) {
    if (e.bias.data) HST_TRY(set(p, CUBLASLT_MATMUL_DESC_BIAS_POINTER, e.bias.data));
    if (e.preactivation.data)
        HST_TRY(set(p, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, e.preactivation.data));
    return HST_OK;
}

hst_status describe(plan &p, const gemm_args &g) {
    CUDA_TRY(cublasLtMatmulDescInit(&p.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    HST_TRY(set(p, CUBLASLT_MATMUL_DESC_TRANSA, operation_on(g.b)));
    HST_TRY(set(p, CUBLASLT_MATMUL_DESC_TRANSB, operation_on(g.a)));
    HST_TRY(set(p, CUBLASLT_MATMUL_DESC_EPILOGUE, fused_epilogue(g.finish)));
    if (g.factor) HST_TRY(set(p, CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE));
    if (g.finish.preactivation.data)
        HST_TRY(set(p, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, g.c.row_stride));
    HST_TRY(point_epilogue(p, g.finish));
    HST_TRY(lay_out(&p.a, g.b, g.k, g.n, g.batch));
    HST_TRY(lay_out(&p.b, g.a, g.m, g.k, g.batch));
    return lay_out(&p.c, g.c, g.m, g.n, g.batch);
}

cublasStatus_t multiply(const gpu &card, plan &p, const cublasLtMatmulAlgo_t &algorithm,
                        const gemm_args &g, void *result) {
    const gemm_plans &plans = *card.gemms;
    const float *constants =
        g.factor ? (const float *)(plans.workspace + WORKSPACE_BYTES) : ZERO_AND_ONE;
    const void *residual = g.finish.residual.data;
    const product_scaling &s = g.finish.scaling;
    const float *alpha = s.is_set ? &s.alpha : g.factor ? g.factor : constants + 1;
    const float *beta = s.is_set ? &s.beta : constants + (residual != nullptr);
    return cublasLtMatmul(plans.handle, &p.operation, alpha, g.b.data, &p.a, g.a.data, &p.b, beta,
                          residual ? residual : result, &p.c, result, &p.c, &algorithm,
                          plans.workspace, WORKSPACE_BYTES, card.stream);
}

/* cuBLASLt's first guess is often not its best. Times the others, into a result that is thrown
 * away. */
hst_status pick_fastest(hst_device *device, plan &p, const gemm_args &g,
                        const cublasLtMatmulHeuristicResult_t *candidates, int count) {
    const gpu &card = gpu_of(device);
    const auto [began, ended] = card.gemms->events;
    const bool accumulates = g.finish.residual.data == g.c.data;
    const scratch spare(device, accumulates
                                    ? ((g.batch - 1) * g.c.batch_stride + g.m * g.c.row_stride) *
                                          element_bytes(g.c.dtype)
                                    : 0);
    HST_TRY(spare.status());
    void *result = accumulates ? spare.data() : g.c.data;
    const int repeats = (double)g.m * (double)g.n * (double)g.k > 1e11 ? 2 : 8;
    float best = INFINITY;
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < count; i++) {
            if (multiply(card, p, candidates[i].algo, g, result) != CUBLAS_STATUS_SUCCESS) continue;
            /* As a graph, so that a short product's time is not the time to launch it. */
            void *graph = nullptr;
            HST_TRY(device->kernels->capture_begin(device));
            hst_status status = HST_OK;
            for (int j = 0; j < repeats && status == HST_OK; j++)
                status =
                    checked(multiply(card, p, candidates[i].algo, g, result), "cublasLtMatmul");
            HST_TRY(device->kernels->capture_end(device, &graph));
            const std::shared_ptr<void> owner(
                graph, [&](void *held) { device->kernels->release_graph(device, held); });
            HST_TRY(status);
            HST_TRY(device->kernels->replay(device, graph));
            CUDA_TRY(cudaEventRecord(began, card.stream));
            HST_TRY(device->kernels->replay(device, graph));
            CUDA_TRY(cudaEventRecord(ended, card.stream));
            CUDA_TRY(cudaEventSynchronize(ended));
            float time;
            CUDA_TRY(cudaEventElapsedTime(&time, began, ended));
            if (time < best) best = time, p.algorithm = candidates[i].algo;
        }
    }
    return HST_OK;
}

hst_status make_plan(hst_device *device, plan &p, const gemm_args &g) {
    HST_TRY(describe(p, g));
    cublasLtMatmulPreferenceOpaque_t preference;
    CUDA_TRY(cublasLtMatmulPreferenceInit(&preference));
    HST_TRY(set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES));
    /* A split sum is never carried in 16 bits. */
    HST_TRY(set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                (uint32_t)CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE));
    HST_TRY(set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(g.b)));
    HST_TRY(set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(g.a)));
    HST_TRY(set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result_alignment(g)));
    HST_TRY(set(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result_alignment(g)));

    const gpu &card = gpu_of(device);
    cublasLtMatmulHeuristicResult_t candidates[8];
    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(card.gemms->handle, &p.operation, &p.a, &p.b, &p.c, &p.c,
                                       &preference, COUNT_OF(candidates), candidates, &count);
    if (status != CUBLAS_STATUS_NOT_SUPPORTED)
        HST_TRY(checked(status, "cublasLtMatmulAlgoGetHeuristic"));
    p.exists = status == CUBLAS_STATUS_SUCCESS && count > 0;
    if (!p.exists) return HST_OK;
    p.algorithm = candidates[0].algo;
    /* The search pays only for a step that will be replayed, and its winner varies from run to run.
     */
    const bool searches = device->is_rehearsing && !device->is_deterministic && count > 1;
    return searches ? pick_fastest(device, p, g, candidates, count) : HST_OK;
}

/* Runs the product with its whole epilogue, unless cuBLASLt has no kernel for that. */
hst_status try_product(hst_device *device, const gemm_args &g, bool *ran) {
    const epilogue &e = g.finish;
    const std::array<int64_t, 20> problem = {g.batch,
                                             g.m,
                                             g.n,
                                             g.k,
                                             g.a.dtype,
                                             g.c.dtype,
                                             g.a.row_stride,
                                             g.a.column_stride,
                                             g.a.batch_stride,
                                             g.b.row_stride,
                                             g.b.column_stride,
                                             g.b.batch_stride,
                                             g.c.row_stride,
                                             g.c.batch_stride,
                                             alignment(g.a),
                                             alignment(g.b),
                                             result_alignment(g),
                                             fused_epilogue(e),
                                             e.residual.data != nullptr,
                                             g.factor != nullptr};
    gpu &card = gpu_of(device);
    auto found = card.gemms->by_problem.find(problem);
    if (found == card.gemms->by_problem.end()) {
        plan fresh = {};
        HST_TRY(make_plan(device, fresh, g));
        found = card.gemms->by_problem.emplace(problem, fresh).first;
    }
    plan &p = found->second;
    *ran = p.exists;
    if (!p.exists) return HST_OK;
    HST_TRY(point_epilogue(p, e));
    return checked(multiply(card, p, p.algorithm, g, g.c.data), "cublasLtMatmul");
}

bool may_fuse(const gemm_args &g) {
    const epilogue &e = g.finish;
    if (e.dropout.probability > 0 || alignment({e.bias.data, e.preactivation.data}) < 16)
        return false;
    if (e.scaling.columns || (g.c.dtype != g.a.dtype && g.c.dtype != HST_FP32)) return false;
    if (e.residual.data && e.residual.dtype != g.c.dtype) return false;
    /* cuBLASLt adds the residual before its GELU, which is only as exact as 16 bits need. */
    return e.activation == HST_IDENTITY ||
           (!e.residual.data && g.c.dtype != HST_FP32 && g.c.row_stride % 8 == 0);
}

hst_status in_two_passes(hst_device *device, const gemm_args &g) {
    /* Sums that are still to be scaled may be outside a 16-bit format's range. */
    const bool stays_narrow = g.finish.preactivation.data || g.finish.dropout.probability > 0 ||
                              g.finish.activation != HST_IDENTITY;
    const hst_dtype dtype = stays_narrow ? g.a.dtype : HST_FP32;
    const scratch room(device, g.finish.preactivation.data
                                   ? 0
                                   : ((g.m - 1) * g.c.row_stride + g.n) * element_bytes(dtype));
    HST_TRY(room.status());
    gemm_args first = g, second = g;
    first.finish = {};
    first.c.dtype = dtype;
    first.c.data = g.finish.preactivation.data ? g.finish.preactivation.data : room.data();

    /* With the bias in the first pass, the second need not write the preactivation again. */
    bool ran = false;
    if (g.finish.bias.data && g.c.dtype == dtype) {
        first.finish.bias = g.finish.bias;
        if (may_fuse(first)) HST_TRY(try_product(device, first, &ran));
        (ran ? second : first).finish.bias = {};
    }
    if (!ran) HST_TRY(try_product(device, first, &ran));
    if (!ran)
        return hst_fail(HST_UNSUPPORTED,
                        "cuBLASLt has no kernel for a product of %lld x %lld x %lld",
                        (long long)g.m, (long long)g.n, (long long)g.k);
    if (!second.finish.bias.data) second.finish.preactivation = {};
    return finish_product(device, &second, {first.c.data, first.c.dtype});
}

gemm_args one_of_batch(gemm_args g, int64_t index) {
    g.batch = 1;
    for (matrix *x : {&g.a, &g.b, &g.c})
        x->data = element_at(x->data, x->dtype, index * x->batch_stride);
    if (g.finish.residual.data)
        g.finish.residual.data =
            element_at(g.finish.residual.data, g.finish.residual.dtype, index * g.c.batch_stride);
    return g;
}

/* Into `room`, lying the same way. */
hst_status widen(hst_device *device, matrix &x, int64_t rows, int64_t columns, hst_dtype dtype,
                 void *room) {
    if (x.dtype == dtype) return HST_OK;
    const bool by_rows = x.column_stride == 1;
    cast_args cast = {by_rows ? rows : columns, by_rows ? columns : rows};
    cast.from = {x.data, x.dtype, by_rows ? x.row_stride : x.column_stride, 1};
    cast.to = {room, dtype, cast.columns, 1};
    cast.format = dtype;
    x = {room, dtype, by_rows ? columns : 1, by_rows ? 1 : rows};
    if (cast.from.row_stride == cast.columns) cast.columns *= cast.rows, cast.rows = 1;
    return cuda_cast(device, &cast);
}

/* cuBLASLt takes operands of one dtype, so they are first widened to one that holds both. */
hst_status one_product(hst_device *device, gemm_args g) {
    const hst_dtype dtype =
        g.a.dtype == g.b.dtype || !is_computable(g.b.dtype) ? g.a.dtype : HST_FP32;
    const scratch a(device, g.a.dtype == dtype ? 0 : g.m * g.k * element_bytes(dtype));
    const scratch b(device, g.b.dtype == dtype ? 0 : g.k * g.n * element_bytes(dtype));
    HST_TRY(a.status());
    HST_TRY(b.status());
    HST_TRY(widen(device, g.a, g.m, g.k, dtype, a.data()));
    HST_TRY(widen(device, g.b, g.k, g.n, dtype, b.data()));
    bool ran = false;
    if (may_fuse(g)) HST_TRY(try_product(device, g, &ran));
    return ran ? HST_OK : in_two_passes(device, g);
}

hst_status whole_product(hst_device *device, const gemm_args &g) {
    bool ran = false;
    if (g.a.dtype == g.b.dtype && may_fuse(g)) HST_TRY(try_product(device, g, &ran));
    for (int64_t i = 0; !ran && i < g.batch; i++) HST_TRY(one_product(device, one_of_batch(g, i)));
    return HST_OK;
}

void advance(matrix &x, int64_t rows, int64_t columns) {
    x.data = element_at(x.data, x.dtype, rows * x.row_stride + columns * x.column_stride);
}

/* cuBLASLt's fast kernels take only multiples of 8, and its others are up to eight times slower. So
 * the odd end of a long axis, such as GPT-2's vocabulary, becomes a small product of its own. */
bool split_odd_end(gemm_args &most, gemm_args &end) {
    const auto cut = [](int64_t &kept, int64_t &rest) {
        if (kept <= 4096 || kept % 8 == 0) return false;
        rest = kept % 64;
        kept -= rest;
        return true;
    };
    const epilogue &e = most.finish;
    if (e.bias.data || e.activation != HST_IDENTITY || e.dropout.probability > 0 ||
        e.scaling.is_set || (e.residual.data && e.residual.data != most.c.data) ||
        most.a.dtype == HST_FP32)
        return false;
    bool adds = e.residual.data != nullptr;
    if (cut(most.m, end.m))
        advance(end.a, most.m, 0), advance(end.c, most.m, 0);
    else if (cut(most.n, end.n))
        advance(end.b, 0, most.n), advance(end.c, 0, most.n);
    else if (most.c.dtype == HST_FP32 && cut(most.k, end.k))
        advance(end.a, 0, most.k), advance(end.b, most.k, 0), adds = true;
    else
        return false;
    if (adds) end.finish.residual = {end.c.data, end.c.dtype};
    return true;
}

} // namespace

hst_status cuda_gemm(hst_device *device, const gemm_args *a) {
    if (!gpu_of(device).gemms) HST_TRY(start(device));
    gemm_args most = *a, end = *a;
    const bool is_split = split_odd_end(most, end);
    HST_TRY(whole_product(device, most));
    return is_split ? whole_product(device, end) : HST_OK;
}
