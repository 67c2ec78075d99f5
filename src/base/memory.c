#include "base/memory.h"

#include "base/base.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Lets the sanitizer see an access to a pooled block's slack, or to an idle one. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#endif

enum { HUGE_PAGE = 2 << 20, SMALLEST_BLOCK = 256 };

static void *system_allocate(void *user, size_t bytes) {
    (void)user;
    void *memory;
    if (posix_memalign(&memory, bytes >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, bytes) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    /* Walking down a matrix's column touches one small page per row. */
    if (bytes >= HUGE_PAGE) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memory;
}

static void system_release(void *user, void *memory) {
    (void)user;
    free(memory);
}

hst_allocator hst_system_allocator(void) {
    return (hst_allocator){system_allocate, system_release, NULL};
}

/* The number after `label` at the start of a line, times `unit`; SIZE_MAX if there is none. */
static size_t read_amount(const char *path, const char *label, size_t unit) {
    FILE *file = fopen(path, "r");
    if (!file) return SIZE_MAX;
    size_t amount = SIZE_MAX;
    for (char line[256], *end; amount == SIZE_MAX && fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) != 0) continue;
        size_t number = strtoull(line + strlen(label), &end, 10);
        if (end != line + strlen(label)) amount = number * unit;
    }
    fclose(file);
    return amount;
}

size_t hst_system_free_bytes(void) {
    const size_t limits[] = {
        read_amount("/proc/meminfo", "MemAvailable:", 1024),
        read_amount("/sys/fs/cgroup/memory.max", "", 1), /* a container's share */
        read_amount("/proc/self/limits", "Max address space", 1),
    };
    size_t bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    for (int i = 0; i < COUNT_OF(limits); i++) bytes = limits[i] < bytes ? limits[i] : bytes;
    return bytes;
}

static void *allocate(heap *source, size_t bytes) {
    source->allocations++;
    return source->allocator.allocate(source->allocator.user, bytes);
}

static void *out_of_memory(const heap *source, size_t bytes) {
    hst_fail(HST_OUT_OF_MEMORY, "out of memory: cannot get %zu more bytes, with %zu in use", bytes,
             source->used_bytes);
    return NULL;
}

void *hst_heap_allocate(heap *host, size_t bytes) {
    void *memory = allocate(host, bytes);
    return memory ? memset(memory, 0, bytes) : out_of_memory(host, bytes);
}

void hst_heap_release(heap *host, void *memory) {
    if (memory) host->allocator.release(host->allocator.user, memory);
}

bool hst_heap_grow(heap *host, void *pointer, int64_t count, size_t element_size) {
    bool is_full = (count & (count - 1)) == 0;
    if (!is_full) return true;
    void *old, *grown = hst_heap_allocate(host, max64(2 * count, 1) * element_size);
    if (!grown) return false;
    memcpy(&old, pointer, sizeof old);
    if (count) memcpy(grown, old, count * element_size);
    memcpy(pointer, &grown, sizeof grown);
    hst_heap_release(host, old);
    return true;
}

/* Rounds `bytes` up to its class's size, and returns the class. */
static int size_class(size_t *bytes) {
    size_t last = (*bytes > SMALLEST_BLOCK ? *bytes : SMALLEST_BLOCK) - 1;
    int shift = 60 - __builtin_clzll(last);
    *bytes = ((last >> shift) + 1) << shift;
    return 8 * shift + (int)(last >> shift & 7);
}

static block *new_block(pool *from, size_t bytes) {
    block *fresh = hst_heap_allocate(from->host, sizeof *fresh);
    if (!fresh) return NULL;
    heap *source = from->source;
    void *data = allocate(source, bytes);
    if (!data) {
        /* A reserved pool's idle blocks are still in use by the graph that it serves. */
        for (pool *p = source->pools ? source->pools : from; p; p = p->next)
            if (!p->is_reserved) hst_pool_trim(p);
        data = allocate(source, bytes);
    }
    if (!data) {
        hst_heap_release(from->host, fresh);
        return out_of_memory(source, bytes);
    }
    source->held_bytes += bytes;
    if (source->held_bytes > source->peak_bytes) source->peak_bytes = source->held_bytes;
    *fresh = (block){.data = data, .bytes = bytes, .owner = from};
    return fresh;
}

block *hst_pool_take(pool *from, size_t bytes) {
    if (bytes > PTRDIFF_MAX) return out_of_memory(from->source, bytes);
    const size_t asked = bytes;
    block **idle = &from->idle[size_class(&bytes)], *taken = *idle;
    if (taken)
        *idle = taken->next;
    else
        taken = new_block(from, bytes);
    if (!taken) return NULL;
    from->source->used_bytes += bytes;
    ASAN_POISON_MEMORY_REGION(taken->data, bytes);
    ASAN_UNPOISON_MEMORY_REGION(taken->data, asked);
    return taken;
}

void hst_pool_give(block *taken) {
    if (!taken) return;
    block **idle = &taken->owner->idle[size_class(&taken->bytes)];
    taken->owner->source->used_bytes -= taken->bytes;
    ASAN_POISON_MEMORY_REGION(taken->data, taken->bytes);
    taken->next = *idle;
    *idle = taken;
}

void hst_pool_trim(pool *trimmed) {
    for (int i = 0; i < SIZE_CLASSES; i++) {
        while (trimmed->idle[i]) {
            block *idle = trimmed->idle[i];
            trimmed->idle[i] = idle->next;
            trimmed->source->held_bytes -= idle->bytes;
            ASAN_UNPOISON_MEMORY_REGION(idle->data, idle->bytes);
            hst_heap_release(trimmed->source, idle->data);
            hst_heap_release(trimmed->host, idle);
        }
    }
}
