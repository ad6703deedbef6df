/* Allocations whose size is known beforehand. */
#include "account.h"
#include "devices.h"
#include "limits_file.h"

/* No card is near this size, and sums of such numbers cannot overflow. */
#define LARGEST (1ull << 50)
#define USUAL_PITCH_STEP 512

struct attempt {
    struct reservation reservation;
    CUcontext context;
};

static uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

static CUresult begin(struct attempt *attempt, enum memory kind, uint64_t bytes) {
    int card;
    CUresult result = current_card(&attempt->context, &card);
    if (result != CUDA_SUCCESS) return result;
    if (card == NOT_GRANTED || bytes > LARGEST) return CUDA_ERROR_OUT_OF_MEMORY;
    attempt->reservation = (struct reservation){card, kind, round_up(bytes, DRIVER_PAGE)};
    return account_reserve(attempt->reservation) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult finish(const struct attempt *attempt, CUresult result, const CUdeviceptr *pointer,
                       uint64_t bytes) {
    if (result == CUDA_SUCCESS && bytes)
        account_settle_allocation(attempt->reservation, attempt->context, *pointer, bytes);
    else
        account_cancel(attempt->reservation);
    return result;
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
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
        account_cancel(attempt.reservation);
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
    if (!account_open()) return CUDA(cuMemFree_v2, pointer);
    struct release release = account_begin_free(pointer);
    CUresult result = CUDA(cuMemFree_v2, pointer);
    account_end_free(release, result == CUDA_SUCCESS);
    return result;
}
