/* What the files of the simulated libcuda share. */
#pragma once

#include <pthread.h>

#include "cuda_types.h"

#include "cuda_calls.h"
#include "machine.h"

struct CUctx_st {
    CUdevice device;
    const struct sim_card *card;
    bool active;
    bool primary;
    unsigned references;
    struct block *blocks;
    struct block *open_blocks[2]; /* where the next small allocation of each kind goes */
};

/* Guards every context and allocation of the process. */
extern pthread_mutex_t driver_lock;

CUresult device_card(CUdevice device, const struct sim_card **card);
CUresult check_initialized(void);

/* Both need driver_lock. */
CUresult current_context(CUcontext *context);
void free_allocations(CUcontext context);

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS) return tried;                                                   \
    } while (0)

#define RETURN_LOCKED(call)                                                                        \
    do {                                                                                           \
        TRY(check_initialized());                                                                  \
        pthread_mutex_lock(&driver_lock);                                                          \
        CUresult result = (call);                                                                  \
        pthread_mutex_unlock(&driver_lock);                                                        \
        return result;                                                                             \
    } while (0)
