/* Contexts. Each takes memory on its card, and takes its allocations with it when it ends. */
#include <stdlib.h>

#include "driver.h"

#define STACK_DEPTH 64

static struct CUctx_st primaries[SIM_MOST_CARDS];
static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;

static CUresult activate(CUcontext context, CUdevice device) {
    TRY(device_card(device, &context->card));
    if (context->active) return CUDA_SUCCESS;
    if (!sim_take(context->card, SIM_DEVICE, sim_machine()->context_bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    context->device = device;
    context->active = true;
    return CUDA_SUCCESS;
}

static void deactivate(CUcontext context) {
    if (!context->active) return;
    free_allocations(context);
    sim_give_back(context->card, SIM_DEVICE, sim_machine()->context_bytes);
    context->active = false;
}

CUresult current_context(CUcontext *context) {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    *context = stack[depth - 1];
    return (*context)->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUresult primary_of(CUdevice device, CUcontext *context) {
    const struct sim_card *card;
    TRY(device_card(device, &card));
    *context = &primaries[device];
    (*context)->primary = true;
    return CUDA_SUCCESS;
}

static CUresult retain(CUcontext *out, CUdevice device) {
    CUcontext context;
    TRY(primary_of(device, &context));
    if (!out) return CUDA_ERROR_INVALID_VALUE;
    TRY(activate(context, device));
    context->references++;
    *out = context;
    return CUDA_SUCCESS;
}

static CUresult release(CUdevice device) {
    CUcontext context;
    TRY(primary_of(device, &context));
    if (!context->references) return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->references == 0) deactivate(context);
    return CUDA_SUCCESS;
}

/* A reset frees everything but leaves the references, which their holders must still release. */
static CUresult reset(CUdevice device) {
    CUcontext context;
    TRY(primary_of(device, &context));
    deactivate(context);
    return CUDA_SUCCESS;
}

static CUresult primary_state(CUdevice device, unsigned *flags, int *active) {
    CUcontext context;
    TRY(primary_of(device, &context));
    if (!flags || !active) return CUDA_ERROR_INVALID_VALUE;
    *flags = 0;
    *active = context->active;
    return CUDA_SUCCESS;
}

static CUresult create(CUcontext *out, CUdevice device) {
    if (!out || depth == STACK_DEPTH) return CUDA_ERROR_INVALID_VALUE;
    CUcontext context = calloc(1, sizeof *context);
    CUresult result = context ? activate(context, device) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS)
        *out = stack[depth++] = context;
    else
        free(context);
    return result;
}

/* The struct is never freed: other threads may have it current, and must get an error. */
static CUresult destroy(CUcontext context) {
    if (!context) return CUDA_ERROR_INVALID_VALUE;
    if (context->primary || !context->active) return CUDA_ERROR_INVALID_CONTEXT;
    deactivate(context);
    if (depth && stack[depth - 1] == context) depth--;
    return CUDA_SUCCESS;
}

static CUresult current_device(CUdevice *device) {
    CUcontext context;
    TRY(current_context(&context));
    if (!device) return CUDA_ERROR_INVALID_VALUE;
    *device = context->device;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    RETURN_LOCKED(retain(context, device));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { RETURN_LOCKED(release(device)); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { RETURN_LOCKED(release(device)); }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { RETURN_LOCKED(reset(device)); }
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) { RETURN_LOCKED(reset(device)); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    RETURN_LOCKED(primary_state(device, flags, active));
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    (void)flags;
    RETURN_LOCKED(create(context, device));
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinity, int count,
                        unsigned flags, CUdevice device) {
    (void)affinity, (void)count, (void)flags;
    RETURN_LOCKED(create(context, device));
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    (void)parameters, (void)flags;
    RETURN_LOCKED(create(context, device));
}

CUresult cuCtxDestroy(CUcontext context) { RETURN_LOCKED(destroy(context)); }
CUresult cuCtxDestroy_v2(CUcontext context) { RETURN_LOCKED(destroy(context)); }
CUresult cuCtxGetDevice(CUdevice *device) { RETURN_LOCKED(current_device(device)); }

CUresult cuCtxSynchronize(void) {
    CUcontext context;
    RETURN_LOCKED(current_context(&context));
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    TRY(check_initialized());
    if (!context) return CUDA_ERROR_INVALID_VALUE;
    *context = depth ? stack[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    TRY(check_initialized());
    if (depth) depth--;
    if (context) stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    TRY(check_initialized());
    if (!context || depth == STACK_DEPTH) return CUDA_ERROR_INVALID_VALUE;
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    TRY(check_initialized());
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}
