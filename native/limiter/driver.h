/* The real driver's functions, and which of them we stand in for. */
#pragma once

#include <stdbool.h>

#include "cuda_types.h"
#include "nvml_types.h"

#include "cuda_calls.h"
#include "nvml_calls.h"
#include "old_glibc.h"

/* We export a function under each of these names. */
#define HOOKED_CALLS(X)                                                                            \
    X(cuInit)                                                                                      \
    X(cuGetProcAddress)                                                                            \
    X(cuGetProcAddress_v2)                                                                         \
    X(cuDeviceTotalMem_v2)                                                                         \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDevicePrimaryCtxRelease)                                                                   \
    X(cuDevicePrimaryCtxRelease_v2)                                                                \
    X(cuDevicePrimaryCtxReset)                                                                     \
    X(cuDevicePrimaryCtxReset_v2)                                                                  \
    X(cuCtxCreate_v2)                                                                              \
    X(cuCtxCreate_v3)                                                                              \
    X(cuCtxCreate_v4)                                                                              \
    X(cuCtxDestroy)                                                                                \
    X(cuCtxDestroy_v2)                                                                             \
    X(cuMemAlloc_v2)                                                                               \
    X(cuMemAllocManaged)                                                                           \
    X(cuMemAllocPitch_v2)                                                                          \
    X(cuMemFree_v2)                                                                                \
    X(cuMemGetInfo_v2)                                                                             \
    X(nvmlDeviceGetCount)                                                                          \
    X(nvmlDeviceGetHandleByIndex)                                                                  \
    X(nvmlDeviceGetCount_v2)                                                                       \
    X(nvmlDeviceGetHandleByIndex_v2)                                                               \
    X(nvmlDeviceGetIndex)                                                                          \
    X(nvmlDeviceGetMemoryInfo)                                                                     \
    X(nvmlDeviceGetMemoryInfo_v2)

#define OTHER_CALLS(X)                                                                             \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuDeviceGetUuid)                                                                             \
    X(cuDevicePrimaryCtxGetState)                                                                  \
    X(nvmlInit_v2)                                                                                 \
    X(nvmlDeviceGetHandleByUUID)                                                                   \
    X(nvmlDeviceGetUUID)                                                                           \
    X(nvmlDeviceGetComputeRunningProcesses_v2)

#define AS_CALL_ID(name) CALL_##name,
enum call { HOOKED_CALLS(AS_CALL_ID) OTHER_CALLS(AS_CALL_ID) CALL_COUNT };

/* NULL if the program has not loaded that library, or the driver is too old for the call. */
void *driver_function(enum call call);

void driver_find_functions(void);
bool driver_load_nvml(void);

/* Our stand-in for a function of the driver, or else the same pointer. */
void *stand_in_for(void *function);

#define REAL(name) ((__typeof__(&name))driver_function(CALL_##name))
#define CUDA(name, ...) (REAL(name) ? REAL(name)(__VA_ARGS__) : CUDA_ERROR_NOT_INITIALIZED)
#define NVML(name, ...) (REAL(name) ? REAL(name)(__VA_ARGS__) : NVML_ERROR_FUNCTION_NOT_FOUND)
