#include "compute/card_time.h"

#include <stdlib.h>

#include "files/readings_file.h"
#include "files/usage_file.h"
#include "memory/measure.h"
#include "process/process.h"

#define SHORTEST_STRETCH SECOND
#define LONGEST_STRETCH (10 * SECOND) /* the driver keeps no older sample */
#define LATELY (2 * SECOND)
#define IDLE_PERCENT 5
#define ROUNDING 0.02f

/* Also says what part of the samples found the card busy throughout. Times are times of day. */
static bool read_card(int card, int64_t since, int64_t until, struct card_use *use, float *full) {
    unsigned count, sum = 0, squares = 0, full_ones = 0;
    nvmlSample_t *samples = measure_card_samples(card, (uint64_t)since / 1000, &count);
    *use = (struct card_use){0};
    for (const nvmlSample_t *each = samples; count--; each++) {
        unsigned percent = each->sampleValue.uiVal;
        if (each->timeStamp > (uint64_t)until / 1000 || percent > 100) continue;
        use->samples++;
        sum += percent;
        squares += percent * percent;
        full_ones += percent == 100;
    }
    free(samples);
    if (!use->samples) return false;
    use->busy = (float)sum / 100 / (float)use->samples;
    use->fullness = sum ? (float)squares / 100 / (float)sum : 0;
    *full = (float)full_ones / (float)use->samples;
    return true;
}

static bool ask_nvml(int card, int64_t since, int64_t now, struct card_use *use) {
    unsigned count;
    float full;
    nvmlProcessUtilizationSample_t *named = measure_card_time(card, (uint64_t)since / 1000, &count);
    bool known = named && read_card(card, since, now, use, &full);
    pid_t pids[SLOT_COUNT];
    int slots = known && count ? usage_slots() : 0;
    usage_find_processes(slots, pids);
    for (unsigned at = 0; known && at < count; at++) {
        int slot = 0;
        while (slot < slots && (!pids[slot] || pids[slot] != (pid_t)named[at].pid)) slot++;
        if (!named[at].smUtil || named[at].smUtil > 100) continue;
        *(slot < slots ? &use->ours : &use->others) += (float)named[at].smUtil / 100;
        use->rivals += slot == slots;
    }
    free(named);
    /* A full sample has an owner, though it may be one that our pid namespace is not shown. */
    if (known && full - use->ours > use->others + ROUNDING * (float)(count + 1))
        use->others = full - use->ours, use->rivals = MOST_RIVALS;
    return known;
}

static bool ask_nvml_for_rivals_too(int card, int64_t since, int64_t now, struct card_use *use) {
    struct card_use longer;
    if (!ask_nvml(card, since, now, use)) return false;
    if (ask_nvml(card, now - LONGEST_STRETCH, now, &longer) && longer.rivals > use->rivals)
        use->rivals = longer.rivals;
    return true;
}

/* False unless the agent sees a process of ours on the card. */
static bool add_up(const struct readings *readings, int card, struct busy_totals *totals) {
    bool seen = false;
    *totals = (struct busy_totals){0};
    for (uint64_t at = 0; readings && at < readings->count; at++) {
        const struct process_reading *each = &readings->processes[at];
        if (each->card != (uint64_t)card) continue;
        seen |= each->pid != EVERY_PROCESS;
        if (each->pid == EVERY_PROCESS) totals->rivals = each->rivals;
        *(each->pid == EVERY_PROCESS ? &totals->all : &totals->ours) += each->busy_nanoseconds;
    }
    return seen;
}

/* The totals fall when one of our processes ends, or the agent starts again. */
static bool split_by_totals(const struct busy_totals *before, const struct busy_totals *after,
                            int64_t span, struct card_use *use) {
    int64_t ours = (int64_t)(after->ours - before->ours), all = (int64_t)(after->all - before->all);
    if (ours < 0 || all < ours || all > 4 * span) return false;
    use->rivals = (unsigned)after->rivals;
    use->ours = (float)ours / (float)span;
    use->others = (float)(all - ours) / (float)span;
    return true;
}

/* The agent's figures come first, since in a container a neighbour's pid may equal one of ours. */
static void weigh_stretch(int card, int64_t now) {
    struct shared_time *shared = &usage->times[card];
    struct readings *readings = readings_latest();
    struct busy_totals before = shared->totals, after;
    bool by_agent = add_up(readings, card, &after), was_by_agent = shared->by_agent;
    int64_t since = shared->weighed_until, until = by_agent ? readings->taken_at : now;
    free(readings);
    if (by_agent && was_by_agent && (uint64_t)(until - since) < SHORTEST_STRETCH / 2) return;
    shared->weighed_until = until;
    shared->totals = after;
    shared->by_agent = by_agent;

    /* Kernels are reported up to now, which is later than a reading. */
    int64_t span = now - atomic_exchange(&shared->reported_until, now);
    float elapsed = (float)atomic_exchange(&shared->elapsed, 0) / SECOND;
    float shortest = (float)atomic_exchange(&shared->shortest, 0) / SECOND;
    if (span <= 0 || span > LONGEST_STRETCH || until <= since || by_agent != was_by_agent) return;
    struct card_use use;
    float full;
    bool sampled =
        by_agent ? read_card(card, since, until, &use, &full)
                 : ask_nvml_for_rivals_too(card, since, now, &use);
    if (sampled && by_agent && !split_by_totals(&before, &after, until - since, &use)) return;
    float seconds = (float)span / SECOND;
    shared->part = sampled ? turns_weigh(&shared->turns, seconds, elapsed, shortest, &use) : 1;
}

void card_time_report(int card, struct kernel_times times) {
    struct shared_time *shared = &usage->times[card];
    shared->elapsed += times.elapsed;
    shared->shortest += times.shortest;
    /* In the place of a lock, which a killed process could leave held. */
    int64_t now = time_of_day(), last = shared->looked_at;
    if ((uint64_t)(now - last) >= SHORTEST_STRETCH &&
        atomic_compare_exchange_strong(&shared->looked_at, &last, now))
        weigh_stretch(card, now);
}

void card_time_skip(int card) {
    usage->times[card].part = 1;
    usage->times[card].reported_until = 0; /* so the stretch under way is not weighed */
}

/* Each of the two may miss a neighbour: the agent by being late, and NVML by its pids. */
bool card_time_others_idle(int card) {
    struct readings *readings = readings_latest();
    bool by_agent = readings, busy = readings && readings->others_percent[card] > IDLE_PERCENT;
    free(readings);
    struct card_use use;
    int64_t now = time_of_day();
    if (busy || !ask_nvml(card, now - LATELY, now, &use)) return by_agent && !busy;
    float named = use.ours + use.others;
    return use.busy * (named > 0 ? use.others / named : 1) * 100 <= IDLE_PERCENT;
}
