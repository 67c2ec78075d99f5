/* Fused attention, by cuDNN. */
#include "backend/cuda/gpu.h"

#include <cudnn_frontend.h>
#include <map>

namespace fe = cudnn_frontend;

/* Batch, length, heads, depth, row stride, dtype, dropout, and whether it is the backward pass. */
using attention_problem =
    std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t, hst_dtype, float, bool>;

struct attention_plans {
    cudnnHandle_t handle = nullptr;
    std::map<attention_problem, std::shared_ptr<fe::graph::Graph>> by_problem;

    ~attention_plans() {
        by_problem.clear();
        if (handle) cudnnDestroy(handle);
    }
};

static hst_status checked(cudnnStatus_t status, const char *doing) {
    if (status == CUDNN_STATUS_SUCCESS) return HST_OK;
    return hst_fail(HST_DEVICE_ERROR, "cuDNN: %s, in %s", cudnnGetErrorString(status), doing);
}

static hst_status checked(fe::error_t error, const char *doing) {
    if (error.is_good()) return HST_OK;
    return hst_fail(HST_DEVICE_ERROR, "cuDNN: %s, in %s", error.get_message().c_str(), doing);
}

bool cuda_takes_attention(hst_device *device, const attention_args *a) {
    /* cuDNN has no such backward pass for these cards. */
    if (device->is_deterministic && a->dropout.probability > 0 &&
        gpu_of(device).properties.major == 10)
        return false;
    return a->dtype != HST_FP32 && a->depth % 8 == 0 && a->depth <= 128 && a->length > 1 &&
           a->batch < 65536 && (uintptr_t)a->q % 16 == 0;
}

namespace {

enum : int64_t {
    Q = 1,
    K,
    V,
    OUT,
    LOG_SUMS,
    SEED,
    OFFSET,
    OUT_GRADIENT,
    Q_GRADIENT,
    K_GRADIENT,
    V_GRADIENT
};

using tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

class builder {
  public:
    builder(const attention_args &arguments, fe::graph::Graph &into) : a(arguments), graph(into) {
        graph
            .set_io_data_type(a.dtype == HST_BF16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
            .set_intermediate_data_type(fe::DataType_t::FLOAT)
            .set_compute_data_type(fe::DataType_t::FLOAT);
    }

    void forward() {
        auto [out, log_sums] =
            graph.sdpa(input(Q), input(K), input(V),
                       settings<fe::graph::SDPA_attributes>().set_generate_stats(true));
        shape(*out, OUT).set_output(true);
        shape(*log_sums, LOG_SUMS).set_output(true);
    }

    void backward(bool is_deterministic) {
        auto gradients = graph.sdpa_backward(
            input(Q), input(K), input(V), input(OUT), input(OUT_GRADIENT), input(LOG_SUMS),
            settings<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(
                is_deterministic));
        for (int i = 0; i < 3; i++) shape(*gradients[i], Q_GRADIENT + i).set_output(true);
    }

  private:
    const attention_args &a;
    fe::graph::Graph &graph;

    fe::graph::Tensor_attributes &shape(fe::graph::Tensor_attributes &x, int64_t id) const {
        x.set_uid(id);
        if (id == SEED || id == OFFSET)
            return x.set_dim({1, 1, 1, 1})
                .set_stride({1, 1, 1, 1})
                .set_data_type(fe::DataType_t::INT64);
        if (id == LOG_SUMS)
            return x.set_dim({a.batch, a.heads, a.length, 1})
                .set_stride({a.heads * a.length, a.length, 1, 1})
                .set_data_type(fe::DataType_t::FLOAT);
        const int64_t row = id == OUT || id == OUT_GRADIENT ? a.heads * a.depth : a.row_stride;
        return x.set_dim({a.batch, a.heads, a.length, a.depth})
            .set_stride({a.length * row, a.depth, row, 1});
    }

    tensor input(int64_t id) {
        fe::graph::Tensor_attributes x;
        return graph.tensor(shape(x.set_name("input " + std::to_string(id)), id));
    }

    template <typename Attributes> Attributes settings() {
        Attributes s;
        s.set_name("attention").set_causal_mask(true).set_attn_scale(1 / sqrtf((float)a.depth));
        if (a.dropout.probability > 0)
            s.set_dropout(a.dropout.probability, input(SEED), input(OFFSET));
        return s;
    }
};

hst_status find_graph(hst_device *device, const attention_args &a, bool is_backward,
                      fe::graph::Graph **found) {
    gpu &card = gpu_of(device);
    if (!card.attentions) {
        auto plans = std::make_shared<attention_plans>();
        CUDA_TRY(cudnnCreate(&plans->handle));
        CUDA_TRY(cudnnSetStream(plans->handle, card.stream));
        card.attentions = plans;
    }
    auto &cached = card.attentions->by_problem[{a.batch, a.length, a.heads, a.depth, a.row_stride,
                                                a.dtype, a.dropout.probability, is_backward}];
    if (!cached) {
        auto graph = std::make_shared<fe::graph::Graph>();
        builder b(a, *graph);
        if (is_backward)
            b.backward(device->is_deterministic);
        else
            b.forward();
        HST_TRY(checked(
            graph->build(card.attentions->handle, {fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}),
            "planning attention"));
        cached = graph;
    }
    *found = cached.get();
    return HST_OK;
}

hst_status execute(hst_device *device, const attention_args &a,
                   std::unordered_map<int64_t, void *> addresses) {
    enum { SEED_BYTES = 256 }; /* which keeps the workspace aligned */
    fe::graph::Graph *graph;
    HST_TRY(find_graph(device, a, !addresses.empty(), &graph));
    int64_t workspace_bytes = 0;
    CUDA_TRY(graph->get_workspace_size(workspace_bytes));
    const scratch room(device, SEED_BYTES + workspace_bytes);
    HST_TRY(room.status());

    addresses.insert({{Q, a.q}, {K, a.k}, {V, a.v}, {OUT, a.out}, {LOG_SUMS, a.log_sums}});
    if (a.dropout.probability > 0) {
        HST_TRY(write_seed(device, a.dropout.stream, room.data<uint64_t>()));
        addresses.insert({{SEED, room.data()}, {OFFSET, room.data<uint64_t>() + 2}});
    }
    return checked(graph->execute(gpu_of(device).attentions->handle, addresses,
                                  room.data<char>() + SEED_BYTES),
                   "attention");
}

} // namespace

hst_status cuda_attention(hst_device *device, const attention_args *a) {
    return execute(device, *a, {});
}

hst_status cuda_attention_backward(hst_device *device, const attention_backward_args *a) {
    return execute(device, a->forward,
                   {{OUT_GRADIENT, a->out_gradient},
                    {Q_GRADIENT, a->q_gradient},
                    {K_GRADIENT, a->k_gradient},
                    {V_GRADIENT, a->v_gradient}});
}
