/* Activity files, through which the tenants of a card tell each other when they are launching.
 *
 * Each workload writes only its own. The neighbours folder has a hard link to it for each of its
 * cards, whose name has the share that was booked; gpuslice/limiter/neighbours.py makes those. A
 * neighbour can write anything to its file, cut it short and lock it. So that is never mapped or
 * waited for, and nothing in it holds for longer than a lease. */
#pragma once

#include <sys/types.h>

#include "files/limits_file.h"
#include "process/process.h"

#define LEASE (100 * MILLISECOND)
#define MOST_NEIGHBOURS 256

/* Of a workload or one of its processes, on one card. The times are times of day. */
struct activity {
    int64_t at;        /* the counts hold for a lease from then */
    int64_t wanted_at; /* when it last had kernels on the card, or waited to launch one */
    uint32_t busy;     /* processes that have kernels on the card */
    uint32_t claiming; /* those that want time which is not merely lent to them */
};

struct activity_file {
    uint64_t version;
    struct activity cards[MOST_CARDS];
};

static inline bool is_within(int64_t time, int64_t span, int64_t now) {
    return time > now - span && time < now + LEASE;
}

struct neighbour {
    int card, share; /* the share is 0 if it booked none */
    int position;    /* of the card in its file */
    int file;
    dev_t device;
    ino_t inode;
};

struct roster {
    int own_share[MOST_CARDS];
    int count;
    struct neighbour neighbours[MOST_NEIGHBOURS];
    int64_t changed_at; /* the folder's time, or 0 if it must be listed again */
};

/* False if the workload has no neighbours folder. Nothing else here may be called then. */
bool activity_open(void);
void activity_publish(int card, struct activity activity);

/* Lists the folder again if it has changed. Those who are still there keep their order. Nothing is
 * published before the first call. */
void roster_refresh(struct roster *roster);

/* All zeros unless the file makes sense. */
struct activity activity_of(const struct neighbour *neighbour);
