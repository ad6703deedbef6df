/* The compute share: launches wait until the workload's budget allows them, or time is lent. */
#pragma once

#include "compute/timing.h"

/* Waits, and then does as timing_begin. */
struct timing *throttle(const struct place *place, const void *kernel, CUstream stream);
