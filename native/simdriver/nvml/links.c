/* How the cards are connected. */
#include <stddef.h>

#include "nvml/nvml.h"

static nvmlReturn_t check_link(nvmlDevice_t device, unsigned link) {
    if (!card_of(device)->link_count) return NVML_ERROR_NOT_SUPPORTED;
    return link < card_of(device)->link_count ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link,
                                      nvmlEnableState_t *state) {
    TRY(check_device(device, state));
    TRY(check_link(device, link));
    *state = card_of(device)->mig ? NVML_FEATURE_DISABLED : NVML_FEATURE_ENABLED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link,
                                                 nvmlIntNvLinkDeviceType_t *type) {
    TRY(check_device(device, type));
    TRY(check_link(device, link));
    bool to_switch = card_of(device)->links[link] == SIM_SWITCH;
    *type = to_switch ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link,
                                                 nvmlPciInfo_t *pci) {
    TRY(check_device(device, pci));
    TRY(check_link(device, link));
    const struct sim_card *peer = card_numbered(card_of(device)->links[link]);
    return peer ? nvmlDeviceGetPciInfo_v3((nvmlDevice_t)peer, pci) : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t first, nvmlDevice_t second,
                                                 nvmlGpuTopologyLevel_t *level) {
    TRY(check_device(first, level));
    TRY(check_device(second, level));
    *level = (nvmlGpuTopologyLevel_t)card_of(first)->paths[card_of(second)->number];
    return *level ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}
