/* Who has had a card's time, from NVML's samples or the agent's reading of them. */
#pragma once

#include "compute/timing.h"

/* About once a second, one process of the workload then sets the part that is charged. */
void card_time_report(int card, struct kernel_times times);

/* In the place of a report, for kernels whose times have had all others' turns taken off. */
void card_time_skip(int card);

bool card_time_others_idle(int card);
