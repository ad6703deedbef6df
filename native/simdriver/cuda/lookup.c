/* Finding calls by name and CUDA version, and naming errors. */
#include <string.h>

#include "cuda/driver.h"

/* Some clients look up all that they might call, and give up on a driver that lacks a name. */
static CUresult not_simulated(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* And some link it. The arguments are never read, so they are not declared. */
__attribute__((visibility("default"))) CUresult cuTensorMapEncodeTiled(void) {
    return not_simulated();
}

/* Each name's newest version comes first. */
static const struct {
    const char *name;
    int since;
    void *function, *per_thread;
} calls[] = {
#define CALL(name, suffix, since) {#name, since, (void *)name##suffix, NULL}
#define STREAM_CALL(name, since) {#name, since, (void *)name, (void *)name##_ptsz}
#define NOT_SIMULATED(name, since) {#name, since, (void *)not_simulated, NULL}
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
    CALL(cuDeviceGetAttribute, , 2000),
    CALL(cuDeviceComputeCapability, , 2000),
    CALL(cuDeviceGetByPCIBusId, , 4010),
    CALL(cuDeviceCanAccessPeer, , 4000),
    CALL(cuDevicePrimaryCtxSetFlags, _v2, 11000),
    CALL(cuCtxGetStreamPriorityRange, , 5050),
    CALL(cuStreamCreateWithPriority, , 5050),
    CALL(cuModuleGetLoadingMode, , 11070),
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
    CALL(cuCtxGetDevice, _v2, 13000),
    CALL(cuCtxGetDevice, , 2000),
    CALL(cuCtxSynchronize, _v2, 13000),
    CALL(cuCtxSynchronize, , 2000),
    CALL(cuMemAlloc, _v2, 3020),
    CALL(cuMemAllocManaged, , 6000),
    CALL(cuMemAllocPitch, _v2, 3020),
    CALL(cuMemFree, _v2, 3020),
    CALL(cuMemGetInfo, _v2, 3020),
    CALL(cuMemcpyHtoD, _v2, 3020),
    CALL(cuMemcpyDtoH, _v2, 3020),
    CALL(cuMemsetD8, _v2, 3020),
    CALL(cuCtxSetLimit, , 3010),
    CALL(cuCtxEnablePeerAccess, , 4000),
    CALL(cuCtxDisablePeerAccess, , 4000),
    CALL(cuDeviceGetDevResource, , 12040),
    CALL(cuDevResourceGenerateDesc, , 12040),
    CALL(cuGreenCtxCreate, , 12040),
    CALL(cuGreenCtxDestroy, , 12040),
    CALL(cuCtxFromGreenCtx, , 12040),
    CALL(cuGreenCtxStreamCreate, , 12050),
    CALL(cuStreamGetCtx, _v2, 12050),
    CALL(cuStreamGetCtx, , 9020),
    CALL(cuIpcGetMemHandle, , 4010),
    CALL(cuIpcOpenMemHandle, _v2, 11000),
    CALL(cuIpcCloseMemHandle, , 4010),
    CALL(cuArrayCreate, _v2, 3020),
    CALL(cuArray3DCreate, _v2, 3020),
    CALL(cuArrayDestroy, , 2000),
    CALL(cuMipmappedArrayCreate, , 5000),
    CALL(cuMipmappedArrayDestroy, , 5000),
    CALL(cuMemGetAllocationGranularity, , 10020),
    CALL(cuMemCreate, , 10020),
    CALL(cuMemRelease, , 10020),
    CALL(cuMemRetainAllocationHandle, , 11000),
    CALL(cuMemMap, , 10020),
    CALL(cuMemUnmap, , 10020),
    CALL(cuMemAddressReserve, , 10020),
    CALL(cuMemAddressFree, , 10020),
    CALL(cuMemExportToShareableHandle, , 10020),
    CALL(cuMemImportFromShareableHandle, , 10020),
    STREAM_CALL(cuMemAllocAsync, 11020),
    STREAM_CALL(cuMemAllocFromPoolAsync, 11020),
    STREAM_CALL(cuMemFreeAsync, 11020),
    CALL(cuMemPoolCreate, , 11020),
    CALL(cuMemPoolDestroy, , 11020),
    CALL(cuMemPoolTrimTo, , 11020),
    CALL(cuMemPoolGetAttribute, , 11020),
    CALL(cuMemPoolSetAttribute, , 11020),
    CALL(cuDeviceGetDefaultMemPool, , 11020),
    CALL(cuDeviceGetMemPool, , 11020),
    CALL(cuDeviceSetMemPool, , 11020),
    CALL(cuModuleLoad, , 2000),
    CALL(cuModuleLoadData, , 2000),
    CALL(cuModuleLoadDataEx, , 2010),
    CALL(cuModuleLoadFatBinary, , 2000),
    CALL(cuModuleUnload, , 2000),
    CALL(cuModuleGetFunction, , 2000),
    CALL(cuLibraryLoadData, , 12000),
    CALL(cuLibraryLoadFromFile, , 12000),
    CALL(cuLibraryUnload, , 12000),
    CALL(cuLibraryGetKernel, , 12000),
    CALL(cuLibraryGetModule, , 12000),
    CALL(cuKernelGetFunction, , 12000),
    CALL(cuFuncLoad, , 12040),
    CALL(cuStreamCreate, , 2000),
    CALL(cuStreamDestroy, _v2, 4000),
    CALL(cuStreamQuery, , 2000),
    CALL(cuStreamSynchronize, , 2000),
    CALL(cuStreamBeginCapture, _v2, 10010),
    CALL(cuStreamEndCapture, , 10000),
    CALL(cuStreamIsCapturing, , 10000),
    CALL(cuThreadExchangeStreamCaptureMode, , 10010),
    CALL(cuEventCreate, , 2000),
    CALL(cuEventDestroy, _v2, 4000),
    CALL(cuEventRecord, , 2000),
    CALL(cuEventQuery, , 2000),
    CALL(cuEventSynchronize, , 2000),
    CALL(cuEventElapsedTime, _v2, 12080),
    CALL(cuEventElapsedTime, , 2000),
    STREAM_CALL(cuLaunchKernel, 4000),
    STREAM_CALL(cuLaunchKernelEx, 11060),
    STREAM_CALL(cuLaunchCooperativeKernel, 9000),
    CALL(cuLaunchCooperativeKernelMultiDevice, , 9000),
    CALL(cuGraphCreate, , 10000),
    CALL(cuGraphDestroy, , 10000),
    CALL(cuGraphAddMemAllocNode, , 11040),
    CALL(cuGraphAddMemFreeNode, , 11040),
    CALL(cuGraphGetNodes, , 10000),
    CALL(cuGraphNodeGetType, , 10000),
    CALL(cuGraphMemAllocNodeGetParams, , 11040),
    CALL(cuGraphInstantiate, _v2, 11000),
    CALL(cuGraphInstantiate, , 10000),
    CALL(cuGraphInstantiateWithFlags, , 11040),
    STREAM_CALL(cuGraphInstantiateWithParams, 12000),
    STREAM_CALL(cuGraphUpload, 11010),
    STREAM_CALL(cuGraphLaunch, 10000),
    CALL(cuGraphExecDestroy, , 10000),
    CALL(cuDeviceGraphMemTrim, , 11040),
    CALL(cuDeviceGetGraphMemAttribute, , 11040),
    NOT_SIMULATED(cuGraphChildGraphNodeGetGraph, 10000),
    NOT_SIMULATED(cuGraphExecUpdate, 12000),
    NOT_SIMULATED(cuGraphNodeFindInClone, 10000),
    NOT_SIMULATED(cuGraphNodeSetParams, 12020),
    NOT_SIMULATED(cuGraphReleaseUserObject, 11030),
    NOT_SIMULATED(cuGraphRetainUserObject, 11030),
    NOT_SIMULATED(cuGraphicsUnmapResources, 3000),
    NOT_SIMULATED(cuGraphicsUnregisterResource, 3000),
    NOT_SIMULATED(cuIpcOpenEventHandle, 4010),
    NOT_SIMULATED(cuLaunchHostFunc, 10000),
    NOT_SIMULATED(cuLinkDestroy, 5050),
    NOT_SIMULATED(cuMemAllocHost, 3020),
    NOT_SIMULATED(cuMemFreeHost, 2000),
    NOT_SIMULATED(cuMemPoolImportFromShareableHandle, 11020),
    NOT_SIMULATED(cuMemPoolImportPointer, 11020),
    NOT_SIMULATED(cuMemPoolSetAccess, 11020),
    NOT_SIMULATED(cuMemSetAccess, 10020),
    NOT_SIMULATED(cuMipmappedArrayGetLevel, 5000),
    NOT_SIMULATED(cuSurfObjectCreate, 5000),
    NOT_SIMULATED(cuSurfObjectDestroy, 5000),
    NOT_SIMULATED(cuTexObjectCreate, 5000),
    NOT_SIMULATED(cuTexObjectDestroy, 5000),
    NOT_SIMULATED(cuUserObjectCreate, 11030),
    NOT_SIMULATED(cuUserObjectRelease, 11030),
};

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
    bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    if (!symbol || !function || version > SIM_CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
    CUdriverProcAddressQueryResult outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    *function = NULL;
    for (size_t at = 0; at < sizeof calls / sizeof *calls; at++) {
        if (strcmp(calls[at].name, symbol) != 0) continue;
        outcome = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
        if (calls[at].since > version) continue;
        *function = per_thread && calls[at].per_thread ? calls[at].per_thread : calls[at].function;
        outcome = CU_GET_PROC_ADDRESS_SUCCESS;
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
    NAMED(CUDA_ERROR_FILE_NOT_FOUND, "file not found"),
    NAMED(CUDA_ERROR_INVALID_HANDLE, "invalid handle"),
    NAMED(CUDA_ERROR_NOT_FOUND, "symbol not found"),
    NAMED(CUDA_ERROR_NOT_READY, "not ready"),
    NAMED(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    NAMED(CUDA_ERROR_NOT_PERMITTED, "not permitted"),
    NAMED(CUDA_ERROR_NOT_SUPPORTED, "not supported"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture"),
    NAMED(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was spoiled"),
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
