/* Listing, making and destroying MIG instances. A handle points into the machine's state. */
#include <stddef.h>
#include <stdio.h>

#include "machine/mig.h"
#include "nvml/nvml.h"

/* As on a real card, a profile's ID is not its kind. */
#define FIRST_PROFILE_ID 100u
#define FIRST_COMPUTE_PROFILE_ID 200u
#define MOST_STARTS 8

static const unsigned slices_by_compute_kind[] = {1, 2, 3, 4, 7};
#define COMPUTE_KINDS (sizeof slices_by_compute_kind / sizeof *slices_by_compute_kind)

static nvmlReturn_t find_profile(nvmlDevice_t device, unsigned id, unsigned *profile) {
    if (!card_of(device)->mig) return NVML_ERROR_NOT_SUPPORTED;
    *profile = id - FIRST_PROFILE_ID;
    return *profile < card_of(device)->profile_count ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

static struct sim_instance *instance_of(nvmlGpuInstance_t handle) {
    return (struct sim_instance *)handle;
}

static nvmlDevice_t parent_of(nvmlGpuInstance_t handle) {
    bool exists = handle && instance_of(handle)->serial;
    return exists ? (nvmlDevice_t)card_numbered(instance_of(handle)->card) : NULL;
}

static const struct sim_profile *profile_of(nvmlGpuInstance_t handle) {
    return &card_of(parent_of(handle))->profiles[instance_of(handle)->profile];
}

/* Lets a test end the caller just after a change, as `check_device` does just before. */
static nvmlReturn_t changed(nvmlDevice_t device, const char *call) {
    char name[96];
    snprintf(name, sizeof name, "after-%s", call);
    return fault(card_of(device), name);
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfoV(nvmlDevice_t device, unsigned kind,
                                                  nvmlGpuInstanceProfileInfo_v2_t *info) {
    TRY(check_device(device, info));
    for (unsigned at = 0; at < card_of(device)->profile_count; at++) {
        const struct sim_profile *profile = &card_of(device)->profiles[at];
        if (profile->kind != kind) continue;
        *info = (nvmlGpuInstanceProfileInfo_v2_t){.version = info->version,
                                                  .id = FIRST_PROFILE_ID + at,
                                                  .sliceCount = profile->compute_slices,
                                                  .instanceCount = profile->most,
                                                  .memorySizeMB = profile->memory_mib};
        snprintf(info->name, sizeof info->name, "MIG %s", profile->name);
        return NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned profile_id,
                                                           nvmlGpuInstancePlacement_t *placements,
                                                           unsigned *count) {
    unsigned at;
    TRY(check_device(device, count));
    TRY(find_profile(device, profile_id, &at));
    const struct sim_profile *profile = &card_of(device)->profiles[at];
    *count = 0;
    for (unsigned start = 0; start < MOST_STARTS; start++)
        if (profile->starts >> start & 1 && ++*count && placements)
            placements[*count - 1] = (nvmlGpuInstancePlacement_t){start, profile->size};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned profile_id,
                                       nvmlGpuInstance_t *instances, unsigned *count) {
    unsigned profile;
    TRY(check_device(device, instances ? count : NULL));
    TRY(find_profile(device, profile_id, &profile));
    *count = 0;
    for (int number = 0; number < SIM_MOST_CARDS; number++) {
        struct sim_instance *instance = sim_instance(card_of(device), number);
        if (instance && instance->profile == profile)
            instances[(*count)++] = (nvmlGpuInstance_t)instance;
    }
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned profile_id,
                                                      const nvmlGpuInstancePlacement_t *placement,
                                                      nvmlGpuInstance_t *instance) {
    unsigned at;
    TRY(check_device(device, placement ? instance : NULL));
    TRY(find_profile(device, profile_id, &at));
    if (sim_machine()->in_container) return NVML_ERROR_NO_PERMISSION;
    const struct sim_profile *profile = &card_of(device)->profiles[at];
    if (placement->start >= MOST_STARTS || !(profile->starts >> placement->start & 1) ||
        placement->size != profile->size)
        return NVML_ERROR_INVALID_ARGUMENT;
    *instance = (nvmlGpuInstance_t)sim_create_instance(card_of(device), at, placement->start);
    return *instance ? changed(device, __func__) : NVML_ERROR_INSUFFICIENT_RESOURCES;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t instance, nvmlGpuInstanceInfo_t *info) {
    TRY(check_device(parent_of(instance), info));
    *info = (nvmlGpuInstanceInfo_t){parent_of(instance),
                                    sim_instance_id(instance_of(instance)),
                                    FIRST_PROFILE_ID + instance_of(instance)->profile,
                                    {instance_of(instance)->start, profile_of(instance)->size}};
    return NVML_SUCCESS;
}

static unsigned compute_slices_taken(nvmlGpuInstance_t instance) {
    unsigned taken = 0;
    for (int at = 0; at < SIM_MOST_COMPUTES; at++) taken += instance_of(instance)->computes[at];
    return taken;
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t instance) {
    nvmlDevice_t device = parent_of(instance);
    TRY(check_device(device, instance));
    if (compute_slices_taken(instance)) return NVML_ERROR_IN_USE;
    instance_of(instance)->serial = 0;
    return changed(device, __func__);
}

static nvmlReturn_t compute_slices(nvmlGpuInstance_t instance, unsigned kind, unsigned *slices) {
    *slices = kind < COMPUTE_KINDS ? slices_by_compute_kind[kind] : 0;
    bool offered = *slices && *slices <= profile_of(instance)->compute_slices;
    return offered ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t
nvmlGpuInstanceGetComputeInstanceProfileInfoV(nvmlGpuInstance_t instance, unsigned kind,
                                              unsigned engines,
                                              nvmlComputeInstanceProfileInfo_v2_t *info) {
    unsigned slices;
    TRY(check_device(parent_of(instance), engines ? NULL : info));
    TRY(compute_slices(instance, kind, &slices));
    *info = (nvmlComputeInstanceProfileInfo_v2_t){
        .version = info->version,
        .id = FIRST_COMPUTE_PROFILE_ID + kind,
        .sliceCount = slices,
        .instanceCount = profile_of(instance)->compute_slices / slices};
    return NVML_SUCCESS;
}

/* A compute instance's handle is its GPU instance's, plus its ID. */
#define COMPUTE_ID_BITS 7u
_Static_assert(_Alignof(struct sim_instance) > COMPUTE_ID_BITS, "the low bits must be free");

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t instance, unsigned profile_id,
                                                  nvmlComputeInstance_t *compute) {
    unsigned slices, id = 0;
    TRY(check_device(parent_of(instance), compute));
    TRY(compute_slices(instance, profile_id - FIRST_COMPUTE_PROFILE_ID, &slices));
    if (compute_slices_taken(instance) + slices > profile_of(instance)->compute_slices)
        return NVML_ERROR_INSUFFICIENT_RESOURCES;
    while (instance_of(instance)->computes[id]) id++;
    instance_of(instance)->computes[id] = (unsigned char)slices;
    *compute = (nvmlComputeInstance_t)((uintptr_t)instance + id);
    return changed(parent_of(instance), __func__);
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstances(nvmlGpuInstance_t instance, unsigned profile_id,
                                                nvmlComputeInstance_t *computes, unsigned *count) {
    unsigned slices;
    TRY(check_device(parent_of(instance), computes ? count : NULL));
    TRY(compute_slices(instance, profile_id - FIRST_COMPUTE_PROFILE_ID, &slices));
    *count = 0;
    for (unsigned id = 0; id < SIM_MOST_COMPUTES; id++)
        if (instance_of(instance)->computes[id] == slices)
            computes[(*count)++] = (nvmlComputeInstance_t)((uintptr_t)instance + id);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t compute) {
    unsigned id = (uintptr_t)compute & COMPUTE_ID_BITS;
    nvmlGpuInstance_t instance = (nvmlGpuInstance_t)((uintptr_t)compute - id);
    TRY(check_device(parent_of(instance), compute));
    struct sim_card memory = {.number = sim_instance_number(instance_of(instance)),
                              .total = UINT64_MAX};
    if (sim_used(&memory)) return NVML_ERROR_IN_USE;
    instance_of(instance)->computes[id] = 0;
    return changed(parent_of(instance), __func__);
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
    TRY(check_device(device, count));
    *count = card_of(device)->mig ? SIM_MOST_COMPUTES : 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index,
                                                 nvmlDevice_t *mig_device) {
    TRY(check_device(device, mig_device));
    *mig_device = (nvmlDevice_t)sim_mig_device(card_of(device), index);
    return *mig_device ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    TRY(check_device(device, id));
    *id = card_of(device)->instance_id;
    return card_of(device)->parent ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
    TRY(check_device(device, id));
    *id = card_of(device)->compute_id;
    return card_of(device)->parent ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

/* Every real MIG device has one, and nvitop fails without it. */
nvmlReturn_t nvmlDeviceGetBAR1MemoryInfo(nvmlDevice_t device, nvmlBAR1Memory_t *memory) {
    TRY(check_device(device, memory));
    *memory = (nvmlBAR1Memory_t){card_of(device)->total, card_of(device)->total, 0};
    return card_of(device)->parent ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
