/* From the driver's names for a card to ours. Only the UUID is the same everywhere. */
#pragma once

#include "driver.h"

/* `card` becomes NOT_GRANTED for a device that the workload can see but was not given. */
CUresult card_of_device(CUdevice device, int *card);
CUresult current_card(CUcontext *context, int *card);
nvmlReturn_t card_of_nvml_device(nvmlDevice_t device, int *card);
