/* Stream-ordered allocation. */
#include "memory/holdings.h"
#include "memory/pools.h"
#include "process/devices.h"

/* In a capture these calls only add nodes, and the graph is charged when it gets its memory. */
static TIMED CUresult allocate(CUdeviceptr *pointer, size_t bytes, const CUmemoryPool *chosen,
                               CUstream stream) {
    if (!bytes || !pointer || (chosen && !*chosen) || is_capturing(stream))
        return chosen ? CUDA(cuMemAllocFromPoolAsync, pointer, bytes, *chosen, stream)
                      : CUDA(cuMemAllocAsync, pointer, bytes, stream);
    struct place place;
    CUmemoryPool pool = chosen ? *chosen : NULL;
    CUresult result = place_of_stream(stream, &place);
    if (result == CUDA_SUCCESS && !chosen) result = CUDA(cuDeviceGetMemPool, &pool, place.device);
    return result == CUDA_SUCCESS ? pools_allocate(pool, place.device, pointer, bytes, stream)
                                  : result;
}

/* Plain allocations may be freed this way too. They leave the card when the stream gets there. */
static TIMED CUresult free_in(CUdeviceptr pointer, CUstream stream) {
    struct release release;
    bool plain = holdings_begin_release(POINTER, pointer, &release);
    CUresult result = CUDA(cuMemFreeAsync, pointer, stream);
    if (!plain) return result;
    account_doubt(release.holding.card);
    holdings_end_release(&release, result == CUDA_SUCCESS);
    return result;
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t bytes, CUstream stream) {
    return allocate(pointer, bytes, NULL, stream);
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *pointer, size_t bytes, CUstream stream) {
    return allocate(pointer, bytes, NULL, per_thread(stream));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
    return allocate(pointer, bytes, &pool, stream);
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *pointer, size_t bytes, CUmemoryPool pool,
                                      CUstream stream) {
    return allocate(pointer, bytes, &pool, per_thread(stream));
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) { return free_in(pointer, stream); }

CUresult cuMemFreeAsync_ptsz(CUdeviceptr pointer, CUstream stream) {
    return free_in(pointer, per_thread(stream));
}

/* Managed memory may move to a card wherever it starts, so it is charged to the current one. */
static CUresult noted(CUresult result, const CUmemoryPool *pool, const CUmemLocation *location,
                      CUmemAllocationType type) {
    if (result != CUDA_SUCCESS) return result;
    bool managed = type == CU_MEM_ALLOCATION_TYPE_MANAGED;
    CUdevice device = HOST;
    if (!device_of_location(location, &device) && managed &&
        CUDA(cuCtxGetDevice, &device) != CUDA_SUCCESS)
        device = 0;
    pools_note(*pool, device, managed ? MANAGED_MEMORY : DEVICE_MEMORY);
    return result;
}

static CUresult noted_on(CUresult result, const CUmemoryPool *pool, CUdevice device) {
    if (result == CUDA_SUCCESS) pools_note(*pool, device, DEVICE_MEMORY);
    return result;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    CUresult result = CUDA(cuMemPoolCreate, pool, properties);
    return properties ? noted(result, pool, &properties->location, properties->allocType) : result;
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location,
                                CUmemAllocationType type) {
    return noted(CUDA(cuMemGetDefaultMemPool, pool, location, type), pool, location, type);
}

CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    return noted(CUDA(cuMemGetMemPool, pool, location, type), pool, location, type);
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    return noted_on(CUDA(cuDeviceGetDefaultMemPool, pool, device), pool, device);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    return noted_on(CUDA(cuDeviceGetMemPool, pool, device), pool, device);
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) { return pools_destroy(pool); }

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t kept_bytes) {
    CUresult result = CUDA(cuMemPoolTrimTo, pool, kept_bytes);
    pools_recount();
    return result;
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    CUresult result = CUDA(cuDeviceGraphMemTrim, device);
    pools_recount();
    return result;
}
