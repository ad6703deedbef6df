/* A card's time. Each process has one queue of work, and those that are not empty share the card
 * equally, as time slicing makes them on average. Nothing runs: whoever asks works out, from the
 * clock, what has been done since the last caller. */
#pragma once

#include "machine/machine.h"

#define SAMPLE_NS (1000000000ull / 6)
#define KEPT_SAMPLES 72
#define MOST_QUEUES 64
#define KEPT_MARKS 1024

/* As the real one: the whole engine's busy share, and whoever was on it at the period's end. */
struct sample {
    uint64_t microseconds;
    unsigned percent;
    int owner; /* a row plus one, or 0 */
};

struct engine {
    _Atomic int holder; /* the row, plus one, of the process that has it locked */
    int queues_used;
    uint64_t clock;
    uint64_t busy;  /* in the period that is under way */
    uint64_t draws;
    int last_owner; /* a row plus one */
    struct sample samples[KEPT_SAMPLES];
    struct queue {
        _Atomic int owner; /* a row plus one */
        uint64_t submitted, done;
        uint64_t marks_set, marks_reached;
        struct {
            uint64_t position, time;
        } marks[KEPT_MARKS];
    } queues[MOST_QUEUES];
};

uint64_t sim_now(void);
void sim_sleep(uint64_t nanoseconds);

bool engine_submit(const struct sim_card *card, uint64_t nanoseconds);

/* A place in this process's queue, after all that it has submitted. */
struct mark {
    uint64_t number, time; /* the time is 0 until it is known to have been reached */
};
struct mark engine_mark(const struct sim_card *card);

/* The least time until the mark is reached, or 0 once it has been. */
uint64_t engine_time_to(const struct sim_card *card, struct mark *mark);

/* The samples taken after `since`, in microseconds, and oldest first. Returns how many. */
unsigned engine_samples(const struct sim_card *card, uint64_t since,
                        struct sample found[KEPT_SAMPLES]);

void engines_forget(int row);
