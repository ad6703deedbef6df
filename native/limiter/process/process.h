/* What the limiter needs of its process: state that a child does not inherit, time, and a lock. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A hook that is timed in nanoseconds has all that it calls compiled into it, but for rare ways. */
#define TIMED __attribute__((flatten))
#define RARE __attribute__((noinline, cold))

#define MILLISECOND 1000000ll
#define SECOND (1000 * MILLISECOND)

/* Zeroed memory that is zero again in a child, so a child holds no slot, lock or allocation.
 * It is mapped at the first call for a `place`. */
void *map_own_state(void *_Atomic *place, size_t bytes);

#define OWN_STATE(type, name)                                                                      \
    static type *name(void) {                                                                      \
        static void *_Atomic place;                                                                \
        void *state = atomic_load_explicit(&place, memory_order_acquire);                          \
        return state ? state : map_own_state(&place, sizeof(type));                                \
    }

int64_t steady_time(void);
int64_t time_of_day(void);
void pause_for(int64_t nanoseconds);

/* For sections of a few instructions, where a mutex would cost more than the work. */
typedef atomic_bool spin_lock;
void wait_for_spin_lock(spin_lock *lock);

static inline void take_spin_lock(spin_lock *lock) {
    if (atomic_exchange_explicit(lock, true, memory_order_acquire)) wait_for_spin_lock(lock);
}

static inline void drop_spin_lock(spin_lock *lock) {
    atomic_store_explicit(lock, false, memory_order_release);
}

static inline uint64_t round_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step * step;
}
