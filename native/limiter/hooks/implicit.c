/* Calls that take or free memory without saying how much. They are never refused: each raises a
 * doubt, and if the workload has then grown past its limit, its next allocation is refused. */
#include "compute/timing.h"
#include "memory/first_use.h"

static CUresult doubted(CUresult result) {
    account_doubt_all();
    return result;
}

static CUresult unloaded(CUresult result) {
    forget_uses(NULL);
    timing_forget_kernel(NULL);
    return doubted(result);
}

/* Programs repeat these before every launch. */
static CUresult looked_up(CUresult result, const void *handle_place) {
    if (result == CUDA_SUCCESS) note_lookup(*(void *const *)handle_place);
    return result;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    return doubted(CUDA(cuCtxSetLimit, limit, value));
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    return doubted(CUDA(cuCtxEnablePeerAccess, peer, flags));
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    return doubted(CUDA(cuCtxDisablePeerAccess, peer));
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return doubted(CUDA(cuModuleLoad, module, path));
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return doubted(CUDA(cuModuleLoadData, module, image));
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count,
                            CUjit_option *options, void **values) {
    return doubted(CUDA(cuModuleLoadDataEx, module, image, count, options, values));
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
    return doubted(CUDA(cuModuleLoadFatBinary, module, image));
}

CUresult cuModuleGetGlobal_v2(CUdeviceptr *pointer, size_t *bytes, CUmodule module,
                              const char *name) {
    return doubted(CUDA(cuModuleGetGlobal_v2, pointer, bytes, module, name));
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options,
                           void **jit_values, unsigned jit_count, CUlibraryOption *options,
                           void **values, unsigned count) {
    return doubted(CUDA(cuLibraryLoadData, library, image, jit_options, jit_values, jit_count,
                        options, values, count));
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options,
                               void **jit_values, unsigned jit_count, CUlibraryOption *options,
                               void **values, unsigned count) {
    return doubted(CUDA(cuLibraryLoadFromFile, library, path, jit_options, jit_values, jit_count,
                        options, values, count));
}

CUresult cuLibraryGetGlobal(CUdeviceptr *pointer, size_t *bytes, CUlibrary library,
                            const char *name) {
    return doubted(CUDA(cuLibraryGetGlobal, pointer, bytes, library, name));
}

CUresult cuLibraryGetManaged(CUdeviceptr *pointer, size_t *bytes, CUlibrary library,
                             const char *name) {
    return doubted(CUDA(cuLibraryGetManaged, pointer, bytes, library, name));
}

CUresult cuLibraryGetUnifiedFunction(void **function, CUlibrary library, const char *name) {
    return doubted(CUDA(cuLibraryGetUnifiedFunction, function, library, name));
}

CUresult cuFuncLoad(CUfunction function) { return doubted(CUDA(cuFuncLoad, function)); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return looked_up(CUDA(cuModuleGetFunction, function, module, name), function);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    return looked_up(CUDA(cuKernelGetFunction, function, kernel), function);
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    return looked_up(CUDA(cuLibraryGetModule, module, library), module);
}

CUresult cuModuleUnload(CUmodule module) { return unloaded(CUDA(cuModuleUnload, module)); }
CUresult cuLibraryUnload(CUlibrary library) { return unloaded(CUDA(cuLibraryUnload, library)); }
