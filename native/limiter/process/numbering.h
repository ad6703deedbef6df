/* Inside a grant the cards are 0 to N-1, in the order of the limits file, for CUDA as for NVML. */
#pragma once

#include "hooks/driver.h"

/* The driver's cuInit, shown CUDA_VISIBLE_DEVICES as the UUIDs of the granted cards it names. */
CUresult init_with_granted_cards(unsigned flags);
