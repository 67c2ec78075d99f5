/* Counted allocation, and pools that keep released buffers so that a warm step allocates nothing.
 */
#ifndef HST_BASE_MEMORY_H
#define HST_BASE_MEMORY_H

#include <halfstep/device.h>

HST_BEGIN_DECLS

/* Where memory comes from, and how much of it is out. */
typedef struct {
    hst_allocator allocator;
    struct pool *pools; /* the list of those that draw on it, if there may be several */
    int64_t allocations;
    size_t used_bytes, held_bytes, peak_bytes; /* of pools */
} heap;

hst_allocator hst_system_allocator(void);

/* What the system could give this process without swapping or being killed for it. */
size_t hst_system_free_bytes(void);

/* Zeroed host memory, or NULL with the error set. Releasing NULL does nothing. */
void *hst_heap_allocate(heap *host, size_t bytes);
void hst_heap_release(heap *host, void *memory);

/* Makes room for one more element in the array that `pointer` points to, which holds `count`. It
 * doubles as it grows, and is left as it was on failure. */
bool hst_heap_grow(heap *host, void *pointer, int64_t count, size_t element_size);

/* Eight sizes to each power of two, so that a buffer wastes at most an eighth. */
enum { SIZE_CLASSES = 8 * 64 };

typedef struct pool pool;

/* The record lives apart from the bytes, which may be on a GPU. */
typedef struct block {
    void *data;
    size_t bytes;
    pool *owner;
    struct block *next;
} block;

struct pool {
    heap *source, *host;
    block *idle[SIZE_CLASSES];
    pool *next;       /* among a device's */
    bool is_reserved; /* for a captured step, whose buffers nothing else may use */
};

/* Uninitialised memory, or NULL with the error set. Giving NULL back does nothing. These two are
 * exported for plug-ins, and are no part of the public interface. */
HST_API block *hst_pool_take(pool *from, size_t bytes);
HST_API void hst_pool_give(block *taken);

/* Returns the idle blocks to the system. */
void hst_pool_trim(pool *trimmed);

HST_END_DECLS
#endif
