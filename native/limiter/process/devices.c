#include "process/devices.h"

#include <stdio.h>

#include "files/limits_file.h"
#include "memory/account.h"

#define CACHED_DEVICES 64
#define CACHE_BIAS 2 /* leaves 0 for "not looked up yet" */

static void format_uuid(const CUuuid *uuid, char text[UUID_SIZE]) {
    for (int at = 0; at < 16; at++) {
        bool starts_group = at == 4 || at == 6 || at == 8 || at == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", (unsigned char)uuid->bytes[at]);
    }
}

static RARE CUresult look_up(CUdevice device, int *card) {
    if (!account_open()) return CUDA_ERROR_NOT_INITIALIZED;
    CUuuid uuid;
    CUresult result = CUDA(cuDeviceGetUuid, &uuid, device);
    if (result != CUDA_SUCCESS) return result;
    char text[UUID_SIZE];
    format_uuid(&uuid, text);
    *card = card_with_uuid(text);
    return CUDA_SUCCESS;
}

CUresult card_of_device(CUdevice device, int *card) {
    static _Atomic int cache[CACHED_DEVICES];
    bool cacheable = device >= 0 && device < CACHED_DEVICES;
    if (cacheable && cache[device]) {
        *card = cache[device] - CACHE_BIAS;
        return CUDA_SUCCESS;
    }
    CUresult result = look_up(device, card);
    if (cacheable && result == CUDA_SUCCESS) cache[device] = *card + CACHE_BIAS;
    return result;
}

/* The context last seen on each device, to spare each allocation a call to the driver. */
static CUcontext _Atomic contexts[CACHED_DEVICES];
static _Atomic CUdevice last_device;

void forget_places(void) {
    for (CUdevice device = 0; device < CACHED_DEVICES; device++) contexts[device] = NULL;
}

static RARE CUresult ask_for_device(struct place *place) {
    CUresult result = CUDA(cuCtxGetDevice, &place->device);
    if (result != CUDA_SUCCESS || place->device < 0 || place->device >= CACHED_DEVICES)
        return result;
    contexts[place->device] = place->context;
    last_device = place->device;
    return result;
}

CUresult current_place(struct place *place) {
    CUresult result = CUDA(cuCtxGetCurrent, &place->context);
    place->device = last_device;
    if (result == CUDA_SUCCESS && (!place->context || contexts[place->device] != place->context))
        result = ask_for_device(place);
    return result == CUDA_SUCCESS ? card_of_device(place->device, &place->card) : result;
}

/* CUDA 12 refuses a green context's stream to the first form. */
static CUresult context_of_stream(CUstream stream, CUcontext *context) {
    if (!REAL(cuStreamGetCtx_v2)) return CUDA(cuStreamGetCtx, stream, context);
    CUgreenCtx green = NULL;
    CUresult result = CUDA(cuStreamGetCtx_v2, stream, context, &green);
    return result == CUDA_SUCCESS && green ? CUDA(cuCtxFromGreenCtx, context, green) : result;
}

CUresult place_of_stream(CUstream stream, struct place *place) {
    CUresult current = current_place(place);
    if ((uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD) return current;
    CUcontext context;
    CUresult result = context_of_stream(stream, &context);
    if (result != CUDA_SUCCESS || (current == CUDA_SUCCESS && context == place->context))
        return result;
    result = CUDA(cuCtxPushCurrent_v2, context);
    if (result != CUDA_SUCCESS) return result;
    result = current_place(place);
    (void)CUDA(cuCtxPopCurrent_v2, &context);
    return result;
}

bool device_of_location(const CUmemLocation *location, CUdevice *device) {
    if (!location) return false;
    bool part_of_device = location->type == CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN;
    if (!part_of_device && location->type != CU_MEM_LOCATION_TYPE_DEVICE) return false;
    *device = part_of_device ? location->id & 0xff : location->id;
    return true;
}

/* The legacy stream cannot be captured. */
bool is_capturing(CUstream stream) {
    CUstreamCaptureStatus status;
    return (uintptr_t)stream > (uintptr_t)CU_STREAM_LEGACY &&
           CUDA(cuStreamIsCapturing, stream, &status) == CUDA_SUCCESS &&
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUstreamCaptureMode allow_during_capture(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    (void)CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    return mode;
}

void restore_capture_mode(CUstreamCaptureMode mode) {
    (void)CUDA(cuThreadExchangeStreamCaptureMode, &mode);
}

nvmlReturn_t card_of_nvml_device(nvmlDevice_t device, int *card) {
    if (!account_open()) return NVML_ERROR_NO_PERMISSION;
    char uuid[96];
    nvmlReturn_t result = NVML(nvmlDeviceGetUUID, device, uuid, sizeof uuid);
    if (result == NVML_SUCCESS) *card = card_with_uuid(uuid);
    return result;
}
