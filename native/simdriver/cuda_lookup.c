/* Finding calls by name and CUDA version, and naming errors. */
#include <string.h>

#include "driver.h"

/* Each name's newest version comes first. */
static const struct {
    const char *name;
    int since;
    void *function;
} calls[] = {
#define CALL(name, suffix, since) {#name, since, (void *)name##suffix}
    CALL(cuInit, , 2000),
    CALL(cuDriverGetVersion, , 2020),
    CALL(cuGetErrorName, , 6000),
    CALL(cuGetErrorString, , 6000),
    CALL(cuGetProcAddress, _v2, 12000),
    CALL(cuGetProcAddress, , 11030),
    CALL(cuDeviceGetCount, , 2000),
    CALL(cuDeviceGet, , 2000),
    CALL(cuDeviceGetName, , 2000),
    CALL(cuDeviceGetUuid, _v2, 11040),
    CALL(cuDeviceGetUuid, , 9020),
    CALL(cuDeviceGetPCIBusId, , 4010),
    CALL(cuDeviceTotalMem, _v2, 3020),
    CALL(cuDevicePrimaryCtxRetain, , 7000),
    CALL(cuDevicePrimaryCtxRelease, _v2, 11000),
    CALL(cuDevicePrimaryCtxRelease, , 7000),
    CALL(cuDevicePrimaryCtxReset, _v2, 11000),
    CALL(cuDevicePrimaryCtxReset, , 7000),
    CALL(cuDevicePrimaryCtxGetState, , 7000),
    CALL(cuCtxCreate, _v4, 12050),
    CALL(cuCtxCreate, _v3, 11040),
    CALL(cuCtxCreate, _v2, 3020),
    CALL(cuCtxDestroy, _v2, 4000),
    CALL(cuCtxDestroy, , 2000),
    CALL(cuCtxGetCurrent, , 4000),
    CALL(cuCtxSetCurrent, , 4000),
    CALL(cuCtxPushCurrent, _v2, 4000),
    CALL(cuCtxPopCurrent, _v2, 4000),
    /* CUDA 13 gave these two a context argument, which is not simulated. */
    {"cuCtxGetDevice", 13000, NULL},
    CALL(cuCtxGetDevice, , 2000),
    {"cuCtxSynchronize", 13000, NULL},
    CALL(cuCtxSynchronize, , 2000),
    CALL(cuMemAlloc, _v2, 3020),
    CALL(cuMemAllocManaged, , 6000),
    CALL(cuMemAllocPitch, _v2, 3020),
    CALL(cuMemFree, _v2, 3020),
    CALL(cuMemGetInfo, _v2, 3020),
    CALL(cuMemcpyHtoD, _v2, 3020),
    CALL(cuMemcpyDtoH, _v2, 3020),
};

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    (void)flags;
    if (!symbol || !function || version > SIM_CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
    CUdriverProcAddressQueryResult outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    *function = NULL;
    for (size_t at = 0; at < sizeof calls / sizeof *calls; at++) {
        if (strcmp(calls[at].name, symbol) != 0) continue;
        outcome = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        if (calls[at].since > version) continue;
        *function = calls[at].function;
        outcome = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
        break;
    }
    if (status) *status = outcome;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags) {
    TRY(cuGetProcAddress_v2(symbol, function, version, flags, NULL));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static const struct {
    CUresult error;
    const char *words[2];
} errors[] = {
#define NAMED(error, text) {error, {#error, text}}
    NAMED(CUDA_SUCCESS, "no error"),
    NAMED(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    NAMED(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    NAMED(CUDA_ERROR_NOT_INITIALIZED, "not initialized"),
    NAMED(CUDA_ERROR_NO_DEVICE, "no device"),
    NAMED(CUDA_ERROR_INVALID_DEVICE, "invalid device"),
    NAMED(CUDA_ERROR_INVALID_CONTEXT, "invalid context"),
    NAMED(CUDA_ERROR_NOT_FOUND, "symbol not found"),
    NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    NAMED(CUDA_ERROR_NOT_PERMITTED, "not permitted"),
    NAMED(CUDA_ERROR_NOT_SUPPORTED, "not supported"),
};

static CUresult describe(CUresult error, int which, const char **words) {
    if (!words) return CUDA_ERROR_INVALID_VALUE;
    *words = NULL;
    for (size_t at = 0; at < sizeof errors / sizeof *errors; at++)
        if (errors[at].error == error) *words = errors[at].words[which];
    return *words ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char **name) { return describe(error, 0, name); }
CUresult cuGetErrorString(CUresult error, const char **text) { return describe(error, 1, text); }
