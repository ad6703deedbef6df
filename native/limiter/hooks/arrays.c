/* Arrays. Only the driver knows their layout, so we reserve an estimate, measure afterwards, and
 * destroy one that turns out not to fit. */
#include "memory/holdings.h"
#include "memory/pools.h"
#include "process/devices.h"

#define USUAL_ROW_STEP 64
#define MOST_LEVELS 32

struct attempt {
    struct reservation reservation;
    CUcontext context;
    uint64_t estimate;
};

/* Video and compressed formats pack their channels, so a byte an element is a floor for most. */
static unsigned element_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    switch (shape->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8: return shape->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF: return 2 * shape->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT: return 4 * shape->NumChannels;
    }
    enum { FIRST_NORMALISED = 0xc0, LAST_NORMALISED = 0xcb };
    unsigned format = shape->Format;
    if (format < FIRST_NORMALISED || format > LAST_NORMALISED) return 1;
    /* These run through 1, 2 and 4 channels, of 8 bits and then of 16, twice over. */
    return 1u << ((format - FIRST_NORMALISED) % 3 + (format - FIRST_NORMALISED) / 3 % 2);
}

static double side(size_t length, unsigned level) {
    return length >> level ? (double)(length >> level) : 1;
}

static uint64_t estimate(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels) {
    if (shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) return 0;
    bool layers = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    double bytes = 0;
    for (unsigned level = 0; level < (levels ? levels : 1) && level < MOST_LEVELS; level++) {
        double row = side(shape->Width, level) * element_bytes(shape);
        bytes += (row > USUAL_ROW_STEP ? row : USUAL_ROW_STEP) * side(shape->Height, level) *
                 side(shape->Depth, layers ? 0 : level);
    }
    return bytes > (double)LARGEST ? 2 * LARGEST : (uint64_t)bytes;
}

static CUresult begin(struct attempt *attempt, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                      unsigned levels) {
    struct place place;
    CUresult result = current_place(&place);
    if (result != CUDA_SUCCESS) return result;
    if (!shape) return CUDA_ERROR_INVALID_VALUE;
    uint64_t bytes = estimate(shape, levels);
    *attempt = (struct attempt){
        {place.card, DEVICE_MEMORY, round_up(bytes, DRIVER_PAGE)}, place.context, bytes};
    return reserve_or_trim(&attempt->reservation) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult destroy(void *array, bool mipmapped) {
    struct release release;
    bool known = holdings_begin_release(ARRAY, (uintptr_t)array, &release);
    CUresult result =
        mipmapped ? CUDA(cuMipmappedArrayDestroy, array) : CUDA(cuArrayDestroy, array);
    if (!known) return result;
    account_doubt(release.holding.card);
    holdings_end_release(&release, result == CUDA_SUCCESS);
    return result;
}

static CUresult finish(const struct attempt *attempt, CUresult result, void **array,
                       bool mipmapped) {
    if (result != CUDA_SUCCESS) {
        account_settle(&attempt->reservation, 0);
        return result;
    }
    account_doubt(attempt->reservation.card);
    holdings_add(ARRAY, &attempt->reservation, attempt->context, (uintptr_t)*array,
                 attempt->estimate);
    if (account_check(attempt->reservation.card)) return CUDA_SUCCESS;
    destroy(*array, mipmapped);
    *array = NULL;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape) {
    if (!shape) return CUDA(cuArrayCreate_v2, array, shape);
    struct attempt attempt;
    CUDA_ARRAY3D_DESCRIPTOR flat = {shape->Width,  shape->Height,      0,
                                    shape->Format, shape->NumChannels, 0};
    CUresult result = begin(&attempt, &flat, 1);
    if (result != CUDA_SUCCESS) return result;
    return finish(&attempt, CUDA(cuArrayCreate_v2, array, shape), (void **)array, false);
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape) {
    struct attempt attempt;
    CUresult result = begin(&attempt, shape, 1);
    if (result != CUDA_SUCCESS) return result;
    return finish(&attempt, CUDA(cuArray3DCreate_v2, array, shape), (void **)array, false);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels) {
    struct attempt attempt;
    CUresult result = begin(&attempt, shape, levels);
    if (result != CUDA_SUCCESS) return result;
    return finish(&attempt, CUDA(cuMipmappedArrayCreate, array, shape, levels), (void **)array,
                  true);
}

CUresult cuArrayDestroy(CUarray array) { return destroy(array, false); }
CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return destroy(array, true); }
