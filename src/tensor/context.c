/* Contexts, with their pending error, their handles and their scopes. */
#include "tensor/tensor.h"

#include <stdarg.h>
#include <stdio.h>

tensor *hst_poison(hst_context *context, hst_status status, const char *format, ...) {
    if (!context->error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(context->message, sizeof context->message, format, arguments);
        va_end(arguments);
        context->error = hst_fail(status, "%s", context->message);
    }
    return &context->poison.value;
}

void hst_keep_error(hst_context *context, hst_status status) {
    if (status != HST_OK) hst_poison(context, status, "%s", hst_error_message());
}

hst_status hst_take_error(hst_context *context) {
    hst_status status = context->error;
    context->error = HST_OK;
    return status == HST_OK ? HST_OK : hst_fail(status, "%s", context->message);
}

enum { ADDRESS_BITS = 48 };

hst_tensor *hst_handle(const tensor *in_slot) {
    if (!in_slot) return NULL;
    uintptr_t generation = ((const slot *)in_slot)->generation;
    return (hst_tensor *)((uintptr_t)in_slot | generation << ADDRESS_BITS); // NOLINT(*-int-to-ptr)
}

static slot *slot_of(hst_tensor *handle) {
    return (slot *)((uintptr_t)handle & ((1UL << ADDRESS_BITS) - 1)); // NOLINT(*-int-to-ptr)
}

static bool is_live(hst_tensor *handle) {
    slot *s = slot_of(handle);
    return s && s->value.storage && hst_handle(&s->value) == handle;
}

static outside_handle sighting_of(hst_tensor *handle) {
    const storage *s = slot_of(handle)->value.storage;
    return (outside_handle){handle, s->data, s->working ? s->working->data : NULL};
}

bool hst_is_unmoved(outside_handle seen) {
    if (!is_live(seen.handle)) return false;
    const outside_handle now = sighting_of(seen.handle);
    return now.data == seen.data && now.working_data == seen.working_data;
}

static void watch(hst_context *context, hst_tensor *handle) {
    outside_handles *list = context->watching;
    if (hst_heap_grow(&context->device->host, &list->handles, list->count, sizeof(outside_handle)))
        list->handles[list->count++] = sighting_of(handle);
    else
        hst_keep_error(context, HST_OUT_OF_MEMORY);
}

tensor *hst_open(hst_tensor *handle, const char *user) {
    if (!handle) {
        hst_fail(HST_INVALID, "%s: the tensor is NULL", user);
        return NULL;
    }
    slot *s = slot_of(handle);
    hst_context *context = s->value.context;
    if (is_live(handle)) {
        if (context->watching && s->depth <= context->watching->depth) watch(context, handle);
        return &s->value;
    }
    return hst_poison(context, HST_INVALID, "%s: the tensor %s", user,
                      s == &context->poison ? "is the result of an op that failed"
                                            : "has been released, perhaps with its scope");
}

tensor *hst_adopt(const tensor *value) {
    hst_context *context = value->context;
    if (context->error) return &context->poison.value;
    slot *s = context->first_spare;
    if (s)
        context->first_spare = s->newer;
    else
        s = hst_heap_allocate(&context->device->host, sizeof *s);
    if (!s) return hst_poison(context, HST_OUT_OF_MEMORY, "%s", hst_error_message());
    hst_assign(&s->value, value);
    s->depth = context->depth;
    s->older = context->newest;
    s->newer = NULL;
    if (s->older) s->older->newer = s;
    context->newest = s;
    return &s->value;
}

static void release_slot(hst_context *context, slot *s) {
    hst_assign(&s->value, NULL);
    s->generation++;
    if (s->older) s->older->newer = s->newer;
    *(s->newer ? &s->newer->older : &context->newest) = s->older;
    s->newer = NULL;
    *(context->first_spare ? &context->last_spare->newer : &context->first_spare) = s;
    context->last_spare = s;
}

void hst_release(hst_tensor *x) {
    if (is_live(x)) release_slot(slot_of(x)->value.context, slot_of(x));
}

scope hst_enter(hst_context *context) {
    return (scope){context->modes, context->depth++, context->open_scopes};
}

tensor *hst_leave(hst_context *context, scope entered, tensor *keep) {
    for (slot *s = context->newest, *older; s && s->depth > entered.depth; s = older) {
        older = s->older;
        if (&s->value == keep)
            s->depth = entered.depth;
        else
            release_slot(context, s);
    }
    context->modes = entered.modes;
    context->depth = entered.depth;
    context->open_scopes = entered.open_scopes;
    return keep;
}

void hst_scope_begin(hst_context *context) {
    if (context->open_scopes < HST_MAX_SCOPE_DEPTH)
        context->scopes[context->open_scopes] = hst_enter(context);
    else
        hst_poison(context, HST_INVALID, "scopes are nested over %d deep", HST_MAX_SCOPE_DEPTH);
    context->open_scopes++;
}

hst_tensor *hst_scope_end(hst_context *context, hst_tensor *keep) {
    tensor *kept = keep ? hst_open(keep, "scope_end") : NULL;
    if (context->open_scopes == 0)
        return hst_handle(hst_poison(context, HST_INVALID, "scope_end: no scope is open"));
    if (--context->open_scopes < HST_MAX_SCOPE_DEPTH)
        hst_leave(context, context->scopes[context->open_scopes], kept);
    return hst_handle(kept);
}

void hst_autocast(hst_context *context, hst_dtype dtype) {
    if (is_computable(dtype))
        context->modes.policy = dtype == HST_FP32 ? NULL : &context->policies[dtype];
    else
        hst_poison(context, HST_INVALID, "autocast: %s is not fp32, bf16 or fp16",
                   hst_dtype_name(dtype));
}

void hst_autocast_with(hst_context *context, const hst_policy *policy) {
    if (policy) hst_keep_error(context, hst_policy_check(policy));
    context->modes.policy = context->error ? NULL : policy;
}

void hst_set_layer(hst_context *context, const char *name) {
    snprintf(context->modes.place.layer, HST_LAYER_NAME_BYTES, "%s", name ? name : "");
}

void hst_set_recording(hst_context *context, bool on) { context->modes.recording = on; }
void hst_set_training(hst_context *context, bool on) { context->modes.training = on; }
void hst_set_fusion(hst_context *context, bool on) { context->modes.fusion = on; }

hst_context *hst_context_new(hst_device *device, uint64_t seed) {
    hst_context *context = device ? hst_heap_allocate(&device->host, sizeof *context) : NULL;
    if (!context) return NULL;
    context->device = device;

    context->modes =
        (modes){.recording = true, .training = true, .fusion = true, .loss_scale = &context->one};
    for (hst_dtype dtype = 0; is_computable(dtype); dtype++)
        context->policies[dtype] = hst_policy_for(dtype);
    context->poison.value.context = context;
    context->random.seed = seed;

    hst_tensor *one = hst_scalar(context, 1);
    hst_assign(&context->one, hst_open(one, "context"));
    hst_release(one);
    if (hst_take_error(context) == HST_OK) return context;
    hst_context_free(context);
    return NULL;
}

void hst_context_free(hst_context *context) {
    if (!context) return;
    heap *host = &context->device->host;
    while (context->newest) release_slot(context, context->newest);
    hst_assign(&context->one, NULL);
    for (slot *s = context->first_spare, *next; s; s = next) {
        next = s->newer;
        hst_heap_release(host, s);
    }

    hst_heap_release(host, context);
}
