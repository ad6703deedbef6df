/* Exports CUDA's names as TensorFlow does: each loads the driver at its first call. */
#include <dlfcn.h>
#include <stddef.h>

#define STUB(name, parameters, ...)                                                                \
    int name parameters {                                                                          \
        void *driver = dlopen("libcuda.so.1", RTLD_LAZY);                                          \
        __typeof__(&name) real = driver ? dlsym(driver, #name) : NULL;                             \
        return real ? real(__VA_ARGS__) : 303;                                                     \
    }

STUB(cuInit, (unsigned flags), flags)
STUB(cuDevicePrimaryCtxRetain, (void **context, int device), context, device)
STUB(cuCtxSetCurrent, (void *context), context)
STUB(cuMemAlloc_v2, (void **pointer, size_t bytes), pointer, bytes)

int start_and_allocate(size_t bytes) {
    void *made;
    return cuInit(0) ?: cuDevicePrimaryCtxRetain(&made, 0) ?: cuCtxSetCurrent(made)
                     ?: cuMemAlloc_v2(&made, bytes);
}
