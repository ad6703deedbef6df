/* Stream-ordered pools. A pool grows in steps and keeps what is freed. It shrinks to its threshold
 * when the program waits for the card, and until then only the stream that freed may use it again.
 */
#include <stdlib.h>

#include "cuda/driver.h"

struct CUmemPoolHandle_st {
    struct lender lender;
    const struct sim_card *card; /* NULL for host memory */
    enum sim_memory kind;
    bool destroyed, is_default;
    _Atomic uint64_t reserved, used;
    uint64_t threshold, freed;
    CUstream freed_in; /* NULL if in several */
    CUmemoryPool next;
};

static CUmemoryPool pools;
static _Atomic CUmemoryPool defaults[SIM_MOST_CARDS], chosen[SIM_MOST_CARDS];

static void shrink(CUmemoryPool pool, uint64_t kept) {
    uint64_t needed = pool->used + pool->freed;
    if (kept >= pool->reserved) return;
    uint64_t size = round_up(needed > kept ? needed : kept, POOL_STEP);
    if (size >= pool->reserved) return;
    if (pool->card) sim_give_back(pool->card, pool->kind, pool->reserved - size);
    pool->reserved = size;
}

void shrink_pools(void) {
    for (CUmemoryPool pool = pools; pool; pool = pool->next) {
        pool->freed = 0;
        shrink(pool, pool->destroyed ? 0 : pool->threshold);
    }
}

static void take_back(struct lender *lender, uint64_t bytes, CUstream stream) {
    CUmemoryPool pool = (CUmemoryPool)lender;
    pool->used -= bytes;
    if (!stream) return;
    pool->freed_in = !pool->freed || pool->freed_in == stream ? stream : NULL;
    pool->freed += bytes;
}

static CUresult create(CUmemoryPool *out, CUmemLocation location, CUmemAllocationType type) {
    const struct sim_card *card = NULL;
    REQUIRE(out &&
            (type == CU_MEM_ALLOCATION_TYPE_PINNED || type == CU_MEM_ALLOCATION_TYPE_MANAGED));
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) TRY(device_card(location.id, &card));
    CUmemoryPool pool = allocate_zeroed(sizeof *pool);
    pool->lender.release = take_back;
    pool->card = card;
    pool->kind = type == CU_MEM_ALLOCATION_TYPE_MANAGED ? SIM_MANAGED : SIM_DEVICE;
    pool->next = pools;
    *out = pools = pool;
    return CUDA_SUCCESS;
}

static CUresult create_default(CUdevice device) {
    CUmemoryPool pool;
    if (defaults[device]) return CUDA_SUCCESS;
    TRY(create(&pool, (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device},
               CU_MEM_ALLOCATION_TYPE_PINNED));
    pool->is_default = true;
    defaults[device] = pool;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *pointer, uint64_t bytes, CUmemoryPool pool, CUstream stream) {
    CUcontext context;
    TRY(stream_context(stream, &context));
    REQUIRE(pointer && pool && !pool->destroyed);
    if (!bytes) return *pointer = 0, CUDA_SUCCESS;
    if (bytes > LARGEST) return CUDA_ERROR_OUT_OF_MEMORY;
    if (capture_of(stream))
        return add_allocation_node(capture_of(stream), context->device, bytes, pointer);
    uint64_t reused = pool->freed_in != stream ? 0 : bytes < pool->freed ? bytes : pool->freed;
    uint64_t size = round_up(pool->used + pool->freed - reused + bytes, POOL_STEP);
    if (size > pool->reserved) {
        if (pool->card && !sim_take(pool->card, pool->kind, size - pool->reserved))
            return CUDA_ERROR_OUT_OF_MEMORY;
        pool->reserved = size;
    }
    TRY(lend_addresses(&pool->lender, bytes, pointer));
    pool->freed -= reused;
    pool->used += bytes;
    return CUDA_SUCCESS;
}

static CUresult free_in(CUdeviceptr pointer, CUstream stream) {
    CUcontext context;
    TRY(stream_context(stream, &context));
    return capture_of(stream) ? add_free_node(capture_of(stream), pointer)
                              : free_pointer(pointer, stream);
}

/* What is still allocated stays on the card until it is freed. */
static CUresult destroy(CUmemoryPool pool) {
    REQUIRE(pool && !pool->destroyed && !pool->is_default);
    for (int device = 0; device < SIM_MOST_CARDS; device++)
        if (chosen[device] == pool) chosen[device] = NULL;
    pool->destroyed = true;
    shrink(pool, 0);
    return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    REQUIRE(properties);
    return LOCKED(create(pool, properties->location, properties->allocType));
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) { return LOCKED(destroy(pool)); }

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept_bytes) {
    REQUIRE(pool);
    return LOCKED((shrink(pool, kept_bytes), CUDA_SUCCESS));
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    REQUIRE(pool && value);
    switch (attribute) {
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
        return *(uint64_t *)value = pool->reserved, CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: return *(uint64_t *)value = pool->used, CUDA_SUCCESS;
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD:
        return LOCKED((*(uint64_t *)value = pool->threshold, CUDA_SUCCESS));
    }
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    REQUIRE(pool && value);
    if (attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return CUDA_ERROR_NOT_SUPPORTED;
    return LOCKED((pool->threshold = *(uint64_t *)value, CUDA_SUCCESS));
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    REQUIRE(pool);
    if (!defaults[device]) TRY(LOCKED(create_default(device)));
    *pool = defaults[device];
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    TRY(cuDeviceGetDefaultMemPool(pool, device));
    CUmemoryPool choice = chosen[device];
    if (choice) *pool = choice;
    return CUDA_SUCCESS;
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    REQUIRE(pool && pool->card == card);
    chosen[device] = pool;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    return LOCKED(allocate(pointer, bytes, pool, stream ? stream : CU_STREAM_LEGACY));
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t bytes, CUstream stream) {
    CUcontext context;
    CUmemoryPool pool;
    TRY(stream_context(stream, &context));
    TRY(cuDeviceGetMemPool(&pool, context->device));
    return cuMemAllocFromPoolAsync(pointer, bytes, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    return LOCKED(free_in(pointer, stream ? stream : CU_STREAM_LEGACY));
}

SAME_AS(cuMemAllocAsync_ptsz, cuMemAllocAsync,
        (CUdeviceptr * pointer, size_t bytes, CUstream stream), pointer, bytes, OWN_STREAM(stream))
SAME_AS(cuMemAllocFromPoolAsync_ptsz, cuMemAllocFromPoolAsync,
        (CUdeviceptr * pointer, size_t bytes, CUmemoryPool pool, CUstream stream), pointer, bytes,
        pool, OWN_STREAM(stream))
SAME_AS(cuMemFreeAsync_ptsz, cuMemFreeAsync, (CUdeviceptr pointer, CUstream stream), pointer,
        OWN_STREAM(stream))
