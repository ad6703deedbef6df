#include "memory/pools.h"

#include <pthread.h>
#include <stdlib.h>

#include "process/devices.h"

#define USUAL_GROWTH_STEP (32ull << 20)
/* The stream may be waiting for another of the program's threads, which may be waiting for us. */
#define PATIENCE_WITH_STREAM (100 * MILLISECOND)

struct pool {
    CUmemoryPool handle; /* NULL for a device's graph store */
    CUdevice device;
    int card;
    enum memory kind;
    uint64_t counted, shrinks;
    struct checkpoint last_count;
    struct pool *next;
};

struct pools {
    pthread_mutex_t lock;
    struct pool *first;
};
OWN_STATE(struct pools, own)

/* One call that takes from a pool. */
struct taking {
    uint64_t bytes;
    CUstream stream;
    CUdeviceptr *pointer;
    CUgraphExec exec;
    uint64_t *backed;
};

static struct pool **link_to(CUmemoryPool handle, CUdevice device) {
    struct pool **link = &own()->first;
    while (*link && ((*link)->handle != handle || (!handle && (*link)->device != device)))
        link = &(*link)->next;
    return link;
}

static struct pool *find_or_add(CUmemoryPool handle, CUdevice device, enum memory kind) {
    struct pool **link = link_to(handle, device);
    int card = NOT_GRANTED;
    if (*link || (device != HOST && card_of_device(device, &card) != CUDA_SUCCESS)) return *link;
    if ((*link = malloc(sizeof **link)))
        **link = (struct pool){
            .handle = handle, .device = device, .card = card, .kind = kind, .shrinks = 1};
    return *link;
}

static uint64_t ask(const struct pool *pool, CUmemPool_attribute of_pool,
                    CUgraphMem_attribute of_store) {
    uint64_t bytes;
    CUresult result = pool->handle
                          ? CUDA(cuMemPoolGetAttribute, pool->handle, of_pool, &bytes)
                          : CUDA(cuDeviceGetGraphMemAttribute, pool->device, of_store, &bytes);
    return result == CUDA_SUCCESS ? bytes : pool->counted;
}

static uint64_t reserved(const struct pool *pool) {
    return ask(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT);
}

static uint64_t idle(const struct pool *pool) {
    uint64_t used = ask(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT);
    return pool->counted > used ? pool->counted - used : 0;
}

/* Settles `reservation`, if there is one. */
static void count(struct pool *pool, uint64_t bytes, const struct reservation *reservation) {
    int64_t change = (int64_t)(bytes - pool->counted);
    struct reservation none = {pool->card, pool->kind, 0};
    account_settle_pool(reservation ? reservation : &none, reservation, change, &pool->last_count);
    pool->shrinks += change < 0;
    pool->counted = bytes;
}

static void trim(struct pool *pool) {
    CUstreamCaptureMode mode = allow_during_capture();
    (void)(pool->handle ? CUDA(cuMemPoolTrimTo, pool->handle, 0)
                        : CUDA(cuDeviceGraphMemTrim, pool->device));
    restore_capture_mode(mode);
}

static RARE bool trim_all(int card) {
    bool shrank = false;
    for (struct pool *pool = own()->first; pool; pool = pool->next) {
        uint64_t before = pool->counted;
        if (pool->card != card || !before) continue;
        trim(pool);
        count(pool, reserved(pool), NULL);
        shrank |= pool->counted < before;
    }
    return shrank;
}

static CUresult call_driver(const struct pool *pool, const struct taking *taking) {
    return taking->exec ? CUDA(cuGraphUpload, taking->exec, taking->stream)
                        : CUDA(cuMemAllocFromPoolAsync, taking->pointer, taking->bytes,
                               pool->handle, taking->stream);
}

static RARE void undo(struct pool *pool, const struct taking *taking) {
    if (taking->pointer) {
        (void)CUDA(cuMemFreeAsync, *taking->pointer, taking->stream);
        *taking->pointer = 0;
    }
    CUstreamCaptureMode mode = allow_during_capture();
    int64_t give_up_at = steady_time() + PATIENCE_WITH_STREAM;
    CUresult state;
    while ((state = CUDA(cuStreamQuery, taking->stream)) == CUDA_ERROR_NOT_READY &&
           steady_time() < give_up_at)
        pause_for(MILLISECOND);
    if (state == CUDA_SUCCESS) (void)CUDA(cuStreamSynchronize, taking->stream);
    restore_capture_mode(mode);
    trim(pool);
}

static CUresult refused(const struct pool *pool, bool last_try) {
    if (last_try) account_refuse(pool->card);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* The driver may be unable to use what is idle, and grow by more than we expect. It may also give a
 * graph memory that it calls used: the graph's own, or that of one before it in the stream. */
static CUresult try_to_take(struct pool *pool, const struct taking *taking, bool last_try) {
    count(pool, reserved(pool), NULL);
    uint64_t reusable = !taking->exec                      ? idle(pool)
                        : *taking->backed == pool->shrinks ? taking->bytes
                        : last_try                         ? pool->counted
                                                           : idle(pool);
    uint64_t lacking = taking->bytes > reusable ? taking->bytes - reusable : 0;
    struct reservation growth = {pool->card, pool->kind, round_up(lacking, USUAL_GROWTH_STEP)};
    if (!account_reserve(&growth)) return refused(pool, last_try);
    CUresult result = call_driver(pool, taking);
    uint64_t size = reserved(pool), allowed = pool->counted + growth.bytes;
    if (result == CUDA_SUCCESS && size > allowed && !account_extend(&growth, size - allowed)) {
        undo(pool, taking);
        size = reserved(pool);
        result = refused(pool, last_try);
    }
    count(pool, size, &growth);
    if (result == CUDA_SUCCESS && taking->backed) *taking->backed = pool->shrinks;
    return result;
}

static CUresult take(CUmemoryPool handle, CUdevice device, const struct taking *taking) {
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_lock(&own()->lock);
    struct pool *pool = find_or_add(handle, device, DEVICE_MEMORY);
    if (pool && pool->device == HOST) {
        result = call_driver(pool, taking);
    } else if (pool && pool->card != NOT_GRANTED && taking->bytes <= LARGEST) {
        result = try_to_take(pool, taking, false);
        if (result == CUDA_ERROR_OUT_OF_MEMORY) {
            trim_all(pool->card);
            result = try_to_take(pool, taking, true);
        }
    }
    pthread_mutex_unlock(&own()->lock);
    return result;
}

CUresult pools_allocate(CUmemoryPool pool, CUdevice device, CUdeviceptr *pointer, uint64_t bytes,
                        CUstream stream) {
    return take(pool, device,
                &(struct taking){.bytes = bytes, .stream = stream, .pointer = pointer});
}

CUresult pools_back_graph(CUgraphExec exec, CUdevice device, uint64_t bytes, CUstream stream,
                          uint64_t *backed) {
    return take(NULL, device,
                &(struct taking){.bytes = bytes, .stream = stream, .exec = exec, .backed = backed});
}

void pools_note(CUmemoryPool pool, CUdevice device, enum memory kind) {
    pthread_mutex_lock(&own()->lock);
    find_or_add(pool, device, kind);
    pthread_mutex_unlock(&own()->lock);
}

/* What is still allocated from it stays on the card, where a survey finds it. */
CUresult pools_destroy(CUmemoryPool handle) {
    pthread_mutex_lock(&own()->lock);
    CUresult result = CUDA(cuMemPoolDestroy, handle);
    struct pool **link = link_to(handle, HOST), *pool = *link;
    if (result == CUDA_SUCCESS && pool) {
        if (pool->counted) {
            account_doubt(pool->card);
            count(pool, 0, NULL);
            account_doubt(pool->card);
        }
        *link = pool->next;
        free(pool);
    }
    pthread_mutex_unlock(&own()->lock);
    return result;
}

void pools_recount(void) {
    pthread_mutex_lock(&own()->lock);
    for (struct pool *pool = own()->first; pool; pool = pool->next)
        if (pool->card != NOT_GRANTED) count(pool, reserved(pool), NULL);
    pthread_mutex_unlock(&own()->lock);
}

bool reserve_or_trim(const struct reservation *reservation) {
    if (account_reserve(reservation)) return true;
    pthread_mutex_lock(&own()->lock);
    bool shrank = trim_all(reservation->card);
    pthread_mutex_unlock(&own()->lock);
    if (shrank && account_reserve(reservation)) return true;
    account_refuse(reservation->card);
    return false;
}
