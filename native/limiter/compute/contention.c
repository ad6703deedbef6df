#include "compute/contention.h"

/* Percent that the tenants with no share keep between them, even on a fully booked card. */
#define FLOOR 2
#define LATELY (3 * SECOND)
#define MOST_PROCESSES 16
#define FADING_SECONDS 1
#define SLACK 5 /* percent */
#define MOST_EXCESS_SECONDS 1

static float least(float a, float b) { return a < b ? a : b; }

static void fade(float *average, bool value, float seconds) {
    *average += ((float)value - *average) * seconds / (seconds + FADING_SECONDS);
}

static float busy_of(const struct sighting *each, int64_t now) {
    return is_within(each->activity.at, LEASE, now) ? least(each->activity.busy, MOST_PROCESSES) : 0;
}

static bool claims(const struct sighting *each, int64_t now) {
    return is_within(each->activity.at, LEASE, now) && each->activity.claiming;
}

/* An owner that launches now and then holds only what it uses. */
static float held_by(const struct sighting *each, int64_t now) {
    return claims(each, now) ? each->share : least(each->share, 100 * each->claimed);
}

/* A neighbour's turns are taken off our charges, so one that made them up could have us pass our
 * share at a third tenant's cost. It is believed for as much time as it could have had. */
static float believed_busy(struct sighting *each, float possible, float had, float seconds,
                           int64_t now) {
    bool believed = each->excess < MOST_EXCESS_SECONDS;
    each->excess += (believed * had - (possible + SLACK) / 100) * seconds;
    if (each->excess < 0) each->excess = 0;
    return believed ? busy_of(each, now) : 0;
}

void contention_update(struct contention *contention, struct sighting *const *neighbours, int count,
                       int own_share, bool busy, unsigned siblings, float seconds, int64_t now) {
    struct contention next = {.rivals = siblings, .company = contention->company};
    float held = 0, sharers = 1, said_busy = 0;
    for (int at = 0; at < count; at++) {
        struct sighting *each = neighbours[at];
        fade(&each->claimed, claims(each, now), seconds);
        *(each->share ? &next.owner_claims : &next.other_claims) |= claims(each, now);
        next.lately_shared |= is_within(each->activity.wanted_at, LATELY, now);
        held += held_by(each, now);
        sharers += !each->share && is_within(each->activity.wanted_at, LEASE, now);
        said_busy += busy_of(each, now);
    }
    float unheld = held + own_share < 100 ? 100 - held - own_share : 0;
    for (int at = 0; at < count; at++) {
        struct sighting *each = neighbours[at];
        /* To err against a workload with no share costs nothing, since it borrows what is left. */
        float possible = each->share && !own_share ? each->share : unheld + held_by(each, now);
        float had = busy * busy_of(each, now) / (1 + siblings + said_busy);
        next.rivals += believed_busy(each, possible, had, seconds, now);
    }
    next.rest = (unheld > FLOOR ? unheld : FLOOR) / sharers;
    fade(&next.company, said_busy > 0, seconds);
    *contention = next;
}
