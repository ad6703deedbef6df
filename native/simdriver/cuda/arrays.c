/* Arrays. They are laid out in tiles, so they take more than their elements add up to. */
#include <stdlib.h>

#include "cuda/driver.h"

#define LONGEST_SIDE (1 << 17)
#define TILE_WIDTH_BYTES 64
#define TILE_HEIGHT 128

static uint64_t element_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    unsigned size = shape->Format == CU_AD_FORMAT_FLOAT  ? 4
                    : shape->Format == CU_AD_FORMAT_HALF ? 2
                                                         : 1u << ((shape->Format & 7) - 1) % 4;
    return size * shape->NumChannels;
}

static uint64_t side(uint64_t length, unsigned level) {
    return length >> level ? length >> level : 1;
}

static CUresult create(void *out, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    CUcontext context;
    TRY(current_context(&context));
    REQUIRE(out && shape && shape->Width && shape->NumChannels && shape->NumChannels <= 4);
    REQUIRE(shape->Width <= LONGEST_SIDE && shape->Height <= LONGEST_SIDE &&
            shape->Depth <= LONGEST_SIDE);
    bool layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t bytes = 0;
    for (unsigned level = 0; level < (levels ? levels : 1) && level < 18; level++)
        bytes += round_up(side(shape->Width, level) * element_bytes(shape), TILE_WIDTH_BYTES) *
                 (shape->Height ? round_up(side(shape->Height, level), TILE_HEIGHT) : 1) *
                 side(shape->Depth, layers ? 0 : level);
    if (shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) bytes = 0;
    struct owned memory = {0};
    TRY(own(&memory, context, bytes));
    *(*(struct owned **)out = allocate_zeroed(sizeof memory)) = memory;
    return CUDA_SUCCESS;
}

static CUresult destroy(void *array) {
    if (!array) return CUDA_ERROR_INVALID_HANDLE;
    if (!is_alive(array)) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    disown(array);
    free(array);
    return CUDA_SUCCESS;
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape) {
    REQUIRE(shape);
    CUDA_ARRAY3D_DESCRIPTOR flat = {shape->Width,  shape->Height,      0,
                                    shape->Format, shape->NumChannels, 0};
    return LOCKED(create(array, &flat, 1));
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    return LOCKED(create(array, shape, 1));
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    return LOCKED(create(array, shape, levels));
}

CUresult cuArrayDestroy(CUarray array) { return LOCKED(destroy(array)); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return LOCKED(destroy(array)); }
