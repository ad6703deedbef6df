/* Allocations. Memory comes off the card in 2 MiB pages, and small allocations share a page.
 * Each is backed by host memory that costs nothing until it is written. */
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

#define PAGE (2 * SIM_MIB)
#define LARGEST_SMALL SIM_MIB
#define ALIGNMENT 512
#define LARGEST (1ull << 44)

struct allocation {
    uint64_t start, bytes;
    struct block *block;
    struct allocation *next;
};

struct block {
    CUcontext context;
    enum sim_memory kind;
    char *mapping;
    uint64_t start, bytes, filled;
    struct allocation *allocations;
    struct block *next, **link;
};

static void *allocation_tree;

static uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

/* Ranges that overlap are equal, so a search finds the allocation around any address. */
static int compare_ranges(const void *left, const void *right) {
    const struct allocation *a = left, *b = right;
    return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static struct allocation *allocation_at(CUdeviceptr pointer) {
    struct allocation key = {.start = pointer, .bytes = 1};
    struct allocation **found = tfind(&key, &allocation_tree, compare_ranges);
    return found ? *found : NULL;
}

static struct block *new_block(CUcontext context, enum sim_memory kind, uint64_t bytes) {
    if (!sim_take(context->card, kind, bytes)) return NULL;
    struct block *block = calloc(1, sizeof *block);
    char *mapping = block ? mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                          : MAP_FAILED;
    if (mapping == MAP_FAILED) {
        free(block);
        sim_give_back(context->card, kind, bytes);
        return NULL;
    }
    *block = (struct block){.context = context,
                            .kind = kind,
                            .mapping = mapping,
                            .start = round_up((uintptr_t)mapping, PAGE),
                            .bytes = bytes,
                            .next = context->blocks,
                            .link = &context->blocks};
    if (block->next) block->next->link = &block->next;
    return context->blocks = block;
}

static void free_block(struct block *block) {
    CUcontext context = block->context;
    if (context->open_blocks[block->kind] == block) context->open_blocks[block->kind] = NULL;
    *block->link = block->next;
    if (block->next) block->next->link = block->link;
    munmap(block->mapping, block->bytes + PAGE);
    sim_give_back(context->card, block->kind, block->bytes);
    free(block);
}

static struct block *block_for(CUcontext context, enum sim_memory kind, uint64_t bytes) {
    if (bytes > LARGEST_SMALL) return new_block(context, kind, round_up(bytes, PAGE));
    struct block **open = &context->open_blocks[kind];
    if (!*open || (*open)->filled + bytes > PAGE) *open = new_block(context, kind, PAGE);
    return *open;
}

static CUresult allocate(CUdeviceptr *pointer, uint64_t bytes, enum sim_memory kind) {
    CUcontext context;
    TRY(current_context(&context));
    if (!pointer || !bytes) return CUDA_ERROR_INVALID_VALUE;
    if (bytes > LARGEST) return CUDA_ERROR_OUT_OF_MEMORY;
    struct block *block = block_for(context, kind, bytes);
    if (!block) return CUDA_ERROR_OUT_OF_MEMORY;
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation) abort();
    *allocation = (struct allocation){block->start + block->filled, bytes, block, block->allocations};
    if (!tsearch(allocation, &allocation_tree, compare_ranges)) abort();
    block->allocations = allocation;
    block->filled += round_up(bytes, ALIGNMENT);
    *pointer = allocation->start;
    return CUDA_SUCCESS;
}

static void free_allocation(struct allocation *allocation) {
    struct block *block = allocation->block;
    struct allocation **link = &block->allocations;
    while (*link != allocation) link = &(*link)->next;
    *link = allocation->next;
    tdelete(allocation, &allocation_tree, compare_ranges);
    free(allocation);
    if (!block->allocations) free_block(block);
}

void free_allocations(CUcontext context) {
    while (context->blocks) free_allocation(context->blocks->allocations);
}

static CUresult free_pointer(CUdeviceptr pointer) {
    if (!pointer) return CUDA_SUCCESS;
    struct allocation *allocation = allocation_at(pointer);
    if (!allocation || allocation->start != pointer) return CUDA_ERROR_INVALID_VALUE;
    free_allocation(allocation);
    return CUDA_SUCCESS;
}

static CUresult memory_info(size_t *free_bytes, size_t *total_bytes) {
    CUcontext context;
    TRY(current_context(&context));
    uint64_t total = context->card->total - context->card->reserved;
    if (total_bytes) *total_bytes = total;
    if (free_bytes) *free_bytes = total - sim_used(context->card);
    return CUDA_SUCCESS;
}

static CUresult copy(void *to, const void *from, size_t bytes, CUdeviceptr device_side) {
    CUcontext context;
    TRY(current_context(&context));
    struct allocation *allocation = allocation_at(device_side);
    if (!to || !from || !allocation || bytes > allocation->start + allocation->bytes - device_side)
        return CUDA_ERROR_INVALID_VALUE;
    memmove(to, from, bytes);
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
    RETURN_LOCKED(allocate(pointer, bytes, SIM_DEVICE));
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags) {
    if (flags != 1 && flags != 2) return CUDA_ERROR_INVALID_VALUE;
    RETURN_LOCKED(allocate(pointer, bytes, SIM_MANAGED));
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    if (!pitch || (element_bytes != 4 && element_bytes != 8 && element_bytes != 16))
        return CUDA_ERROR_INVALID_VALUE;
    RETURN_LOCKED(allocate_pitched(pointer, pitch, width, height));
}

CUresult cuMemFree_v2(CUdeviceptr pointer) { RETURN_LOCKED(free_pointer(pointer)); }

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    RETURN_LOCKED(memory_info(free_bytes, total_bytes));
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes) {
    RETURN_LOCKED(copy((void *)(uintptr_t)to, from, bytes, to));
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes) {
    RETURN_LOCKED(copy(to, (const void *)(uintptr_t)from, bytes, from));
}
