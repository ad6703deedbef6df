/* Races against the limiter, for limits of 1300 MiB on two cards and contexts of 600 MiB. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda_types.h"

#include "cuda_calls.h"

#define MIB (1ull << 20)

static atomic_bool finished;

static void use(CUdevice device) {
    CUcontext context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context)) exit(1);
}

static size_t used_mib(void) {
    size_t free_bytes, total;
    cuMemGetInfo_v2(&free_bytes, &total);
    return (total - free_bytes) / MIB;
}

static void meet(atomic_uint *arrivals) {
    unsigned both = (atomic_fetch_add(arrivals, 1) | 1) + 1;
    for (int spins = 0; *arrivals < both; spins++)
        if (spins > 20000) sched_yield();
}

/* Two processes reach for the last 100 MiB at the same instant. They must never both get it. */
static int last_block(void) {
    struct {
        atomic_uint arrivals, holders;
    } *shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = fork();
    use(0);
    int wrong = 0;
    for (int round = 0; round < 20000; round++) {
        CUdeviceptr pointer = 0;
        meet(&shared->arrivals);
        if (cuMemAlloc_v2(&pointer, 100 * MIB) == CUDA_SUCCESS) shared->holders++;
        meet(&shared->arrivals);
        wrong += shared->holders > 1;
        meet(&shared->arrivals);
        if (pointer) shared->holders--;
        cuMemFree_v2(pointer);
    }
    if (!child) _exit(0);
    wait(NULL);
    return wrong;
}

static void *churn(void *device) {
    use((CUdevice)(size_t)device);
    for (CUdeviceptr pointer; !finished;)
        if (cuMemAlloc_v2(&pointer, 100 * MIB) == CUDA_SUCCESS) cuMemFree_v2(pointer);
    return NULL;
}

/* A context is measured even though another thread keeps the driver busy. */
static int new_context(void) {
    int wrong = 0;
    for (int round = 0; round < 40; round++) {
        CUdeviceptr pointer;
        use(0);
        wrong += cuMemAlloc_v2(&pointer, 702 * MIB) == CUDA_SUCCESS;
        cuDevicePrimaryCtxRelease_v2(0);
    }
    return wrong;
}

/* A measurement in the middle of another thread's call must not skew the count. */
static int reports(void) {
    use(0);
    int wrong = 0;
    for (int round = 0; round < 20000; round++) {
        size_t used = used_mib();
        wrong += used != 600 && used != 700;
    }
    return wrong;
}

static int beside_churn(size_t device, int race(void)) {
    pthread_t thread;
    pthread_create(&thread, NULL, churn, (void *)device);
    usleep(50000);
    int wrong = race();
    finished = 1;
    pthread_join(thread, NULL);
    return wrong;
}

int main(int count, char **arguments) {
    const char *race = arguments[count - 1];
    int wrong = !strcmp(race, "last-block")    ? last_block()
                : !strcmp(race, "new-context") ? beside_churn(1, new_context)
                                               : beside_churn(0, reports);
    printf("%d wrong\n", wrong);
    return 0;
}
