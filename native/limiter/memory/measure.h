/* Asking NVML about this workload. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "nvml_types.h"

/* Loads NVML, also into programs that do not use it themselves. */
void measure_start(void);

/* These lists are the caller's to free. They are NULL where the driver has no answer, or names
 * processes by pids that are not ours. */
nvmlProcessInfo_t *measure_processes(int card, unsigned *count);
nvmlProcessInfo_t *measure_graphics_processes(int card, unsigned *count);
nvmlProcessUtilizationSample_t *measure_card_time(int card, uint64_t since_microseconds,
                                                  unsigned *count);

/* Of the whole card. They name no process. */
nvmlSample_t *measure_card_samples(int card, uint64_t since_microseconds, unsigned *count);

/* False unless the driver holds this container, and no other, to its limit. */
bool measure_cgroup(int card, uint64_t *bytes);

/* Whether a process is in our container. A pod's containers may share their pids. */
bool is_in_container(pid_t pid);
