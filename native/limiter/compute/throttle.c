#include "compute/throttle.h"

#include "compute/budget.h"
#include "compute/card_time.h"
#include "compute/watcher.h"
#include "files/usage_file.h"

#define LOOK_INTERVAL (100 * MILLISECOND)
#define SAMPLE_INTERVAL (SECOND / 6)
#define LONGEST_NAP (10 * MILLISECOND)
/* Short kernels go in batches, since a sleep before each would cost more than they do. */
#define SHORTEST_WAIT (2 * MILLISECOND)
/* The kernel may be waiting for one that is still to be launched, so this must be bounded. */
#define PATIENCE_WITH_NEW_KERNEL (100 * MILLISECOND)
/* What is queued cannot be taken back when an owner wakes. The busy processes divide this. */
#define LONGEST_LENT_QUEUE (40 * MILLISECOND)
/* Borrowers take a few milliseconds to notice a pause, so an owner in company makes fewer. */
#define PAUSE_WORTH_LENDING (25 * MILLISECOND)
#define LONGEST_BATCH (100 * MILLISECOND)
/* Neighbours that are busy for more of the time than this are known better than NVML knows them. */
#define LEAST_COMPANY 0.05f

/* Under the card's timing lock. */
struct looks {
    struct {
        int64_t at;
        int share;
        bool others_idle;
    } cards[MOST_CARDS];
};
OWN_STATE(struct looks, own)

static bool has_company(int card) { return watcher_contention(card)->company > LEAST_COMPANY; }

/* NVML's samples are for the processes that have no activity file. */
static void look_if_due(int card, int64_t now) {
    if (now - own()->cards[card].at < LOOK_INTERVAL) return;
    int share = watcher_own_share(card);
    if (own()->cards[card].at && share > own()->cards[card].share) budget_forgive(card, now);
    own()->cards[card].share = share;
    own()->cards[card].at = now;
    timing_collect(card);
    struct kernel_times done = timing_take_done(card);
    bool capped = limits()->cards[card].share;
    if (capped && !has_company(card))
        card_time_report(card, done);
    else
        card_time_skip(card);
    own()->cards[card].others_idle =
        capped && limits()->burst &&
        (watcher_contention(card)->lately_shared || card_time_others_idle(card));
}

static int64_t nap(int card, int64_t nanoseconds) {
    usage_count_work(); /* or a launch that we hold up for minutes would be taken for idleness */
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
    if (has_company(card) || !limits()->cards[card].share) return 0;
    int64_t most = 2 * wait < SAMPLE_INTERVAL ? 2 * wait : SAMPLE_INTERVAL;
    return (int64_t)(timing_chance(card) * (uint64_t)most >> 24);
}

/* What the owners leave goes to the tenants with no share first, and then to owners that burst. */
static bool may_borrow(int card) {
    const struct contention *contention = watcher_contention(card);
    if (contention->owner_claims) return false;
    return !limits()->cards[card].share ||
           (own()->cards[card].others_idle && !contention->other_claims);
}

/* The least time until the queue is short enough for a launch that may have to give way. */
static int64_t queue_excess(int card) {
    float busy = 1 + watcher_contention(card)->rivals;
    return timing_queued(card) - (int64_t)(LONGEST_LENT_QUEUE / busy);
}

static void keep_queue_short(int card) {
    if (queue_excess(card) < SHORTEST_WAIT) return;
    for (int64_t excess; (excess = queue_excess(card)) > 0;) nap(card, excess + MILLISECOND / 2);
}

static int64_t debt_that_waits(int card) {
    int cap = limits()->cards[card].share;
    if (!cap || limits()->burst || !has_company(card)) return SHORTEST_WAIT;
    int64_t batch = PAUSE_WORTH_LENDING * 100 / (100 - cap);
    return batch < LONGEST_BATCH ? batch : LONGEST_BATCH;
}

/* Returns whether the launch is on lent time. It waits only for the debt that it found, since a
 * kernel that never ends adds to that faster than it is paid. */
static bool wait_for_budget(int card) {
    int64_t now = steady_time();
    look_if_due(card, now);
    int64_t until = budget_paid_until(card);
    if (until - now < debt_that_waits(card)) return false;
    int64_t more = out_of_step(card, until - now);
    for (until += more; now < until;) {
        if (may_borrow(card) && queue_excess(card) < SHORTEST_WAIT) {
            budget_forgive(card, now);
            return true;
        }
        watcher_note_waiting(card, now);
        bool borrows = limits()->burst || !limits()->cards[card].share;
        now = nap(card, borrows ? SHORTEST_WAIT : until - now);
        int64_t after_refunds = budget_paid_until(card) + more;
        if (after_refunds < until) until = after_refunds;
    }
    return false;
}

struct timing *throttle(const struct place *place, const void *kernel, CUstream stream) {
    int card = place->card, share = watcher_own_share(card);
    timing_lock(card);
    wait_to_know(card, kernel);
    if (!share) keep_queue_short(card);
    bool lent = share < 100 && wait_for_budget(card);
    struct timing *timing = timing_begin(place, kernel, stream);
    watcher_note_launch(card, steady_time(), share && lent);
    timing_unlock(card);
    return timing;
}
