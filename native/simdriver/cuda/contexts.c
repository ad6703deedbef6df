/* Contexts. Each takes memory on its card, and takes its allocations with it when it ends. */
#include <stdlib.h>

#include "cuda/driver.h"

#define STACK_DEPTH 64
#define GREEN_CONTEXT_BYTES (8 * SIM_MIB)

static struct CUctx_st primaries[SIM_MOST_CARDS];
static _Thread_local CUcontext stack[STACK_DEPTH];
static _Thread_local int depth;

static CUresult activate(CUcontext context, CUdevice device) {
    if (context->active) return CUDA_SUCCESS;
    TRY(device_card(device, &context->card));
    if (sim_machine()->context_ns) sim_sleep(sim_machine()->context_ns);
    if (!sim_take(context->card, SIM_DEVICE, sim_machine()->context_bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;
    context->device = device;
    context->active = true;
    return CUDA_SUCCESS;
}

static void deactivate(CUcontext context) {
    if (!context->active) return;
    free_allocations(context);
    sim_give_back(context->card, SIM_DEVICE, sim_machine()->context_bytes + context->held);
    context->held = context->local_memory = context->heap = context->peer_mappings = 0;
    context->active = false;
    context->life++;
}

CUresult resize(CUcontext context, uint64_t *area, uint64_t bytes) {
    if (bytes > LARGEST) return CUDA_ERROR_OUT_OF_MEMORY;
    bytes = round_up(bytes, PAGE);
    if (bytes < *area) sim_give_back(context->card, SIM_DEVICE, *area - bytes);
    if (bytes > *area && !sim_take(context->card, SIM_DEVICE, bytes - *area))
        return CUDA_ERROR_OUT_OF_MEMORY;
    context->held += bytes - *area;
    *area = bytes;
    return CUDA_SUCCESS;
}

bool is_alive(const struct owned *owned) {
    return owned->context && owned->life == owned->context->life;
}

CUresult own(struct owned *owned, CUcontext context, uint64_t more_bytes) {
    struct owned grown = is_alive(owned) ? *owned : (struct owned){context, context->life, 0};
    TRY(resize(context, &grown.bytes, grown.bytes + more_bytes));
    *owned = grown;
    return CUDA_SUCCESS;
}

void disown(struct owned *owned) {
    if (is_alive(owned)) resize(owned->context, &owned->bytes, 0);
    owned->context = NULL;
}

CUresult current_context(CUcontext *context) {
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
    *context = current_green() ? current_green()->memory.context : stack[depth - 1];
    return *context && (*context)->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUgreenCtx current_green(void) { return depth ? stack[depth - 1]->green : NULL; }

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

static CUresult set_limit(CUlimit limit, size_t value) {
    CUcontext context;
    TRY(current_context(&context));
    REQUIRE(value <= LARGEST);
    if (limit == CU_LIMIT_MALLOC_HEAP_SIZE) return resize(context, &context->heap, value);
    if (limit != CU_LIMIT_STACK_SIZE) return CUDA_SUCCESS;
    return resize(context, &context->local_memory, value * RESIDENT_THREADS);
}

static CUresult set_peer_access(CUcontext peer, bool enabled) {
    CUcontext context;
    TRY(current_context(&context));
    if (!peer || !peer->active) return CUDA_ERROR_INVALID_CONTEXT;
    if (peer->card == context->card) return CUDA_ERROR_INVALID_DEVICE;
    return resize(context, &context->peer_mappings, enabled ? 2 * PAGE : 0);
}

static CUresult create_green(CUgreenCtx *out, CUdevice device) {
    CUcontext primary;
    struct owned memory = {0};
    REQUIRE(out);
    TRY(retain(&primary, device));
    CUresult result = own(&memory, primary, GREEN_CONTEXT_BYTES);
    if (result != CUDA_SUCCESS) return release(device), result;
    *out = allocate_zeroed(sizeof **out);
    **out = (struct CUgreenCtx_st){memory, {.device = device, .green = *out}};
    return CUDA_SUCCESS;
}

static CUresult destroy_green(CUgreenCtx green) {
    REQUIRE(green && green->memory.context);
    disown(&green->memory);
    return release(green->handle.device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return LOCKED(retain(context, device));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return LOCKED(release(device)); }
CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) { return LOCKED(release(device)); }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return LOCKED(reset(device)); }
CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) { return LOCKED(reset(device)); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return LOCKED(primary_state(device, flags, active));
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned flags, CUdevice device) {
    (void)flags;
    return LOCKED(create(context, device));
}

SAME_AS(cuCtxCreate, cuCtxCreate_v2, (CUcontext * context, unsigned flags, CUdevice device),
        context, flags, device)

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinity, int count,
                        unsigned flags, CUdevice device) {
    (void)affinity, (void)count, (void)flags;
    return LOCKED(create(context, device));
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                        CUdevice device) {
    (void)parameters, (void)flags;
    return LOCKED(create(context, device));
}

CUresult cuCtxDestroy(CUcontext context) { return LOCKED(destroy(context)); }
CUresult cuCtxDestroy_v2(CUcontext context) { return LOCKED(destroy(context)); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return LOCKED(set_limit(limit, value)); }
CUresult cuCtxDisablePeerAccess(CUcontext peer) { return LOCKED(set_peer_access(peer, false)); }

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    REQUIRE(!flags);
    return LOCKED(set_peer_access(peer, true));
}

/* A card's multiprocessors are not simulated, so all descriptions of them are alike. */
CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *resource, CUdevResourceType type) {
    const struct sim_card *card;
    REQUIRE(resource && type == CU_DEV_RESOURCE_TYPE_SM);
    return device_card(device, &card);
}

CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *description, CUdevResource *resources,
                                   unsigned count) {
    REQUIRE(description && resources && count);
    *description = (CUdevResourceDesc)primaries;
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUgreenCtx *green, CUdevResourceDesc description, CUdevice device,
                          unsigned flags) {
    REQUIRE(description && flags <= 1);
    return LOCKED(create_green(green, device));
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) { return LOCKED(destroy_green(green)); }

CUresult cuCtxFromGreenCtx(CUcontext *context, CUgreenCtx green) {
    REQUIRE(context && green);
    *context = &green->handle;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
    TRY(check_initialized());
    if (!context) TRY(current_context(&context));
    REQUIRE(device);
    *device = context->device;
    return CUDA_SUCCESS;
}

SAME_AS(cuCtxGetDevice, cuCtxGetDevice_v2, (CUdevice * device), device, NULL)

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
