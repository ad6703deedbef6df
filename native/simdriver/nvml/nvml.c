/* The simulated libnvidia-ml: its start, and the facts of each card. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "machine/mig.h"
#include "nvml/nvml.h"

static atomic_int sessions;

nvmlReturn_t nvmlInit_v2(void) {
    if (!sim_machine()) return NVML_ERROR_DRIVER_NOT_LOADED;
    sessions++;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit(void) { return nvmlInit_v2(); }

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

nvmlReturn_t nvmlShutdown(void) {
    if (sessions <= 0) return NVML_ERROR_UNINITIALIZED;
    sessions--;
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result) {
    switch (result) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
    case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NOT_FOUND: return "Not Found";
    case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case NVML_ERROR_TIMEOUT: return "Timeout";
    case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
    case NVML_ERROR_IN_USE: return "In use by another client";
    case NVML_ERROR_INSUFFICIENT_RESOURCES: return "Insufficient Resources";
    default: return "Unknown Error";
    }
}

nvmlReturn_t check(const void *argument) {
    if (sessions <= 0) return NVML_ERROR_UNINITIALIZED;
    return argument ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

static nvmlDevice_t handle_at(int index) { return (nvmlDevice_t)&sim_machine()->cards[index]; }

const struct sim_card *card_numbered(int number) {
    for (int index = 0; index < sim_machine()->card_count; index++)
        if (card_of(handle_at(index))->number == number) return card_of(handle_at(index));
    return NULL;
}

nvmlReturn_t check_call(nvmlDevice_t device, const void *argument, const char *call) {
    TRY(check(argument));
    bool known = sim_is_mig_device(card_of(device));
    for (int index = 0; index < sim_machine()->card_count; index++)
        known |= device == handle_at(index);
    if (!known) return NVML_ERROR_INVALID_ARGUMENT;
    const struct sim_card *card = card_of(device)->parent ?: card_of(device);
    TRY(fault(card, "all"));
    return fault(card, call);
}

static nvmlReturn_t copy_text(char *to, unsigned size, const char *text) {
    TRY(check(to));
    if (strlen(text) >= size) return NVML_ERROR_INSUFFICIENT_SIZE;
    strcpy(to, text);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
    TRY(check(version));
    return copy_text(version, size, sim_machine()->driver);
}

nvmlReturn_t nvmlSystemGetNVMLVersion(char *version, unsigned size) {
    char text[64];
    TRY(check(version));
    snprintf(text, sizeof text, "13.%s", sim_machine()->driver);
    return copy_text(version, size, text);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
    if (!version) return NVML_ERROR_INVALID_ARGUMENT;
    *version = SIM_CUDA_VERSION;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) {
    return nvmlSystemGetCudaDriverVersion_v2(version);
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    TRY(check(count));
    *count = (unsigned)sim_machine()->card_count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    TRY(check(device));
    if (index >= (unsigned)sim_machine()->card_count) return NVML_ERROR_INVALID_ARGUMENT;
    *device = handle_at((int)index);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

static nvmlReturn_t find_handle(const char *name, nvmlDevice_t *device) {
    TRY(check(name ? device : NULL));
    for (int index = 0; index < sim_machine()->card_count; index++) {
        const struct sim_card *card = card_of(handle_at(index));
        if (strcasecmp(card->uuid, name) && strcasecmp(card->bus_id, name) &&
            strcasecmp(card->bus_id + 4, name))
            continue;
        *device = handle_at(index);
        return NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    return find_handle(uuid, device);
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, nvmlDevice_t *device) {
    return find_handle(bus_id, device);
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *index) {
    TRY(check_device(device, index));
    *index = (unsigned)(card_of(device) - sim_machine()->cards);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
    TRY(check_device(device, minor));
    *minor = (unsigned)card_of(device)->number;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    TRY(check_device(device, major));
    TRY(check(minor));
    if (!card_of(device)->capability_major) return NVML_ERROR_NOT_SUPPORTED;
    *major = card_of(device)->capability_major;
    *minor = card_of(device)->capability_minor;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
    TRY(check_device(device, name));
    return copy_text(name, size, card_of(device)->model);
}

nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t device, nvmlBrandType_t *brand) {
    TRY(check_device(device, brand));
    const char *model = card_of(device)->model;
    *brand = strstr(model, "GeForce") ? NVML_BRAND_GEFORCE
             : strstr(model, "Tesla") ? NVML_BRAND_TESLA
                                      : NVML_BRAND_NVIDIA;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
    TRY(check_device(device, uuid));
    return copy_text(uuid, size, card_of(device)->uuid);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    TRY(check_device(device, pci));
    const char *bus_id = card_of(device)->bus_id;
    *pci = (nvmlPciInfo_t){.pciDeviceId = 0x10de};
    sscanf(bus_id, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    snprintf(pci->busId, sizeof pci->busId, "%s", bus_id);
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "%.15s", bus_id + 4);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
    TRY(check_device(device, pending ? current : NULL));
    if (!card_of(device)->mig) return NVML_ERROR_NOT_SUPPORTED;
    *current = *pending = 1;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
    TRY(check_device(device, mode));
    *mode = (nvmlComputeMode_t)card_of(device)->compute_mode;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *is_instance) {
    TRY(check_device(device, is_instance));
    *is_instance = card_of(device)->parent != NULL;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
    TRY(check_device(device, rates));
    struct sample kept[KEPT_SAMPLES];
    unsigned count = engine_samples(card_of(device), 0, kept);
    *rates = (nvmlUtilization_t){.gpu = count ? kept[count - 1].percent : 0};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSamples(nvmlDevice_t device, nvmlSamplingType_t kind,
                                  unsigned long long since, nvmlValueType_t *type, unsigned *count,
                                  nvmlSample_t *samples) {
    TRY(check_device(device, type ? count : NULL));
    if (kind != NVML_GPU_UTILIZATION_SAMPLES || card_of(device)->mig)
        return NVML_ERROR_NOT_SUPPORTED;
    if (samples && !*count) return NVML_ERROR_INVALID_ARGUMENT;
    struct sample kept[KEPT_SAMPLES];
    unsigned found = samples ? engine_samples(card_of(device), since, kept) : KEPT_SAMPLES;
    *type = NVML_VALUE_TYPE_UNSIGNED_INT;
    *count = samples && *count < found ? *count : found;
    for (unsigned at = 0; samples && at < *count; at++)
        samples[at] = (nvmlSample_t){kept[at].microseconds, {.uiVal = kept[at].percent}};
    return found ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    TRY(check_device(device, memory));
    const struct sim_card *card = card_of(device);
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!card->size_known) return NVML_ERROR_NOT_SUPPORTED;
    memory->total = card->total;
    memory->reserved = card->reserved;
    memory->used = sim_used(card);
    memory->free = card->total - card->reserved - memory->used;
    return NVML_SUCCESS;
}

/* The first version counts reserved memory as used. */
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    TRY(check(memory));
    nvmlMemory_v2_t parts = {.version = nvmlMemory_v2};
    TRY(nvmlDeviceGetMemoryInfo_v2(device, &parts));
    *memory = (nvmlMemory_t){parts.total, parts.free, parts.used + parts.reserved};
    return NVML_SUCCESS;
}
