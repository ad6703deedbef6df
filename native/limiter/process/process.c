#include "process/process.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "process/libc.h"
#include "old_glibc.h"

#define WIPE_ON_FORK 18 /* for madvise, from Linux 4.14 on */
#define MOST_STATES 32
#define SPINS_BEFORE_SLEEP 2000

static struct {
    void *_Atomic start;
    size_t bytes;
} unwiped[MOST_STATES];
static atomic_int unwiped_count;

/* For older kernels. Unlike the kernel's wiping, it misses a child made by a bare clone. */
static void wipe(void) {
    for (int at = 0; at < MOST_STATES; at++)
        if (unwiped[at].start) memset(unwiped[at].start, 0, unwiped[at].bytes);
}

RARE void *map_own_state(void *_Atomic *place, size_t bytes) {
    void *state = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (state == MAP_FAILED) abort();
    bool wiped_by_kernel = madvise(state, bytes, WIPE_ON_FORK) == 0;
    void *first = NULL;
    if (!atomic_compare_exchange_strong(place, &first, state)) {
        munmap(state, bytes);
        return first;
    }
    if (!wiped_by_kernel) {
        int at = unwiped_count++;
        unwiped[at].bytes = bytes;
        unwiped[at].start = state;
        if (at == 0) call_in_forked_children(wipe);
    }
    return state;
}

static int64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t steady_time(void) { return read_clock(CLOCK_MONOTONIC); }
int64_t time_of_day(void) { return read_clock(CLOCK_REALTIME); }

void pause_for(int64_t nanoseconds) {
    nanosleep(&(struct timespec){nanoseconds / SECOND, nanoseconds % SECOND}, NULL);
}

/* It sleeps in the end, because the holder may be waiting for our processor. */
RARE void wait_for_spin_lock(spin_lock *lock) {
    do {
        for (int spins = 0; atomic_load_explicit(lock, memory_order_relaxed); spins++)
            if (spins >= SPINS_BEFORE_SLEEP) pause_for(10000);
    } while (atomic_exchange_explicit(lock, true, memory_order_acquire));
}
