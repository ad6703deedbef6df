/* Allocations. Memory comes off the card in 2 MiB pages, and small allocations share a page.
 * Each is backed by host memory that costs nothing until it is written. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda/driver.h"

#define LARGEST_SMALL SIM_MIB
#define ALIGNMENT 512
#define SPARE_MAPPINGS 16
#define BUCKETS 131071

struct allocation {
    uint64_t start, bytes;
    struct block *block;
    struct allocation *next, **link, *next_in_bucket;
};

/* It has either a context, whose card it is taken from, or a lender. */
struct block {
    CUcontext context;
    struct lender *lender;
    enum sim_memory kind;
    char *mapping;
    uint64_t start, bytes, filled;
    struct allocation *allocations;
    struct block *next, **link;
};

static struct allocation *buckets[BUCKETS];

/* Kept so that a loop of allocations and frees makes no system call. */
static struct spare {
    char *mapping;
    uint64_t bytes;
} spares[SPARE_MAPPINGS];

#define PUSH(list, item)                                                                           \
    do {                                                                                           \
        if (((item)->next = (list))) (list)->link = &(item)->next;                                 \
        (item)->link = &(list);                                                                    \
        (list) = (item);                                                                           \
    } while (0)

#define UNLINK(item)                                                                               \
    do {                                                                                           \
        if ((*(item)->link = (item)->next)) (item)->next->link = (item)->link;                     \
    } while (0)

static struct allocation **link_to(CUdeviceptr start) {
    struct allocation **link = &buckets[start / ALIGNMENT % BUCKETS];
    while (*link && (*link)->start != start) link = &(*link)->next_in_bucket;
    return link;
}

/* Slow for an address that is not an allocation's first. */
static struct allocation *allocation_at(CUdeviceptr pointer) {
    struct allocation *found = *link_to(pointer);
    for (int bucket = 0; !found && bucket < BUCKETS; bucket++)
        for (found = buckets[bucket]; found && pointer - found->start >= found->bytes;)
            found = found->next_in_bucket;
    return found;
}

static struct spare *spare_for(uint64_t bytes) { return &spares[bytes / PAGE % SPARE_MAPPINGS]; }

static struct block *map_block(uint64_t bytes) {
    struct spare *spare = spare_for(bytes);
    char *mapping = spare->mapping;
    if (spare->bytes == bytes)
        *spare = (struct spare){0};
    else
        mapping = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    struct block *block = allocate_zeroed(sizeof *block);
    *block = (struct block){
        .mapping = mapping, .start = round_up((uintptr_t)mapping, PAGE), .bytes = bytes};
    return block;
}

static struct block *new_block(CUcontext context, enum sim_memory kind, uint64_t bytes) {
    if (!sim_take(context->card, kind, bytes)) return NULL;
    struct block *block = map_block(bytes);
    if (!block) return sim_give_back(context->card, kind, bytes), NULL;
    block->context = context;
    block->kind = kind;
    PUSH(context->blocks, block);
    return block;
}

static void free_block(struct block *block) {
    CUcontext context = block->context;
    if (context) {
        if (context->open_blocks[block->kind] == block) context->open_blocks[block->kind] = NULL;
        UNLINK(block);
        sim_give_back(context->card, block->kind, block->bytes);
    }
    struct spare *spare = spare_for(block->bytes);
    if (spare->mapping) munmap(spare->mapping, spare->bytes + PAGE);
    *spare = (struct spare){block->mapping, block->bytes};
    free(block);
}

static struct block *block_for(CUcontext context, enum sim_memory kind, uint64_t bytes) {
    if (bytes > LARGEST_SMALL) return new_block(context, kind, round_up(bytes, PAGE));
    struct block **open = &context->open_blocks[kind];
    if (!*open || (*open)->filled + bytes > PAGE) *open = new_block(context, kind, PAGE);
    return *open;
}

static CUresult carve(struct block *block, uint64_t bytes, CUdeviceptr *pointer) {
    if (!block) return CUDA_ERROR_OUT_OF_MEMORY;
    struct allocation *allocation = allocate_zeroed(sizeof *allocation);
    *allocation =
        (struct allocation){.start = block->start + block->filled, .bytes = bytes, .block = block};
    *link_to(allocation->start) = allocation;
    PUSH(block->allocations, allocation);
    block->filled += round_up(bytes, ALIGNMENT);
    *pointer = allocation->start;
    return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *pointer, uint64_t bytes, enum sim_memory kind) {
    CUcontext context;
    TRY(current_context(&context));
    TRY(check_allowed_during_capture());
    REQUIRE(pointer && bytes);
    return carve(bytes > LARGEST ? NULL : block_for(context, kind, bytes), bytes, pointer);
}

CUresult lend_addresses(struct lender *lender, uint64_t bytes, CUdeviceptr *pointer) {
    REQUIRE(pointer && bytes);
    struct block *block = bytes > LARGEST ? NULL : map_block(round_up(bytes, PAGE));
    if (block) block->lender = lender;
    return carve(block, bytes, pointer);
}

static void free_allocation(struct allocation *allocation, CUstream stream) {
    struct block *block = allocation->block;
    if (block->lender) block->lender->release(block->lender, allocation->bytes, stream);
    UNLINK(allocation);
    *link_to(allocation->start) = allocation->next_in_bucket;
    free(allocation);
    if (!block->allocations) free_block(block);
}

void free_allocations(CUcontext context) {
    while (context->blocks) free_allocation(context->blocks->allocations, NULL);
}

CUresult free_pointer(CUdeviceptr pointer, CUstream stream) {
    if (!pointer || free_graph_allocation(pointer)) return CUDA_SUCCESS;
    struct allocation *allocation = *link_to(pointer);
    REQUIRE(allocation);
    free_allocation(allocation, stream);
    return CUDA_SUCCESS;
}

/* The importer gets addresses and no charge. The data is not shared. */
static CUresult export_pointer(CUipcMemHandle *handle, CUdeviceptr pointer) {
    struct allocation *allocation = allocation_at(pointer);
    REQUIRE(handle && allocation && allocation->block->context);
    *handle = (CUipcMemHandle){0};
    memcpy(handle->reserved, &allocation->block->bytes, sizeof allocation->block->bytes);
    return CUDA_SUCCESS;
}

static CUresult import_pointer(CUdeviceptr *pointer, const CUipcMemHandle *handle) {
    CUcontext context;
    uint64_t bytes;
    TRY(current_context(&context));
    memcpy(&bytes, handle->reserved, sizeof bytes);
    return lend_addresses(NULL, bytes, pointer);
}

static CUresult memory_info(size_t *free_bytes, size_t *total_bytes) {
    CUcontext context;
    TRY(current_context(&context));
    uint64_t total = context->card->total - context->card->reserved;
    if (total_bytes) *total_bytes = total;
    if (free_bytes) *free_bytes = total - sim_used(context->card);
    return CUDA_SUCCESS;
}

static CUresult check_range(CUdeviceptr start, size_t bytes) {
    CUcontext context;
    TRY(current_context(&context));
    struct allocation *allocation = allocation_at(start);
    REQUIRE(allocation && bytes <= allocation->start + allocation->bytes - start);
    return CUDA_SUCCESS;
}

static CUresult copy(void *to, const void *from, size_t bytes, CUdeviceptr device_side) {
    TRY(check_range(device_side, bytes));
    REQUIRE(to && from);
    memmove(to, from, bytes);
    return CUDA_SUCCESS;
}

static CUresult fill(CUdeviceptr to, unsigned char value, size_t bytes) {
    TRY(check_range(to, bytes));
    memset((void *)(uintptr_t)to, value, bytes);
    return CUDA_SUCCESS;
}

static CUresult allocate_pitched(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height) {
    uint64_t bytes;
    if (width > LARGEST || __builtin_mul_overflow(round_up(width, ALIGNMENT), height, &bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    TRY(allocate(pointer, bytes, SIM_DEVICE));
    *pitch = round_up(width, ALIGNMENT);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    return LOCKED(allocate(pointer, bytes, SIM_DEVICE));
}

/* Programs find this by its bare name, but the 32-bit contexts that it needs are not simulated. */
CUresult cuMemAlloc(CUdeviceptr_v1 *pointer, unsigned bytes) {
    REQUIRE(pointer && bytes);
    return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags) {
    if (flags != 1 && flags != 2) return CUDA_ERROR_INVALID_VALUE;
    return LOCKED(allocate(pointer, bytes, SIM_MANAGED));
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    if (!pitch || (element_bytes != 4 && element_bytes != 8 && element_bytes != 16))
        return CUDA_ERROR_INVALID_VALUE;
    return LOCKED(allocate_pitched(pointer, pitch, width, height));
}

CUresult cuMemFree_v2(CUdeviceptr pointer) { return LOCKED(free_pointer(pointer, NULL)); }

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    return LOCKED(memory_info(free_bytes, total_bytes));
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes) {
    return LOCKED(copy((void *)(uintptr_t)to, from, bytes, to));
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    return LOCKED(copy(to, (const void *)(uintptr_t)from, bytes, from));
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t bytes) {
    return LOCKED(fill(to, value, bytes));
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer) {
    return LOCKED(export_pointer(handle, pointer));
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags) {
    REQUIRE(flags <= 1);
    return LOCKED(import_pointer(pointer, &handle));
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) { return LOCKED(free_pointer(pointer, NULL)); }
