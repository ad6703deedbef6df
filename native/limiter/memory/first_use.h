/* Lazy loading takes memory when a kernel or graph is first used in a context, so each first use
 * raises a doubt. Later ones must cost next to nothing. */
#pragma once

#include "files/limits_file.h"
#include "hooks/driver.h"
#include "memory/holdings.h"

#define ROUTINE_BITS 12

/* The launches that need nothing of us. It is a cache: a miss only costs time. Each key is mixed
 * with the limits' stamp, so that a resize empties it. */
extern _Atomic uint64_t routine_launches[1 << ROUTINE_BITS];

/* A library's kernel has the same handle in every context. */
static inline uint64_t use_key(const void *handle) {
    CUcontext context = NULL;
    if (holdings_several_contexts()) (void)CUDA(cuCtxGetCurrent, &context);
    return (uintptr_t)handle ^ (uintptr_t)context * 0x9e3779b97f4a7c15ull;
}

static inline _Atomic uint64_t *routine_place(uint64_t key) {
    return &routine_launches[key * 0x9e3779b97f4a7c15ull >> (64 - ROUTINE_BITS)];
}

static inline bool is_routine(const void *handle) {
    uint64_t key = use_key(handle);
    return atomic_load_explicit(routine_place(key), memory_order_relaxed) == (key ^ limits_stamp());
}

/* Call these after the driver has been. */
void note_launch(const void *handle, bool routine_from_now_on);
void note_lookup(const void *handle);

/* The next launch of each kernel takes the long way again. */
void forget_routines(void);

/* The driver may give a handle out again, for something else. NULL forgets all. */
void forget_uses(const void *handle);
