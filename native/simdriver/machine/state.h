/* The `state` file, and each process's row in it. Only the machine's own files include this. */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "machine/engine.h"
#include "machine/machine.h"
#include "machine/mig.h"

#define MOST_CGROUPS 256
#define MOST_LEVELS 16

/* A cgroup and its ancestors, up to the first 0. */
struct lineage {
    uint64_t cgroups[MOST_LEVELS];
};

/* Byte 0 of the file is the lock for changing who has which row. Byte 1 + n is locked by the
 * process in row n, so the kernel tells us when it dies, and its pid as the asker would see it. */
struct state {
    _Atomic int rows_used;
    struct row {
        _Atomic uint64_t occupied, draws;
        struct lineage lineage;
        _Atomic uint64_t bytes[SIM_MOST_CARDS][2];
        _Atomic uint64_t uncounted[SIM_MOST_CARDS]; /* from before its cgroup had a limit */
    } rows[SIM_MOST_PROCESSES];
    struct cgroup_limit {
        _Atomic uint64_t cgroup, soft, hard;
    } limits[SIM_MOST_CARDS][MOST_CGROUPS];
    struct engine engines[SIM_MOST_CARDS];
    unsigned seeded, last_serial;
    struct sim_instance instances[SIM_MOST_CARDS];
};

extern struct state *state;

bool open_state(const char *folder);

/* Whether a container runtime has left its marker for this card or MIG device. */
bool is_handed_over(const char *uuid);

/* Claims one at the first call. -1 if all are taken. */
int own_row(void);

/* -1 if the row's process is dead, 0 if it is in a pid namespace that we cannot see. */
pid_t row_pid(int row);

void clear_dead_rows(void);

struct lineage own_lineage(void);
bool cgroup_allows(const struct sim_card *card, const struct row *row, uint64_t bytes);

/* What other cgroups' soft limits keep from this process. A removed cgroup's still counts. */
uint64_t cgroups_reserve(const struct sim_card *card, const struct row *row);

void lock_state(void);
void unlock_state(void);
