/* Virtual memory management. Physical memory needs no context, and stays with the process that
 * made it until nothing there holds or maps it, and no other process has it imported. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "cuda/driver.h"

struct physical {
    const struct sim_card *card; /* NULL for host memory and imports */
    uint64_t bytes;
    unsigned handles, mappings;
    /* A shareable handle is a pipe's read end. The exporter's write end shows when all are closed.
     */
    int pipe;
    bool imported;
    struct physical *next;
};

struct mapping {
    uint64_t start, bytes;
    struct physical *physical;
    struct mapping *next;
};

static struct physical *physicals;
static struct mapping *mappings;

static bool is_shared(const struct physical *physical) {
    struct pollfd readers_gone = {.fd = physical->pipe};
    return physical->pipe >= 0 && !physical->imported && poll(&readers_gone, 1, 0) == 0;
}

void release_unshared(void) {
    for (struct physical **link = &physicals, *physical; (physical = *link);) {
        if (physical->handles || physical->mappings || is_shared(physical)) {
            link = &physical->next;
            continue;
        }
        if (physical->card) sim_give_back(physical->card, SIM_DEVICE, physical->bytes);
        if (physical->pipe >= 0) close(physical->pipe);
        *link = physical->next;
        free(physical);
    }
}

static struct physical *find(CUmemGenericAllocationHandle handle) {
    struct physical *physical = physicals;
    while (physical && (uintptr_t)physical != handle) physical = physical->next;
    return physical && physical->handles ? physical : NULL;
}

static CUresult add(CUmemGenericAllocationHandle *handle, struct physical made) {
    made.handles = 1;
    made.next = physicals;
    *(physicals = allocate_zeroed(sizeof made)) = made;
    *handle = (uintptr_t)physicals;
    return CUDA_SUCCESS;
}

static CUresult create(CUmemGenericAllocationHandle *handle, uint64_t bytes,
                       CUmemLocation location) {
    const struct sim_card *card = NULL;
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE) TRY(device_card(location.id, &card));
    if (bytes > LARGEST || (card && !sim_take(card, SIM_DEVICE, bytes)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    return add(handle, (struct physical){.card = card, .bytes = bytes, .pipe = -1});
}

static CUresult release(struct physical *physical) {
    REQUIRE(physical);
    physical->handles--;
    release_unshared();
    return CUDA_SUCCESS;
}

static struct mapping *mapping_in(uint64_t start, uint64_t bytes) {
    struct mapping *mapping = mappings;
    while (mapping && (mapping->start >= start + bytes || mapping->start + mapping->bytes <= start))
        mapping = mapping->next;
    return mapping;
}

static CUresult map(uint64_t start, uint64_t bytes, struct physical *physical) {
    REQUIRE(physical && bytes <= physical->bytes && !mapping_in(start, bytes));
    struct mapping made = {start, bytes, physical, mappings};
    *(mappings = allocate_zeroed(sizeof made)) = made;
    physical->mappings++;
    return CUDA_SUCCESS;
}

static CUresult unmap(uint64_t start, uint64_t bytes) {
    struct mapping *first = mapping_in(start, 1), *last = mapping_in(start + bytes - 1, 1);
    REQUIRE(first && last && first->start == start && last->start + last->bytes == start + bytes);
    for (struct mapping **link = &mappings, *mapping; (mapping = *link);) {
        if (mapping->start - start >= bytes) {
            link = &mapping->next;
            continue;
        }
        mapping->physical->mappings--;
        *link = mapping->next;
        free(mapping);
    }
    release_unshared();
    return CUDA_SUCCESS;
}

static CUresult retain(CUmemGenericAllocationHandle *handle, struct mapping *mapping) {
    REQUIRE(handle && mapping);
    mapping->physical->handles++;
    *handle = (uintptr_t)mapping->physical;
    return CUDA_SUCCESS;
}

static CUresult export(int *shareable, struct physical *physical) {
    int ends[2];
    REQUIRE(shareable && physical);
    if (physical->pipe >= 0) return CUDA_ERROR_NOT_SUPPORTED;
    if (pipe2(ends, O_CLOEXEC) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
    *shareable = ends[0];
    physical->pipe = ends[1];
    return CUDA_SUCCESS;
}

static CUresult import(CUmemGenericAllocationHandle *handle, int shareable) {
    int copy = fcntl(shareable, F_DUPFD_CLOEXEC, 0);
    REQUIRE(copy >= 0);
    return add(handle, (struct physical){.bytes = LARGEST, .pipe = copy, .imported = true});
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    REQUIRE(handle && properties && !flags && bytes && bytes % PAGE == 0);
    return LOCKED(create(handle, bytes, properties->location));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return LOCKED(release(find(handle))); }

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
    return LOCKED(retain(handle, mapping_in((uintptr_t)address, 1)));
}

CUresult cuMemMap(CUdeviceptr pointer, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    REQUIRE(pointer && bytes && (pointer | bytes) % PAGE == 0 && !offset && !flags);
    return LOCKED(map(pointer, bytes, find(handle)));
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t bytes) { return LOCKED(unmap(pointer, bytes)); }

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    (void)hint;
    REQUIRE(bytes % PAGE == 0 && alignment <= PAGE && !flags);
    return LOCKED(lend_addresses(NULL, bytes, pointer));
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t bytes) {
    return LOCKED(mapping_in(pointer, bytes) ? CUDA_ERROR_INVALID_VALUE
                                             : free_pointer(pointer, NULL));
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
    return LOCKED(export(shareable, find(handle)));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shareable,
                                        CUmemAllocationHandleType type) {
    REQUIRE(handle && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return LOCKED(import(handle, (int)(intptr_t)shareable));
}
