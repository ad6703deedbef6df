/* The readings file: what the agent has measured of this container from the host.
 * gpuslice/limiter/readings.py writes it, in rounds. A container can only read it. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "files/limits_file.h"

#define MOST_READINGS 2048
#define EVERY_PROCESS 0 /* as a pid, for the whole card */

struct process_reading {
    uint64_t card, pid; /* the pid in the container */
    union {
        uint64_t bytes;
        uint64_t rivals; /* of EVERY_PROCESS: those outside the container that were lately busy */
    };
    uint64_t busy_nanoseconds;
};

struct readings {
    _Atomic uint64_t round;
    int64_t taken_at;
    uint64_t count;
    uint64_t others_percent[MOST_CARDS]; /* of the card's time, lately */
    struct process_reading processes[MOST_READINGS];
};

struct readings_file {
    uint64_t version;
    _Atomic uint64_t round_begun; /* raised before the agent asks the driver */
    _Atomic uint64_t writes;      /* odd while `latest` is being written */
    struct readings latest;
};

extern const struct readings_file *readings_file; /* NULL if there is none */

void readings_open(const char *path);

/* A copy, which the caller frees. NULL if the agent has been silent. */
struct readings *readings_latest(void);

/* What changed before this was read is in every later round. */
static inline uint64_t readings_round_begun(void) {
    return readings_file ? readings_file->round_begun : 0;
}

/* Asks the agent for a reading that begins after `round`, and waits for it, though not for long. */
bool readings_wait_for_one_after(uint64_t round);
