/* What the files of the simulated libcuda share. Unless noted, these need driver_lock. */
#pragma once

#include <pthread.h>

#include "cuda_types.h"

#include "cuda_calls.h"
#include "machine/engine.h"
#include "machine/machine.h"

#define PAGE (2 * SIM_MIB)
#define POOL_STEP (32 * SIM_MIB)
#define LARGEST (1ull << 44)
#define RESIDENT_THREADS 65536 /* each gets its own stack and local memory */

struct CUctx_st {
    CUdevice device;
    const struct sim_card *card;
    _Atomic bool active;
    bool primary;
    CUgreenCtx green; /* if this is only a green context's handle */
    unsigned references;
    _Atomic unsigned life; /* counts its ends, which all that it owned does not outlast */
    struct block *blocks;
    struct block *open_blocks[2]; /* where the next small allocation of each kind goes */
    uint64_t held;                /* besides the blocks */
    uint64_t local_memory, heap, peer_mappings;
};

/* Memory that goes with its context, if it has not been given back before. */
struct owned {
    CUcontext context;
    unsigned life;
    uint64_t bytes;
};

/* All that it makes belongs to the primary context, which `memory` names. */
struct CUgreenCtx_st {
    struct owned memory;
    struct CUctx_st handle;
};

CUresult own(struct owned *owned, CUcontext context, uint64_t more_bytes);
bool is_alive(const struct owned *owned);
void disown(struct owned *owned);

/* Sets the size of one of the context's own areas. */
CUresult resize(CUcontext context, uint64_t *area, uint64_t bytes);

/* Guards every context and allocation of the process. */
extern pthread_mutex_t driver_lock;

extern bool launches_block; /* CUDA_LAUNCH_BLOCKING=1 */

/* These need no lock. */
CUresult device_card(CUdevice device, const struct sim_card **card);
CUresult check_initialized(void);
CUresult current_context(CUcontext *context);
CUgreenCtx current_green(void);
CUresult stream_context(CUstream stream, CUcontext *context);
void *allocate_zeroed(size_t bytes); /* aborts if the host has no memory */

/* Addresses for memory that something else accounts for. `release` is called when it is freed. */
struct lender {
    void (*release)(struct lender *lender, uint64_t bytes, CUstream stream);
};
CUresult lend_addresses(struct lender *lender, uint64_t bytes, CUdeviceptr *pointer);
CUresult free_pointer(CUdeviceptr pointer, CUstream stream);
void free_allocations(CUcontext context);

/* What the driver does when the program waits for the card. */
void shrink_pools(void);
void release_unshared(void);

/* A stream's capture, or NULL. A forbidden call spoils every capture, and gets an error. */
CUgraph capture_of(CUstream stream);
CUresult check_allowed_during_capture(void);

/* Loads what a kernel needs into the context, and says how long it will run. */
CUresult prepare_kernel(CUfunction function, CUcontext context, void **parameters,
                        uint64_t *nanoseconds);
CUresult submit(CUcontext context, uint64_t nanoseconds); /* without the lock */

void add_kernel_node(CUgraph graph, uint64_t nanoseconds);
CUresult add_allocation_node(CUgraph graph, CUdevice device, uint64_t bytes, CUdeviceptr *pointer);
CUresult add_free_node(CUgraph graph, CUdeviceptr pointer);
bool free_graph_allocation(CUdeviceptr pointer);

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step * step;
}

#define TRY(call)                                                                                  \
    do {                                                                                           \
        CUresult tried = (call);                                                                   \
        if (tried != CUDA_SUCCESS) return tried;                                                   \
    } while (0)

#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)

#define LOCKED(call)                                                                               \
    ({                                                                                             \
        CUresult outcome = check_initialized();                                                    \
        if (outcome == CUDA_SUCCESS) {                                                             \
            pthread_mutex_lock(&driver_lock);                                                      \
            outcome = (call);                                                                      \
            pthread_mutex_unlock(&driver_lock);                                                    \
        }                                                                                          \
        outcome;                                                                                   \
    })

/* A function of its own, because the limiter tells the forms apart by address. */
#define SAME_AS(name, other, parameters, ...)                                                      \
    CUresult name parameters { return other(__VA_ARGS__); }

#define OWN_STREAM(stream) ((stream) ? (stream) : CU_STREAM_PER_THREAD)
