/* What surrounds a launch of any kind that is not routine. */
#pragma once

#include "compute/timing.h"
#include "memory/first_use.h"

struct launch {
    const void *kernel; /* or graph */
    CUstream stream;
    bool runs;      /* it does not in a capture */
    bool allocates; /* such a graph is never routine */
    int card;
    struct timing *timing;
};

/* Waits, if the workload has had its share of the card. */
struct launch launch_begin(const void *kernel, CUstream stream);
CUresult launch_end(const struct launch *launch, CUresult result);
