#include "devices.h"

#include <stdio.h>

#include "account.h"
#include "limits_file.h"

#define CACHED_DEVICES 64
#define CACHE_BIAS 2 /* leaves 0 for "not looked up yet" */

static void format_uuid(const CUuuid *uuid, char text[UUID_SIZE]) {
    text += sprintf(text, "GPU");
    for (int at = 0; at < 16; at++) {
        bool starts_group = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", (unsigned char)uuid->bytes[at]);
    }
}

CUresult card_of_device(CUdevice device, int *card) {
    static _Atomic int cache[CACHED_DEVICES];
    if (!account_open()) return CUDA_ERROR_NOT_INITIALIZED;
    bool cacheable = device >= 0 && device < CACHED_DEVICES;
    if (cacheable && cache[device]) {
        *card = cache[device] - CACHE_BIAS;
        return CUDA_SUCCESS;
    }
    CUuuid uuid;
    CUresult result = CUDA(cuDeviceGetUuid, &uuid, device);
    if (result != CUDA_SUCCESS) return result;
    char text[UUID_SIZE];
    format_uuid(&uuid, text);
    *card = card_with_uuid(text);
    if (cacheable) cache[device] = *card + CACHE_BIAS;
    return CUDA_SUCCESS;
}

CUresult current_card(CUcontext *context, int *card) {
    CUdevice device;
    CUresult result = CUDA(cuCtxGetDevice, &device);
    if (result == CUDA_SUCCESS) result = CUDA(cuCtxGetCurrent, context);
    return result == CUDA_SUCCESS ? card_of_device(device, card) : result;
}

nvmlReturn_t card_of_nvml_device(nvmlDevice_t device, int *card) {
    if (!account_open()) return NVML_ERROR_NO_PERMISSION;
    char uuid[96];
    nvmlReturn_t result = NVML(nvmlDeviceGetUUID, device, uuid, sizeof uuid);
    if (result == NVML_SUCCESS) *card = card_with_uuid(uuid);
    return result;
}
