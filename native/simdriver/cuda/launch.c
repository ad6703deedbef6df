/* Launches. They return at once, unless the queue is full. */
#include "cuda/driver.h"

#define QUEUE_LENGTH 1024

/* A mark after each half of the queue is enough to tell when the older half has been done. */
CUresult submit(CUcontext context, uint64_t nanoseconds) {
    static _Thread_local struct {
        unsigned launches;
        struct mark half;
    } queues[SIM_MOST_CARDS];
    if (!nanoseconds) return CUDA_SUCCESS;
    __typeof__(&queues[0]) queue = &queues[context->device];
    if (++queue->launches % (QUEUE_LENGTH / 2) == 0) {
        for (uint64_t remaining; queue->launches > QUEUE_LENGTH / 2 &&
                                 (remaining = engine_time_to(context->card, &queue->half));)
            sim_sleep(remaining);
        queue->half = engine_mark(context->card);
    }
    return engine_submit(context->card, nanoseconds) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult launch(CUfunction function, CUstream stream, void **parameters) {
    CUcontext context;
    uint64_t nanoseconds = 0;
    TRY(stream_context(stream, &context));
    TRY(LOCKED(prepare_kernel(function, context, parameters, &nanoseconds)));
    if (capture_of(stream))
        return LOCKED((add_kernel_node(capture_of(stream), nanoseconds), CUDA_SUCCESS));
    TRY(submit(context, nanoseconds));
    return launches_block ? cuStreamSynchronize(stream) : CUDA_SUCCESS;
}

#define SHAPE grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes

CUresult cuLaunchKernel(CUfunction function, LAUNCH_SHAPE, CUstream stream, void **parameters,
                        void **extra) {
    (void)shared_bytes, (void)extra;
    REQUIRE(grid_x && grid_y && grid_z && block_x && block_y && block_z);
    return launch(function, stream, parameters);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    (void)extra;
    REQUIRE(config);
    return launch(function, config->hStream, parameters);
}

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *launches, unsigned count,
                                              unsigned flags) {
    (void)flags;
    REQUIRE(launches);
    for (unsigned at = 0; at < count; at++)
        TRY(launch(launches[at].function, launches[at].hStream, launches[at].kernelParams));
    return CUDA_SUCCESS;
}

SAME_AS(cuLaunchKernel_ptsz, cuLaunchKernel,
        (CUfunction function, LAUNCH_SHAPE, CUstream stream, void **parameters, void **extra),
        function, SHAPE, OWN_STREAM(stream), parameters, extra)
SAME_AS(cuLaunchKernelEx_ptsz, cuLaunchKernelEx,
        (const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra),
        config, function, parameters, extra)
SAME_AS(cuLaunchCooperativeKernel, cuLaunchKernel,
        (CUfunction function, LAUNCH_SHAPE, CUstream stream, void **parameters), function, SHAPE,
        stream, parameters, NULL)
SAME_AS(cuLaunchCooperativeKernel_ptsz, cuLaunchKernel_ptsz,
        (CUfunction function, LAUNCH_SHAPE, CUstream stream, void **parameters), function, SHAPE,
        stream, parameters, NULL)
