/* The usage file, through which the processes of one workload share their limits.
 *
 * Each process has a slot, and holds a POSIX lock on one byte for it. The kernel drops that lock
 * however the process ends, so there is nothing a killed process can leave held.
 * limiter/usage.py reads `work`, `counts`, `correction`, `source`, `peak` and `refusals`. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "compute/turns.h"
#include "files/activity_file.h"

#define SLOT_COUNT 1024

enum source { NO_SOURCE, FROM_CGROUP, FROM_PROCESS_LIST, FROM_AGENT, FROM_COUNTING };

/* What a slot's process has counted, reservations included. Only that process writes it. Managed
 * memory is kept apart because the driver's per-process figure leaves it out. */
struct counts {
    _Atomic uint64_t device[MOST_CARDS], managed[MOST_CARDS];
};

/* Low bits: calls under way. High bits: how often anything has changed. */
#define CALLS_UNDER_WAY(activity) ((activity) & 0xffff)
#define ONE_CHANGE 0x10000

/* The rest of what is known of one slot on one card. */
struct tab {
    /* Up to this the process may hold without asking. Only it raises this; anyone may zero it. */
    _Alignas(64) _Atomic uint64_t claim;
    _Atomic int64_t correction; /* what the driver showed beyond the counted device memory */
    _Atomic uint64_t activity;
    _Atomic uint64_t round;           /* the agent's round at the last change */
    _Atomic uint64_t doubts, settled; /* these differ after a change of unknown size */
    _Atomic uint64_t checks;          /* how often it has been compared with the driver's figure */
};

struct shared_card {
    _Alignas(64) _Atomic uint64_t source;
    _Atomic uint64_t doubts, settled; /* these differ while any slot's do */
    _Atomic uint64_t outsiders;       /* held by the container's processes that have no slot */
    _Atomic int64_t surveyed_at;
    _Atomic uint64_t peak, refusals; /* only reported */
    _Alignas(64) _Atomic int64_t paid_until, paid_at; /* budget.c */
};

/* As the agent has added them up. */
struct busy_totals {
    uint64_t ours, all, rivals;
};

/* What card_time.c knows of the workload's time on one card. */
struct shared_time {
    _Alignas(64) _Atomic float part; /* of what events show, to be charged; 0 at first */
    _Atomic int64_t elapsed, shortest, reported_until, looked_at;
    int64_t weighed_until;
    uint64_t by_agent;
    struct busy_totals totals;
    struct turns turns;
};

/* All zeros is a valid empty file. Slot n's lock is on byte n. */
struct usage {
    _Atomic uint64_t version;
    _Atomic uint64_t slots_used;
    _Atomic uint64_t context_size[MOST_CARDS]; /* as last measured, or 0 */
    _Atomic uint64_t ended; /* set by `gpuslice run` when it releases the booking */
    /* Every launch and copy changes it, as does a launch that waits. An older limiter leaves 0. */
    _Alignas(64) _Atomic uint64_t work;
    _Alignas(256) struct counts counts[SLOT_COUNT];
    struct shared_card cards[MOST_CARDS];
    struct tab tabs[MOST_CARDS][SLOT_COUNT];
    struct shared_time times[MOST_CARDS];
    struct activity activities[MOST_CARDS][SLOT_COUNT]; /* watcher.c */
};

_Static_assert(sizeof(struct usage) <= 2 << 20, "the agent lets the file grow no larger");

_Static_assert(offsetof(struct usage, work) == 192, "Python reads it there");
_Static_assert(sizeof(struct shared_card) == 192 && sizeof(struct tab) == 64, "as Python has them");

extern struct usage *usage;
extern _Atomic uint64_t *_Atomic usage_work;

/* Not one atomic step, which would cost more than a launch does: only a change matters. */
static inline void usage_count_work(void) {
    _Atomic uint64_t *work = atomic_load_explicit(&usage_work, memory_order_relaxed);
    uint64_t count = atomic_load_explicit(work, memory_order_relaxed);
    atomic_store_explicit(work, count + 1, memory_order_relaxed);
}

bool usage_open(const char *path);

/* This process's slot, which the first call claims. -1, after a message, if there is none. */
int usage_join(void);
int usage_own_slot(void); /* -1 if it has not joined */
int usage_slots(void);

/* Clears the slots of dead processes, and gives the pid of each live one: 0 where the slot is
 * empty or the process is out of sight. */
void usage_find_processes(int count, pid_t *pids);

static inline uint64_t usage_device(int slot, int card) {
    int64_t bytes =
        (int64_t)(usage->counts[slot].device[card] + (uint64_t)usage->tabs[card][slot].correction);
    return bytes > 0 ? (uint64_t)bytes : 0;
}

static inline uint64_t usage_of(int slot, int card) {
    return usage_device(slot, card) + usage->counts[slot].managed[card];
}

/* Dead processes are in these until usage_find_processes has run. */
uint64_t usage_total(int card);

/* Asks the agent for a reading. */
void usage_want_reading(void);

/* Raises the card's peak to its total. */
void usage_note_peak(int card);

/* Whether all claims fit the limit, once those that are not used have been taken back. */
bool usage_claims_fit(int card, int spared_slot);
