/* What the files of the simulated libnvidia-ml share. */
#pragma once

#include "nvml_types.h"

#include "machine/engine.h"
#include "machine/machine.h"
#include "nvml_calls.h"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        nvmlReturn_t tried = (call);                                                               \
        if (tried != NVML_SUCCESS) return tried;                                                   \
    } while (0)

/* That NVML is initialised, and the argument is not null. */
nvmlReturn_t check(const void *argument);

/* Also that the device is one of ours, and has no fault for the calling function. */
nvmlReturn_t check_call(nvmlDevice_t device, const void *argument, const char *call);
#define check_device(device, argument) check_call(device, argument, __func__)

/* Acts on the file `faults/CARD.NAME`, if there is one (docs/simulator.md). */
nvmlReturn_t fault(const struct sim_card *card, const char *name);

/* NULL if this process cannot see it. */
const struct sim_card *card_numbered(int number);

static inline const struct sim_card *card_of(nvmlDevice_t device) {
    return (const struct sim_card *)device;
}
