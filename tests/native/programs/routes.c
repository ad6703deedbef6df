/* Reaches the driver by linking, dlsym and cuGetProcAddress, from several threads. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "cuda_types.h"

#include "cuda_calls.h"

#define MIB (1ull << 20)

typedef CUresult allocate_function(CUdeviceptr *, size_t);

static CUcontext context;

static void *churn(void *unused) {
    CUdeviceptr held[64] = {0};
    size_t free_bytes, total;
    cuCtxSetCurrent(context);
    for (unsigned round = 0; round < 3000; round++) {
        CUdeviceptr *pointer = &held[round * 7 % 64];
        cuMemFree_v2(*pointer);
        if (cuMemAlloc_v2(pointer, round % 3 ? round * 3000 + 1 : 100) != CUDA_SUCCESS) *pointer = 0;
        if (round % 50 == 0) cuMemGetInfo_v2(&free_bytes, &total);
    }
    for (int at = 0; at < 64; at++) cuMemFree_v2(held[at]);
    return unused;
}

static void try_route(const char *route, void *function) {
    CUdeviceptr pointer = 0;
    CUresult large = ((allocate_function *)function)(&pointer, 2000 * MIB);
    CUresult small = ((allocate_function *)function)(&pointer, 100 * MIB);
    printf("%s %d %d\n", route, large, small);
    cuMemFree_v2(pointer);
}

int main(void) {
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    void *library = dlopen("libcuda.so.1", RTLD_NOW), *found;
    try_route("linked", cuMemAlloc_v2);
    try_route("handle", dlsym(library, "cuMemAlloc_v2"));
    try_route("default", dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
    try_route("next", dlsym(RTLD_NEXT, "cuMemAlloc_v2"));
    cuGetProcAddress("cuMemAlloc", &found, 11030, 0);
    try_route("lookup", found);
    /* libcudart asks the lookup for itself, and uses the answer from then on. */
    __typeof__(&cuGetProcAddress_v2) lookup = dlsym(library, "cuGetProcAddress_v2");
    lookup("cuGetProcAddress", &found, 12000, 0, NULL);
    ((__typeof__(lookup))found)("cuMemAlloc", &found, 12000, 0, NULL);
    try_route("lookup-of-lookup", found);

    pthread_t threads[4];
    for (int at = 0; at < 4; at++) pthread_create(&threads[at], NULL, churn, NULL);
    for (int at = 0; at < 4; at++) pthread_join(threads[at], NULL);
    size_t free_bytes, total;
    cuMemGetInfo_v2(&free_bytes, &total);
    printf("used %llu\n", (total - free_bytes) / MIB);
    return 0;
}
