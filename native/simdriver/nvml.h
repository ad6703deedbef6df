/* What the files of the simulated libnvidia-ml share. */
#pragma once

#include "nvml_types.h"

#include "engine.h"
#include "machine.h"
#include "nvml_calls.h"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        nvmlReturn_t tried = (call);                                                               \
        if (tried != NVML_SUCCESS) return tried;                                                   \
    } while (0)

/* That NVML is initialised, the device is one of ours, and the argument is not null. */
nvmlReturn_t check_device(nvmlDevice_t device, const void *argument);

static inline const struct sim_card *card_of(nvmlDevice_t device) {
    return (const struct sim_card *)device;
}
