/* What the driver says this process holds. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Loads NVML, also into programs that do not use it themselves. */
void measure_start(void);

/* False where NVML is missing, or does not show this process with its memory. */
bool measure_own_memory(int card, uint64_t *bytes);
