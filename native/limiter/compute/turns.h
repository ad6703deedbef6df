/* What part of its kernels' time, as events show it, the workload really had the card.
 *
 * Events are exact, but count neighbours' turns too. NVML's samples tell tenants apart, but each
 * names one process, so a minute of them is still some points off. So the samples are used to weigh
 * a few explanations of the events, each of which is exact where it holds. This is pure. */
#pragma once

#include <stdbool.h>

#define MOST_RIVALS 7
#define FIXED_PARTS 20
#define EXPLANATIONS (1 + MOST_RIVALS + FIXED_PARTS)

/* A stretch of NVML's samples. All but the counts are fractions of its time. */
struct card_use {
    unsigned samples;
    unsigned rivals; /* other processes that the samples of the last ten seconds name */
    float busy;
    float ours, others; /* by the process that each sample names */
    float fullness;     /* how busy its busy samples are */
};

/* All zeros is a valid start. */
struct turns {
    float seconds, elapsed, shortest, busy; /* fading sums */
    float ours, others;                     /* samples that are still to be weighed */
    float vouched;                          /* seconds for which we count as having been named */
    float belief[EXPLANATIONS];
    float owed[EXPLANATIONS]; /* seconds that were had and not charged, if it holds */
    float repaying;           /* the part that was last added for that */
};

/* `elapsed` is what the kernels of these seconds took, and `shortest` what they would have taken at
 * their best times. Returns the part to charge from now on. */
float turns_weigh(struct turns *turns, float seconds, float elapsed, float shortest,
                  const struct card_use *use);
