/* What limiter_cost.py times. Usage: limiter_cost CASE LIVE_ALLOCATIONS
 *
 * It prints `ready`, and then for each line of input the nanoseconds that a call took, by the
 * thread's own processor time, so that waiting for a core is not in the figure. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cuda_types.h"

#include "cuda_calls.h"

#define CALLS 50000
#define PAGE (2 << 20)
#define CHECK(call) ((call) ? (fprintf(stderr, "%s failed\n", #call), exit(1)) : (void)0)

static CUfunction kernel;
static CUdeviceptr *live;
static int live_count;

static void allocate_and_free(void) {
    CUdeviceptr pointer;
    CHECK(cuMemAlloc_v2(&pointer, PAGE));
    CHECK(cuMemFree_v2(pointer));
}

static void small(void) {
    CUdeviceptr pointer;
    CHECK(cuMemAlloc_v2(&pointer, 512));
    CHECK(cuMemFree_v2(pointer));
}

/* The hardest case for a table: no entry is in the processor's cache. */
static void replace_at_random(void) {
    static unsigned chance = 1;
    CUdeviceptr *victim =
        &live[((chance = chance * 1664525 + 1013904223) >> 8) % (unsigned)live_count];
    CHECK(cuMemFree_v2(*victim));
    CHECK(cuMemAlloc_v2(victim, PAGE));
}

static void pooled(void) {
    CUdeviceptr pointer;
    CHECK(cuMemAllocAsync(&pointer, PAGE, NULL));
    CHECK(cuMemFreeAsync(pointer, NULL));
}

static void launch(void) { CHECK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL)); }

static double processor_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void *idle(void *unused) { return pause(), unused; }

int main(int count, char **arguments) {
    CHECK(count != 3);
    CUcontext context;
    CUmodule module;
    CHECK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    const char *name = arguments[1];
    if (strcmp(name, "start") == 0) return puts("ready"), fflush(stdout), getchar() == 0;

    /* Real CUDA programs have threads, and the C library's locks are cheaper without any. */
    pthread_create(&(pthread_t){0}, NULL, idle, NULL);
    CHECK(cuModuleLoadData(&module, "") || cuModuleGetFunction(&kernel, module, "empty"));
    live = calloc((size_t)(live_count = atoi(arguments[2])), sizeof *live);
    for (int at = 0; at < live_count; at++) CHECK(cuMemAlloc_v2(&live[at], PAGE));
    void (*call)(void) = !strcmp(name, "launch")    ? launch
                         : !strcmp(name, "small")   ? small
                         : !strcmp(name, "replace") ? replace_at_random
                         : !strcmp(name, "pooled")  ? pooled
                                                    : allocate_and_free;
    call();
    for (puts("ready"); fflush(stdout), getchar() != EOF;) {
        double start = processor_time();
        for (int done = 0; done < CALLS; done++) call();
        printf("%.1f\n", (processor_time() - start) / CALLS);
    }
    return 0;
}
