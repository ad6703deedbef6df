/* Streams, their capture into graphs, and events. A process's streams on a card run in turn. */
#include <stdlib.h>

#include "cuda/driver.h"

#define DISABLE_TIMING 2

struct CUstream_st {
    struct owned owner;
    CUgreenCtx green;
    CUgraph _Atomic capture;
    bool global;
    unsigned spoilings_before;
};

struct CUevent_st {
    struct owned owner;
    CUgreenCtx green;
    bool timed, recorded;
    struct mark mark;
};

static _Atomic unsigned global_captures, spoilings;
static _Thread_local CUstreamCaptureMode thread_mode;

static bool is_default(CUstream stream) {
    return (uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD;
}

CUresult stream_context(CUstream stream, CUcontext *context) {
    TRY(check_initialized());
    if (is_default(stream)) return current_context(context);
    *context = stream->owner.context;
    return is_alive(&stream->owner) ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static CUgreenCtx green_of(CUstream stream) {
    return is_default(stream) ? current_green() : stream->green;
}

CUgraph capture_of(CUstream stream) { return is_default(stream) ? NULL : stream->capture; }

static CUresult spoil_captures(void) {
    spoilings++;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult check_allowed_during_capture(void) {
    return global_captures && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? spoil_captures()
                                                                           : CUDA_SUCCESS;
}

static CUresult wait_for(const struct sim_card *card, struct mark *mark) {
    for (uint64_t remaining; (remaining = engine_time_to(card, mark));) sim_sleep(remaining);
    return LOCKED((shrink_pools(), release_unshared(), CUDA_SUCCESS));
}

static CUresult end_of(CUstream stream, CUcontext *context, struct mark *mark) {
    TRY(stream_context(stream, context));
    if (capture_of(stream)) return spoil_captures();
    TRY(check_allowed_during_capture());
    *mark = engine_mark((*context)->card);
    return CUDA_SUCCESS;
}

static CUresult new_owned(void *out, size_t bytes) {
    CUcontext context;
    TRY(check_initialized());
    TRY(current_context(&context));
    REQUIRE(out);
    *(*(struct owned **)out = allocate_zeroed(bytes)) = (struct owned){context, context->life, 0};
    return CUDA_SUCCESS;
}

/* The real driver has freed what belonged to a context that is gone, so using it is a crash. */
static CUresult check_event(CUevent event) {
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    if (!is_alive(&event->owner) || (event->green && !event->green->memory.context)) abort();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    REQUIRE(flags <= 1);
    TRY(new_owned(stream, sizeof **stream));
    (*stream)->green = current_green();
    return CUDA_SUCCESS;
}

CUresult cuGreenCtxStreamCreate(CUstream *stream, CUgreenCtx green, unsigned flags, int priority) {
    (void)priority;
    REQUIRE(green && flags == 1);
    TRY(cuCtxPushCurrent_v2(&green->handle));
    CUresult result = cuStreamCreate(stream, flags);
    cuCtxPopCurrent_v2(NULL);
    return result;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    if (is_default(stream)) return CUDA_ERROR_INVALID_HANDLE;
    free(stream);
    return CUDA_SUCCESS;
}

/* As on CUDA 12. */
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    REQUIRE(context);
    return green_of(stream) ? CUDA_ERROR_NOT_SUPPORTED : stream_context(stream, context);
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext *context, CUgreenCtx *green) {
    REQUIRE(context && green);
    *green = green_of(stream);
    return stream_context(stream, context);
}

CUresult cuStreamQuery(CUstream stream) {
    CUcontext context;
    struct mark mark;
    TRY(end_of(stream, &context, &mark));
    return mark.time ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
    CUcontext context;
    struct mark mark;
    TRY(end_of(stream, &context, &mark));
    return wait_for(context->card, &mark);
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
    if (!context) return cuStreamSynchronize(NULL);
    struct CUstream_st any = {.owner = {context, context->life, 0}};
    return cuStreamSynchronize(&any);
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    CUgraph graph;
    if (is_default(stream) || stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    TRY(cuGraphCreate(&graph, 0));
    stream->spoilings_before = spoilings;
    global_captures += stream->global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    stream->capture = graph;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    REQUIRE(graph && capture_of(stream));
    *graph = stream->capture;
    stream->capture = NULL;
    global_captures -= stream->global;
    if (stream->spoilings_before == spoilings) return CUDA_SUCCESS;
    cuGraphDestroy(*graph);
    *graph = NULL;
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    REQUIRE(status);
    *status = !capture_of(stream)                     ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream->spoilings_before == spoilings ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                      : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return check_initialized();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    REQUIRE(mode);
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    TRY(new_owned(event, sizeof **event));
    (*event)->green = current_green();
    (*event)->timed = !(flags & DISABLE_TIMING);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    TRY(check_event(event));
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    CUcontext context;
    TRY(check_event(event));
    TRY(stream_context(stream, &context));
    if (context != event->owner.context || green_of(stream) != event->green)
        return CUDA_ERROR_INVALID_HANDLE;
    event->recorded = !capture_of(stream);
    if (event->recorded) event->mark = engine_mark(context->card);
    return CUDA_SUCCESS;
}

static CUresult check_reached(CUevent event) {
    bool pending = event->recorded && engine_time_to(event->owner.context->card, &event->mark);
    return pending ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    TRY(check_event(event));
    TRY(check_allowed_during_capture());
    return check_reached(event);
}

CUresult cuEventSynchronize(CUevent event) {
    TRY(check_event(event));
    TRY(check_allowed_during_capture());
    return event->recorded ? wait_for(event->owner.context->card, &event->mark) : CUDA_SUCCESS;
}

/* Time on the clock, so other processes' turns on the card are in it. */
CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end) {
    REQUIRE(milliseconds);
    for (CUevent *event = (CUevent[]){start, end}, *past = event + 2; event < past; event++) {
        TRY(check_event(*event));
        if (!(*event)->timed || !(*event)->recorded) return CUDA_ERROR_INVALID_HANDLE;
        TRY(check_reached(*event));
    }
    *milliseconds = (float)((double)(int64_t)(end->mark.time - start->mark.time) / 1e6);
    return CUDA_SUCCESS;
}

SAME_AS(cuEventElapsedTime, cuEventElapsedTime_v2,
        (float *milliseconds, CUevent start, CUevent end), milliseconds, start, end)
