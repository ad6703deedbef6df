/* Virtual memory management. Physical memory is charged once, to the card in its properties, and
 * until it has neither a handle nor a mapping. Imports are their exporter's. */
#include <pthread.h>
#include <stdlib.h>

#include "memory/pools.h"
#include "memory/table.h"
#include "process/devices.h"

struct physical {
    uint64_t handle, bytes;
    int card;
    unsigned references;
};

/* By handle, or by the address of a mapping. */
struct reference {
    uint64_t key;
    struct physical *physical; /* NULL for a mapping of memory that is not charged */
    uint64_t mapped_bytes, serial;
};
FITS_TABLE(struct reference);

/* The lock is held across most of the driver's calls, so that a name cannot be reused under us. */
struct references {
    pthread_mutex_t lock;
    struct table handles, mappings;
    _Atomic uint64_t mappings_made;
};
OWN_STATE(struct references, own)

static void lock(void) { pthread_mutex_lock(&own()->lock); }

static CUresult unlocked(CUresult result) {
    pthread_mutex_unlock(&own()->lock);
    return result;
}

static struct physical *physical_of(CUmemGenericAllocationHandle handle) {
    struct reference *reference = table_find(&own()->handles, handle);
    return reference ? reference->physical : NULL;
}

/* An importer, an array or a multicast object may still hold it, which a survey will show. */
static void let_go(struct physical *physical) {
    if (!physical || --physical->references) return;
    if (physical_of(physical->handle) == physical)
        table_remove(&own()->handles, table_find(&own()->handles, physical->handle));
    account_lock();
    account_begin_locked(physical->card);
    account_unlock();
    account_doubt(physical->card);
    account_settle(&(struct reservation){physical->card, DEVICE_MEMORY, 0},
                   -(int64_t)physical->bytes);
    free(physical);
}

static void record(CUmemGenericAllocationHandle handle, const struct reservation *reservation) {
    struct physical *physical = malloc(sizeof *physical);
    struct reference *reference = physical ? table_put(&own()->handles, handle) : NULL;
    if (!reference) return free(physical);
    *physical = (struct physical){handle, reservation->bytes, reservation->card, 1};
    reference->physical = physical;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    CUdevice device;
    if (!properties || !device_of_location(&properties->location, &device))
        return CUDA(cuMemCreate, handle, bytes, properties, flags);
    struct reservation reservation = {.kind = DEVICE_MEMORY, .bytes = bytes};
    CUresult result = card_of_device(device, &reservation.card);
    if (result != CUDA_SUCCESS) return result;
    if (!reserve_or_trim(&reservation)) return CUDA_ERROR_OUT_OF_MEMORY;
    lock();
    result = CUDA(cuMemCreate, handle, bytes, properties, flags);
    if (result == CUDA_SUCCESS) record(*handle, &reservation);
    account_settle(&reservation, result == CUDA_SUCCESS ? (int64_t)bytes : 0);
    return unlocked(result);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    lock();
    CUresult result = CUDA(cuMemRelease, handle);
    if (result == CUDA_SUCCESS) let_go(physical_of(handle));
    return unlocked(result);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    lock();
    CUresult result = CUDA(cuMemRetainAllocationHandle, handle, address);
    struct physical *physical = result == CUDA_SUCCESS ? physical_of(*handle) : NULL;
    if (physical) physical->references++;
    return unlocked(result);
}

CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    lock();
    CUresult result = CUDA(cuMemMap, pointer, bytes, offset, handle, flags);
    if (result == CUDA_SUCCESS) {
        struct physical *physical = physical_of(handle);
        struct reference *mapping = table_put(&own()->mappings, pointer);
        if (physical) physical->references++;
        if (mapping) {
            let_go(mapping->physical); /* of an unmapping that has not got its lock yet */
            *mapping = (struct reference){pointer, physical, bytes, ++own()->mappings_made};
        }
    }
    return unlocked(result);
}

/* One call may cover many mappings. It may wait for the card, so it is made without the lock, and
 * the addresses may have been mapped again by the time that we look. */
CUresult cuMemUnmap(CUdeviceptr pointer, size_t bytes) {
    uint64_t newest = own()->mappings_made;
    CUresult result = CUDA(cuMemUnmap, pointer, bytes);
    lock();
    for (uint64_t done = 0; result == CUDA_SUCCESS && done < bytes;) {
        struct reference *mapping = table_find(&own()->mappings, pointer + done);
        if (mapping && mapping->serial > newest) mapping = NULL;
        done += mapping && mapping->mapped_bytes ? mapping->mapped_bytes : DRIVER_PAGE;
        if (!mapping) continue;
        let_go(mapping->physical);
        table_remove(&own()->mappings, mapping);
    }
    return unlocked(result);
}
