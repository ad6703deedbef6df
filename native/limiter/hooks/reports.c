/* What a workload is told: each card is the size of its limit, and other cards are not listed. */
#include "memory/account.h"
#include "memory/measure.h"
#include "memory/pools.h"
#include "process/devices.h"
#include "process/libc.h"

/* NVML calls its own exports, and must get its own answers. */
#define PASS_ON_IF_FROM_NVML(name, ...)                                                            \
    if (in_same_library(__builtin_return_address(0), REAL(name))) return NVML(name, __VA_ARGS__)

struct view {
    uint64_t total, used, free;
};

static uint64_t limit_of(int card) {
    limits_refresh();
    return card == NOT_GRANTED ? 0 : limits()->cards[card].bytes;
}

/* False for a whole card of unknown size, where the driver's own answer stands. */
static bool view_of(int card, struct view *view) {
    view->total = limit_of(card);
    if (view->total == NO_LIMIT) return false;
    measure_start();
    pools_recount();
    view->used = card == NOT_GRANTED ? 0 : account_used(card);
    view->free = view->total > view->used ? view->total - view->used : 0;
    return true;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    int card;
    CUresult result = CUDA(cuDeviceTotalMem_v2, bytes, device);
    if (result == CUDA_SUCCESS) result = card_of_device(device, &card);
    if (result == CUDA_SUCCESS && limit_of(card) != NO_LIMIT) *bytes = limit_of(card);
    return result;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    struct place place;
    struct view view;
    CUresult result = CUDA(cuMemGetInfo_v2, free_bytes, total_bytes);
    if (result == CUDA_SUCCESS) result = current_place(&place);
    if (result == CUDA_SUCCESS && view_of(place.card, &view)) {
        if (free_bytes) *free_bytes = view.free;
        if (total_bytes) *total_bytes = view.total;
    }
    return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetMemoryInfo, device, memory);
    int card;
    struct view view;
    nvmlReturn_t result = NVML(nvmlDeviceGetMemoryInfo, device, memory);
    if (result == NVML_SUCCESS) result = card_of_nvml_device(device, &card);
    if (result == NVML_SUCCESS && view_of(card, &view))
        *memory = (nvmlMemory_t){view.total, view.free, view.used};
    return result;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetMemoryInfo_v2, device, memory);
    int card;
    struct view view;
    nvmlReturn_t result = NVML(nvmlDeviceGetMemoryInfo_v2, device, memory);
    if (result == NVML_SUCCESS) result = card_of_nvml_device(device, &card);
    if (result == NVML_SUCCESS && view_of(card, &view))
        *memory = (nvmlMemory_v2_t){memory->version, view.total, 0, view.free, view.used};
    return result;
}

/* NVML ignores CUDA_VISIBLE_DEVICES, so outside a container its card 0 may be a neighbour's. */
static nvmlReturn_t granted_devices(nvmlDevice_t devices[MOST_CARDS], unsigned *count) {
    unsigned present;
    nvmlReturn_t result = NVML(nvmlDeviceGetCount_v2, &present);
    if (result != NVML_SUCCESS) return result;
    if (!account_open()) return NVML_ERROR_NO_PERMISSION;
    *count = 0;
    for (int card = 0; card < limits()->card_count; card++)
        if (NVML(nvmlDeviceGetHandleByUUID, limits()->cards[card].uuid, &devices[*count]) ==
            NVML_SUCCESS)
            ++*count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetCount_v2, count);
    nvmlDevice_t devices[MOST_CARDS];
    return count ? granted_devices(devices, count) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetHandleByIndex_v2, index, device);
    nvmlDevice_t devices[MOST_CARDS];
    unsigned count;
    nvmlReturn_t result = granted_devices(devices, &count);
    if (result != NVML_SUCCESS) return result;
    if (!device || index >= count) return NVML_ERROR_INVALID_ARGUMENT;
    *device = devices[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetCount, count);
    return nvmlDeviceGetCount_v2(count);
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetHandleByIndex, index, device);
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    PASS_ON_IF_FROM_NVML(nvmlDeviceGetIndex, device, index);
    nvmlDevice_t devices[MOST_CARDS];
    unsigned count;
    nvmlReturn_t result = NVML(nvmlDeviceGetIndex, device, index);
    if (result == NVML_SUCCESS) result = granted_devices(devices, &count);
    if (result != NVML_SUCCESS) return result;
    for (*index = 0; *index < count; ++*index)
        if (devices[*index] == device) return NVML_SUCCESS;
    return NVML_ERROR_NO_PERMISSION;
}
