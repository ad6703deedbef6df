/* Kernel launches. */
#include "compute/throttle.h"
#include "files/usage_file.h"
#include "compute/watcher.h"
#include "hooks/launch.h"
#include "process/devices.h"

struct launch launch_begin(const void *kernel, CUstream stream) {
    struct launch launch = {
        .kernel = kernel, .stream = stream, .runs = account_open() && !is_capturing(stream)};
    struct place place;
    limits_refresh();
    if (launch.runs) watcher_start();
    if (launch.runs && (limits()->any_share || watcher_any_contested()) &&
        place_of_stream(stream, &place) == CUDA_SUCCESS && place.card != NOT_GRANTED &&
        (limits()->cards[place.card].share || watcher_is_contested(place.card))) {
        launch.card = place.card;
        launch.timing = throttle(&place, kernel, stream);
    }
    return launch;
}

CUresult launch_end(const struct launch *launch, CUresult result) {
    if (launch->timing)
        timing_end(launch->card, launch->timing, launch->stream, result == CUDA_SUCCESS);
    if (launch->runs && result == CUDA_SUCCESS)
        note_launch(launch->kernel, !launch->allocates && !watcher_any_contested());
    else
        account_doubt_all();
    return result;
}

/* The routine case is a jump to the driver, so the rest is kept out of its function. */
#define LAUNCH_HOOK(name, kernel, stream, parameters, ...)                                         \
    static RARE CUresult watched_##name parameters {                                               \
        struct launch launch = launch_begin(kernel, stream);                                       \
        return launch_end(&launch, CUDA(name, __VA_ARGS__));                                       \
    }                                                                                              \
    TIMED CUresult name parameters {                                                               \
        usage_count_work();                                                                        \
        return is_routine(kernel) ? CUDA(name, __VA_ARGS__) : watched_##name(__VA_ARGS__);         \
    }

#define SHAPE grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes

#define STREAM_LAUNCH_HOOKS(name, stream, parameters, ...)                                         \
    LAUNCH_HOOK(name, function, stream, parameters, __VA_ARGS__)                                   \
    LAUNCH_HOOK(name##_ptsz, function, per_thread(stream), parameters, __VA_ARGS__)

STREAM_LAUNCH_HOOKS(cuLaunchKernel, stream,
                    (CUfunction function, LAUNCH_SHAPE, CUstream stream, void **arguments,
                     void **extra),
                    function, SHAPE, stream, arguments, extra)
STREAM_LAUNCH_HOOKS(cuLaunchKernelEx, config ? config->hStream : NULL,
                    (const CUlaunchConfig *config, CUfunction function, void **arguments,
                     void **extra),
                    config, function, arguments, extra)
STREAM_LAUNCH_HOOKS(cuLaunchCooperativeKernel, stream,
                    (CUfunction function, LAUNCH_SHAPE, CUstream stream, void **arguments),
                    function, SHAPE, stream, arguments)
LAUNCH_HOOK(cuLaunch, function, NULL, (CUfunction function), function)
LAUNCH_HOOK(cuLaunchGrid, function, NULL, (CUfunction function, int width, int height), function,
            width, height)
LAUNCH_HOOK(cuLaunchGridAsync, function, stream,
            (CUfunction function, int width, int height, CUstream stream), function, width, height,
            stream)

CUresult cuLaunchCooperativeKernelMultiDevice(CUDA_LAUNCH_PARAMS *parts, unsigned count,
                                              unsigned flags) {
    struct launch launches[MOST_CARDS];
    if (!parts || count > MOST_CARDS) return CUDA_ERROR_INVALID_VALUE;
    usage_count_work();
    for (unsigned at = 0; at < count; at++)
        launches[at] = launch_begin(parts[at].function, parts[at].hStream);
    CUresult result = CUDA(cuLaunchCooperativeKernelMultiDevice, parts, count, flags);
    for (unsigned at = 0; at < count; at++) launch_end(&launches[at], result);
    return result;
}
