/* Plain allocations. */
#include "memory/holdings.h"
#include "memory/pools.h"
#include "process/devices.h"

#define USUAL_PITCH_STEP 512

struct attempt {
    struct reservation reservation;
    CUcontext context;
};

static CUresult begin(struct attempt *attempt, enum memory kind, uint64_t bytes) {
    struct place place;
    CUresult result = current_place(&place);
    if (result != CUDA_SUCCESS) return result;
    if (bytes > LARGEST) return CUDA_ERROR_OUT_OF_MEMORY;
    *attempt = (struct attempt){{place.card, kind, round_up(bytes, DRIVER_PAGE)}, place.context};
    return reserve_or_trim(&attempt->reservation) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult finish(const struct attempt *attempt, CUresult result, const CUdeviceptr *pointer,
                       uint64_t bytes) {
    if (result == CUDA_SUCCESS && bytes)
        holdings_add(POINTER, &attempt->reservation, attempt->context, *pointer, bytes);
    else
        account_settle(&attempt->reservation, 0);
    return result;
}

TIMED CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
    struct attempt attempt;
    CUresult result = begin(&attempt, DEVICE_MEMORY, bytes);
    if (result != CUDA_SUCCESS) return result;
    return finish(&attempt, CUDA(cuMemAlloc_v2, pointer, bytes), pointer, bytes);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags) {
    struct attempt attempt;
    CUresult result = begin(&attempt, MANAGED_MEMORY, bytes);
    if (result != CUDA_SUCCESS) return result;
    return finish(&attempt, CUDA(cuMemAllocManaged, pointer, bytes, flags), pointer, bytes);
}

static uint64_t area(uint64_t pitch, uint64_t height) {
    uint64_t bytes;
    return __builtin_mul_overflow(pitch, height, &bytes) ? UINT64_MAX : bytes;
}

/* Only the driver knows the pitch. If we guessed wrong, start again with its answer. */
CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    uint64_t expected = width > LARGEST ? width : round_up(width, USUAL_PITCH_STEP);
    for (int guesses = 0; guesses < 2; guesses++) {
        struct attempt attempt;
        CUresult result = begin(&attempt, DEVICE_MEMORY, area(expected, height));
        if (result != CUDA_SUCCESS) return result;
        result = CUDA(cuMemAllocPitch_v2, pointer, pitch, width, height, element_bytes);
        if (result != CUDA_SUCCESS || *pitch == expected)
            return finish(&attempt, result, pointer, area(expected, height));
        expected = *pitch;
        (void)CUDA(cuMemFree_v2, *pointer);
        account_settle(&attempt.reservation, 0);
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* A pointer that we do not know may be a pool's or a graph's. */
TIMED CUresult cuMemFree_v2(CUdeviceptr pointer) {
    struct release release;
    bool known = holdings_begin_release(POINTER, pointer, &release);
    CUresult result = CUDA(cuMemFree_v2, pointer);
    if (known) holdings_end_release(&release, result == CUDA_SUCCESS);
    return result;
}

/* The 32-bit calls would go round the limit. A program only gets them by looking up the bare name.
 */
static CUresult refuse_32_bit(const char *name) {
    complain("%s is the 32-bit call from before CUDA 3.2, and is refused; call %s_v2", name, name);
    return CUDA_ERROR_NOT_SUPPORTED;
}

#pragma GCC diagnostic ignored "-Wunused-parameter"

CUresult cuMemAlloc(CUdeviceptr_v1 *pointer, unsigned bytes) { return refuse_32_bit(__func__); }

CUresult cuMemAllocPitch(CUdeviceptr_v1 *pointer, unsigned *pitch, unsigned width, unsigned height,
                         unsigned element_bytes) {
    return refuse_32_bit(__func__);
}

CUresult cuArrayCreate(CUarray *array, const CUDA_ARRAY_DESCRIPTOR_v1 *shape) {
    return refuse_32_bit(__func__);
}

CUresult cuArray3DCreate(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR_v1 *shape) {
    return refuse_32_bit(__func__);
}
