#include "compute/throttle.h"

#include "compute/budget.h"
#include "compute/card_time.h"
#include "process/process.h"

#define LOOK_INTERVAL (100 * MILLISECOND)
#define SAMPLE_INTERVAL (SECOND / 6)
#define LONGEST_NAP (10 * MILLISECOND)
/* Short kernels go in batches, since a sleep before each would cost more than they do. */
#define SHORTEST_WAIT (2 * MILLISECOND)
/* The kernel may be waiting for one that is still to be launched, so this must be bounded. */
#define PATIENCE_WITH_NEW_KERNEL (100 * MILLISECOND)
/* What is queued cannot be taken back when a neighbour starts. */
#define LONGEST_BURST_QUEUE (50 * MILLISECOND)

/* Under the card's timing lock. */
struct looks {
    struct {
        int64_t at;
        bool bursting;
    } cards[MOST_CARDS];
};
OWN_STATE(struct looks, own)

static void look_if_due(int card, int64_t now) {
    if (now - own()->cards[card].at < LOOK_INTERVAL) return;
    own()->cards[card].at = now;
    timing_collect(card);
    card_time_report(card, timing_take_done(card));
    own()->cards[card].bursting = limits()->burst && card_time_others_idle(card);
    budget_set_idle(card, own()->cards[card].bursting, timing_busy_until(card));
}

static int64_t nap(int card, int64_t nanoseconds) {
    timing_unlock(card);
    pause_for(nanoseconds < LONGEST_NAP ? nanoseconds : LONGEST_NAP);
    timing_lock(card);
    timing_collect(card);
    int64_t now = steady_time();
    look_if_due(card, now);
    return now;
}

static void wait_to_know(int card, const void *kernel) {
    if (timing_awaits_first(card, kernel)) timing_collect(card);
    int64_t start = steady_time();
    for (int64_t waited = 0; timing_awaits_first(card, kernel);) {
        if (waited > PATIENCE_WITH_NEW_KERNEL) return timing_assume(card, kernel, waited);
        waited = nap(card, waited / 4 + MILLISECOND / 50) - start;
    }
}

/* An even pace could fall in step with NVML's samples, which would then always or never find us.
 * The budget does not count this, so the next launch waits that much less. */
static int64_t out_of_step(int card, int64_t wait) {
    int64_t most = 2 * wait < SAMPLE_INTERVAL ? 2 * wait : SAMPLE_INTERVAL;
    return (int64_t)(timing_chance(card) * (uint64_t)most >> 24);
}

/* Only for the debt that it found: a kernel that never ends adds to it faster than it is paid. */
static void wait_for_budget(int card) {
    int64_t now = steady_time();
    look_if_due(card, now);
    int64_t until = budget_paid_until(card);
    if (until - now < SHORTEST_WAIT) return;
    int64_t more = out_of_step(card, until - now);
    for (until += more; now < until;) {
        now = nap(card, until - now);
        int64_t after_refunds = budget_paid_until(card) + more;
        if (after_refunds < until) until = after_refunds;
    }
}

static void keep_burst_short(int card) {
    if (!own()->cards[card].bursting) return;
    int64_t now = steady_time(), until = timing_busy_until(card) - LONGEST_BURST_QUEUE;
    if (until - now < SHORTEST_WAIT) return;
    while (now < until && now < timing_busy_until(card) - LONGEST_BURST_QUEUE)
        now = nap(card, until - now);
}

struct timing *throttle(const struct place *place, const void *kernel, CUstream stream) {
    timing_lock(place->card);
    wait_to_know(place->card, kernel);
    wait_for_budget(place->card);
    keep_burst_short(place->card);
    struct timing *timing = timing_begin(place, kernel, stream);
    timing_unlock(place->card);
    return timing;
}
