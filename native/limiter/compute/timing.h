/* How long this process's kernels take, by CUDA events. A graph counts as one kernel.
 *
 * Each launch is charged in advance at its kernel's last duration, so that a program cannot queue
 * more than it has paid for. Long kernels are timed each time, short ones now and then, and the
 * difference is charged afterwards. Events also count other tenants' turns on the card. queue.c
 * takes off those that activity files tell of, and turns.c the rest. */
#pragma once

#include "process/devices.h"

struct timing;

/* These take the card's lock, which guards throttle.c's and watcher.c's state too. */
void timing_end(int card, struct timing *timing, CUstream stream, bool launched);
void timing_drop_events(int card);             /* before any context on the card may end */
void timing_forget_kernel(const void *kernel); /* NULL forgets all */

void timing_lock(int card);
void timing_unlock(int card);

/* The rest need the lock. */

/* Whether the kernel's first run is still under way. That is so for its first few launches only. */
bool timing_awaits_first(int card, const void *kernel);
void timing_assume(int card, const void *kernel, int64_t longer_by);

/* Charges for a launch. Unless it returns NULL, timing_end must follow the launch. */
struct timing *timing_begin(const struct place *place, const void *kernel, CUstream stream);
void timing_collect(int card);

/* What the kernels since the last call took, and what they would have taken at best. */
struct kernel_times {
    int64_t elapsed, shortest;
};
struct kernel_times timing_take_done(int card);
int64_t timing_queued(int card); /* the card time that its launches still need, by their charges */
int64_t timing_done(int card);   /* and what they have had in all */
bool timing_is_busy(int card);
void timing_set_rivals(int card, float rivals);
uint64_t timing_chance(int card); /* 24 bits */
