/* What the tenants of a card are doing, and what follows for this process. This is pure. */
#pragma once

#include "files/activity_file.h"

/* All zeros is a card that the workload has to itself. */
struct contention {
    float rivals;     /* other processes with kernels on the card, which take turns with us */
    float rest;       /* percent that falls to a workload with no share */
    bool owner_claims, other_claims; /* a neighbour with a share, and one with none */
    bool lately_shared;              /* a neighbour has wanted the card in the last seconds */
    float company;    /* the part of the last second in which a neighbour was busy */
};

/* A neighbour as it was last read, and what is remembered of it. All zeros is a valid start. */
struct sighting {
    int share;
    struct activity activity;
    float claimed; /* the part of the last second in which it claimed the card */
    float excess;  /* seconds that it says it had of our time, beyond what it could have had */
};

/* Moves `contention` on by so many seconds. `siblings` are the workload's other busy processes. */
void contention_update(struct contention *contention, struct sighting *const *neighbours, int count,
                       int own_share, bool busy, unsigned siblings, float seconds, int64_t now);
